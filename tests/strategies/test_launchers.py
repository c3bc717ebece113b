"""Real launchers, each from a LightningCLI config. They run side by side, to share the wait."""

import contextlib
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
from unittest import mock

import lightning as L
import pytest
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from tests.ranks import LOOPBACK
from tests.strategies.job import make_cli
from tests.strategies.training.models import Towers

ROOT = pathlib.Path(__file__).parents[2]
JOB = ["-m", "tests.strategies.job"]
ENVIRONMENT = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


def configure(folder, strategy):
    folder.mkdir()
    trainer = {
        "strategy": strategy,
        "accelerator": "cpu",
        "devices": 2,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "default_root_dir": str(folder),
    }
    (folder / "config.yaml").write_text(json.dumps({"trainer": trainer, "seed_everything": False}))
    return [f"--config={folder / 'config.yaml'}"]


def by_class(**init_args):
    return {"class_path": "lightning_gather.strategies.GatherDDPStrategy", "init_args": init_args}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running(*args):
    command, environment = [sys.executable, *args], os.environ | ENVIRONMENT
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        yield
        assert process.wait(180) == 0
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def test_the_subprocess_torchrun_and_spawn_launchers(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    with (
        running(*JOB, *configure(tmp_path / "subprocess", by_class(timeout="0:01:00"))),
        running(*torchrun, *JOB, *configure(tmp_path / "torchrun", "ddp_gather")),
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch.object(sys, "argv", sys.argv[:1]),
    ):
        cli = make_cli(configure(tmp_path / "spawn", by_class(start_method="spawn")))
        (returned,) = cli.trainer.test(cli.model)
    expected = {"accuracy": 2 / 7, "mean": 3, "count": 7}
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("*/rank*.json")]
    assert [report["groups"] for report in reports] == [2] * 6  # the world, and one beside it
    for report in [returned, *reports]:
        assert {name: report[name] for name in expected} == pytest.approx(expected)


def test_a_config_reaches_the_arguments_of_the_mixin_and_of_ddp(tmp_path):
    strategy = by_class(exact_eval=False, fuse_metrics=False, process_group_backend="gloo")
    with mock.patch.object(sys, "argv", sys.argv[:1]):
        made = make_cli(configure(tmp_path / "run", strategy)).trainer.strategy
    assert (made.exact_eval, made.fuse_metrics, made.process_group_backend) == (
        False,
        False,
        "gloo",
    )


class Counting(Towers):
    def __init__(self):
        super().__init__()
        self.rows = SumMetric().share_memory()  # as spawn does to every tensor
        self.rows.persistent(True)

    def training_step(self, ids, batch_idx):
        self.rows.update(len(ids))
        return self.loss(ids)


def fit_on_forked_ranks():
    model, options = Counting(), {"strategy": "ddp_gather_notebook", "barebones": True}
    with mock.patch.dict(os.environ, ENVIRONMENT):
        trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, **options)
        trainer.fit(model, DataLoader(range(11), 2))
    return model.rows.sum_value.item()


def test_the_parent_gets_all_ranks_metric_states_once(ranks):
    assert ranks.run(fit_on_forked_ranks, world=1, world_backend=None) == [11]
