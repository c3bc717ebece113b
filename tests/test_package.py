import ast
import pathlib
import subprocess
import sys

import lightning_gather

PACKAGE = pathlib.Path(lightning_gather.__file__).parent


def test_the_collectives_and_losses_do_not_load_lightning():
    code = "import sys, lightning_gather.losses; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_only_the_collectives_use_torch_distributed():
    """import-linter sees all of torch as one package, so it cannot check this rule."""
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "collectives":
            nodes = ast.walk(ast.parse(path.read_text()))
            kinds = ast.Import | ast.ImportFrom | ast.Attribute
            uses = {ast.unparse(node) for node in nodes if isinstance(node, kinds)}
            of_torch = {use for use in uses if "torch" in use and "distributed" in use}
            assert of_torch <= {"from torch.distributed import ProcessGroup"}, path
