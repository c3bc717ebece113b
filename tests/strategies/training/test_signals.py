"""A signal or an exception on any rank leaves a checkpoint that loses nothing."""

import functools
import os
import signal
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    OnExceptionCheckpoint,
)
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from tests.checks import assert_close, error_of
from tests.strategies.training.models import (
    Towers,
    fit,
    own_stream,
    weights_of,
)
from tests.strategies.training.test_resume import (
    Dropping,
    Loading,
    Stateful,
    Validating,
    run,
    shuffling,
)
from tests.trainers import make_trainer


class Failing(Towers):
    def training_step(self, ids, batch_idx):
        if batch_idx == 2:
            raise KeyError("a bad batch")
        return super().training_step(ids, batch_idx)


def resume_after_an_exception(folder):
    loaders = {"map": shuffling, "stream": lambda: own_stream([7, 3, 5], 2, Stateful)}
    for name, make_loader in loaders.items():
        saving = OnExceptionCheckpoint(folder, name)
        error_of(fit, Failing(), make_loader(), callbacks=[saving], enable_checkpointing=True)
        fit(whole := Towers(), make_loader())
        fit(resumed := Towers(), make_loader(), ckpt_path=folder / f"{name}.ckpt")
        assert_close(weights_of(resumed), weights_of(whole))


def test_after_an_exception(ranks, tmp_path):
    ranks.run(resume_after_an_exception, tmp_path)


class Signalled(Dropping):
    """One rank gets the signal in the second step. The others' copies come a step late."""

    def __init__(self, send):
        super().__init__()
        self.send, self.total = send, SumMetric()
        self.total.persistent(True)

    def training_step(self, ids, batch_idx):
        self.total.update(len(ids))
        if self.global_step == (1 if self.global_rank == 1 else 2):
            self.send(self.trainer)
        return super().training_step(ids, batch_idx)


def resume_after_signals(folder):
    def stop(trainer):
        signal.raise_signal(signal.SIGTERM)

    def requeue(trainer):
        trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGTERM, None)

    def quiet():
        return Signalled(lambda trainer: None)

    # Lightning 2.4 would repeat a validation that came just before the checkpoint.
    train = functools.partial(run, val_check_interval=3 if lightning.__version__ < "2.5" else 2)
    streams = functools.partial(own_stream, [7, 3, 1], 2, Stateful)
    for name, make_loader in {"map": shuffling, "streams": streams}.items():
        whole = train(make_loader, model=quiet)
        saving = {"callbacks": [OnExceptionCheckpoint(folder, name)], "enable_checkpointing": True}
        with pytest.raises(SIGTERMException):
            train(make_loader, model=lambda: Signalled(stop), **saving)
        with (
            mock.patch.dict(os.environ, SLURM_JOB_ID="1"),
            mock.patch.object(signal_connector, "call", return_value=0) as scontrol,
        ):
            train(make_loader, model=lambda: Signalled(requeue), default_root_dir=folder / name)
        assert scontrol.call_count == (dist.get_rank() == 0)
        for path in folder / f"{name}.ckpt", folder / name / "hpc_ckpt_1.ckpt":
            resumed = train(make_loader, path, model=quiet)
            assert_close(weights_of(resumed), weights_of(whole))
            assert resumed.total.compute() == whole.total.compute()


def test_all_ranks_handle_a_signal_together(ranks, tmp_path):
    ranks.run(resume_after_signals, tmp_path)


class SignalledElsewhere(Validating):
    def __init__(self, hook, ranks):
        super().__init__()
        self.hook, self.ranks, self.evaluated = hook, ranks, 0

    def send(self, hook):
        if hook == self.hook and self.global_rank in self.ranks:
            signal.raise_signal(signal.SIGTERM)

    def on_validation_start(self):
        self.send("validation")

    def on_train_epoch_end(self):
        self.send("epoch")

    def test_step(self, ids):
        self.evaluated += 1
        self.send("step")

    predict_step = test_step


def signal_outside_training_steps(folder):
    whole = weights_of(run(shuffling))
    for hook, ranks in ("validation", [0, 1]), ("validation", [1]), ("epoch", [1]):
        saving = {"callbacks": [OnExceptionCheckpoint(folder, hook)], "enable_checkpointing": True}
        with pytest.raises(SIGTERMException):
            run(shuffling, model=functools.partial(SignalledElsewhere, hook, ranks), **saving)
        assert_close(weights_of(run(shuffling, folder / f"{hook}.ckpt")), whole)
        dist.barrier()
        (folder / f"{hook}.ckpt").unlink(missing_ok=True)
    for stage in "test", "predict":
        with pytest.raises(SIGTERMException):
            getattr(make_trainer(), stage)(
                model := SignalledElsewhere("step", [1]), DataLoader(range(99))
            )
        assert model.evaluated == 3


def test_a_signal_outside_a_training_step(ranks, tmp_path):
    ranks.run(signal_outside_training_steps, tmp_path, world=2)


class Corrupt(Loading):
    def __getitem__(self, index):
        return index // (index != 9)


def fail_alone(folder):
    """The others learn of it as its process ends."""
    saving = {"callbacks": [OnExceptionCheckpoint(folder)], "enable_checkpointing": True}
    error = error_of(fit, Towers(), DataLoader(Corrupt(range(24)), 3), **saving)
    if dist.get_rank() == 1:
        (folder / "error").write_text(type(error).__name__)
        os._exit(0)


def test_a_rank_that_fails_alone_ends_the_job_with_a_checkpoint(ranks, tmp_path):
    ranks.run(fail_alone, tmp_path, world=2, dying=1)
    assert (tmp_path / "error").read_text() == "ZeroDivisionError"
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 1
