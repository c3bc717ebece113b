import os
import subprocess
import sys
import textwrap
import time

import pytest
import torch
import torch.distributed as dist

from lightning_gather import all_gather
from lightning_gather.testing import run_on_ranks


def test_closures_and_local_classes_travel(monkeypatch):
    class Share:
        def __init__(self, rows):
            self.rows = rows

    def task(extra):
        rows = all_gather(torch.arange(dist.get_rank()) + offset + extra)
        return Share(rows), os.environ["SET_AFTER_THE_FIRST_CALL"]

    offset = 10
    assert run_on_ranks(dist.get_world_size, ranks=1) == [1]
    monkeypatch.setenv("SET_AFTER_THE_FIRST_CALL", "yes")
    for share, variable in run_on_ranks(task, 100):
        assert isinstance(share, Share)
        assert (share.rows.tolist(), variable) == ([110, 110, 111], "yes")


def test_the_first_real_error_is_raised_with_its_traceback():
    def fail_beside_waiting_ranks():
        if dist.get_rank() == 2:
            raise KeyError("label")
        dist.barrier()

    with pytest.raises(KeyError, match="label") as caught:
        run_on_ranks(fail_beside_waiting_ranks)
    assert str(caught.value.__cause__).startswith("rank 2 failed")
    assert "in fail_beside_waiting_ranks" in str(caught.value.__cause__)


def test_an_error_that_cannot_be_unpickled_keeps_its_text():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail():
        raise Odd(1, 2)

    with pytest.raises(RuntimeError, match="Odd: 1 and 2"):
        run_on_ranks(fail, ranks=1)


@pytest.mark.parametrize(
    ("die", "text"),
    [(lambda: os._exit(3), "exited with code 3"), (os.abort, "died of SIGABRT. gloo aborts")],
)
def test_a_dead_rank_is_named_before_the_errors_of_its_peers(die, text):
    with pytest.raises(RuntimeError, match=f"^Rank 1 {text}"):
        run_on_ranks(lambda: die() if dist.get_rank() == 1 else dist.barrier(), ranks=2)


def test_a_hang_shows_where_each_rank_stands():
    def wait_for_a_peer():
        dist.recv(torch.zeros(1), src=2)

    def oversleep():
        time.sleep(1000)

    with pytest.raises(TimeoutError, match="ranks 1-2 had not finished, though rank 0 had") as hang:
        run_on_ranks(lambda: [int, wait_for_a_peer, oversleep][dist.get_rank()](), timeout=2)
    _, first, second = str(hang.value).split("\n\n")
    assert (first[:6], second[:6]) == ("Rank 1", "Rank 2")
    assert "in wait_for_a_peer" in first
    assert "in oversleep" in second
    assert "multiprocessing" not in str(hang.value)


@pytest.mark.parametrize("options", [{"ranks": 0}, {"ranks": 1.5}, {"timeout": 0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must be"):
        run_on_ranks(int, **options)


def test_a_script_needs_no_guard_and_its_modules_need_not_be_on_the_path(tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "a.py").write_text("def double(x):\n    return 2 * x\n")
    script = """
        import importlib.util, pickle, sys, types
        import lightning as L, torch
        from lightning_gather.testing import run_on_ranks

        print("ran once")
        spec = importlib.util.spec_from_file_location("made.up", "hidden/a.py")
        sys.modules["made"] = types.ModuleType("made")
        helpers = sys.modules["made.up"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(helpers)

        class Model(L.LightningModule):
            def test_step(self, x):
                self.log("mean", helpers.double(x).mean(), sync_dist=True)

        def evaluate():
            assert pickle.loads(pickle.dumps(Model)) is Model  # as Lightning asks of hparams
            trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_gather", logger=False)
            loader = torch.utils.data.DataLoader(torch.arange(5.0), batch_size=2)
            return trainer.test(Model(), loader, verbose=False)[0]["mean"]

        print(run_on_ranks(evaluate, ranks=2), "pytest" in sys.modules)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.count("ran once") == 1
    assert output.splitlines()[-1] == "[4.0, 4.0] False"
