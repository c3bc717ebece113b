"""A contract for import-linter, whose own would have to name each part."""

from importlinter import Contract, ContractCheck, output


class ThroughInit(Contract):
    """A part of the package imports another only through that part's ``__init__``."""

    def check(self, graph, verbose):
        (package,) = self.session_options["root_packages"]
        breaches = [
            f"{importer} -> {imported}"
            for imported in graph.find_descendants(package)
            for importer in graph.find_modules_that_directly_import(imported)
            if part_of(imported) not in (imported, part_of(importer))
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": sorted(breaches)})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)


def part_of(module):
    return ".".join(module.split(".")[:2])
