import ast
import pathlib
import re
import subprocess
import sys

import lightning_gather

PACKAGE = pathlib.Path(lightning_gather.__file__).parent


def test_the_collectives_and_losses_load_neither_lightning_nor_triton():
    code = (
        "import sys, torch, lightning_gather.compat, lightning_gather.losses as losses;"
        "losses.clip_loss(lightning_gather.all_gather(torch.eye(2)), torch.eye(2), 1.0);"
        "print([name for name in ('lightning', 'triton') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_only_comm_uses_torch_distributed():
    """import-linter sees all of torch as one package, so it cannot check this rule."""
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "_comm" and path.name != "_torch_internals.py":
            nodes = ast.walk(ast.parse(path.read_text()))
            kinds = ast.Import | ast.ImportFrom | ast.Attribute
            uses = {ast.unparse(node) for node in nodes if isinstance(node, kinds)}
            of_torch = {use for use in uses if re.search(r"\btorch\b.*distributed", use)}
            assert of_torch <= {"from torch.distributed import ProcessGroup"}, path
