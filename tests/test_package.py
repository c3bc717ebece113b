import ast
import multiprocessing
import pathlib
import re
import runpy
import signal
import subprocess
import sys

import pytest

import lightning_gather
from lightning_gather.testing import run_on_ranks

PACKAGE = pathlib.Path(lightning_gather.__file__).parent


# torch looks for these names when it first imports torch.distributed. Windows lacks the others.
ON_A_BARE_PLATFORM = """
import multiprocessing, os, signal, sys

class WithoutDistributed:
    def find_spec(self, name, *_):
        if name == "torch.distributed":
            for part in ("c10d", "rpc", "dist_autograd"):
                delattr(sys.modules["torch._C"], f"_{part}_init")

sys.meta_path.insert(0, WithoutDistributed())
import torch
assert not torch.distributed.is_available()
del signal.SIGUSR1, signal.SIGUSR2, os.register_at_fork

import lightning_gather.compat, lightning_gather.losses as losses
rows = torch.eye(2, requires_grad=True)
losses.clip_loss(lightning_gather.all_gather(rows), rows, 1.0).backward()
losses.NegativeQueue(2, 2).push(rows)
lightning_gather.search(rows, rows, 1)
print([name for name in ("lightning", "triton") if name in sys.modules])
"""


def test_the_collectives_and_losses_need_no_distributed_torch_lightning_or_triton():
    output = subprocess.check_output([sys.executable, "-c", ON_A_BARE_PLATFORM], text=True)
    assert output.strip() == "[]"


def test_testing_imports_without_unix_signals_and_names_what_it_needs(monkeypatch):
    monkeypatch.delattr(signal, "SIGUSR2")
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    runpy.run_path(str(PACKAGE / "testing" / "_worker.py"))
    with pytest.raises(RuntimeError, match="needs Linux or macOS"):
        run_on_ranks(print)


def test_only_comm_uses_torch_distributed():
    """import-linter sees all of torch as one package, so it cannot check this rule."""
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "_comm" and path.name != "_torch_internals.py":
            nodes = ast.walk(ast.parse(path.read_text()))
            kinds = ast.Import | ast.ImportFrom | ast.Attribute
            uses = {ast.unparse(node) for node in nodes if isinstance(node, kinds)}
            of_torch = {use for use in uses if re.search(r"\btorch\b.*distributed", use)}
            assert of_torch <= {"from torch.distributed import ProcessGroup"}, path
