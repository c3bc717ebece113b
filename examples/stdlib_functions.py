"""Code search data from the installed Python standard library: functions and their docstrings."""

import ast
import pathlib
import random
import sysconfig
import tokenize
import warnings
import zlib
from typing import NamedTuple

SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


class Function(NamedTuple):
    name: str  # unique, as "file:line"
    summary: str  # the docstring's first paragraph
    code: str  # without the docstring


def load(count, held_out):
    """Up to ``count`` documented functions, with each file's together.

    A fifth of the top-level modules are held out whole, so that no test code resembles its
    neighbour in training.
    """
    root = pathlib.Path(sysconfig.get_paths()["stdlib"])
    paths = [
        path.relative_to(root)
        for entry in sorted(root.iterdir())
        if entry.name not in SKIPPED and (zlib.crc32(entry.stem.encode()) % 5 == 0) == held_out
        for path in (sorted(entry.rglob("*.py")) if entry.is_dir() else [entry])
        if path.suffix == ".py" and SKIPPED.isdisjoint(path.relative_to(root).parts)
    ]
    random.Random(0).shuffle(paths)
    functions = []
    for path in paths:
        functions += read_functions(root, path)
        if len(functions) >= count:
            break
    return functions[:count]


def read_functions(root, path):
    with tokenize.open(root / path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(file.read())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and len(node.body) > 1:
            words = (ast.get_docstring(node) or "").partition("\n\n")[0].split()
            if len(words) >= 4:
                del node.body[0]
                name = f"{path.as_posix()}:{node.lineno}"
                yield Function(name, " ".join(words), ast.unparse(node))
