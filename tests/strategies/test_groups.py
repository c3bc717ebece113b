"""The gloo group beside the strategy's own: without it, when it fails, and in nested Trainers."""

import os
from unittest import mock

import torch
import torch.distributed as dist

from lightning_gather import all_gather
from lightning_gather._comm import get_context, make_context
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import error_of, the_same_error
from tests.ranks import GROUP_TIMEOUT
from tests.strategies.models import Scripted, numbers, run_script
from tests.trainers import make_trainer


def log_mean(module, batch):
    all_gather(batch)
    module.log("mean", batch.mean(), sync_dist=True)


def run_with_no_side_group():
    made = dist.get_pg_count()
    result = run_script(log_mean, numbers(7, 1), strategy=GatherDDPStrategy(side_group=False))
    return result, dist.get_pg_count() - made


def test_with_no_side_group_none_is_made(ranks):
    assert ranks.run(run_with_no_side_group) == [(({"mean": 3}, []), 0)] * 3


def run_on_a_missing_interface():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="missing0"):
        error = error_of(run_script, log_mean, numbers(7, 1))
        cured = run_with_no_side_group()
    assert cured[0] == run_script(log_mean, numbers(7, 1)) == ({"mean": 3}, [])
    return error


def test_a_side_group_that_cannot_be_made_names_the_cures(ranks):
    message = the_same_error(ranks.run(run_on_a_missing_interface), RuntimeError)
    for words in "GLOO_SOCKET_IFNAME", "limit of open files", "side_group=False", "missing0":
        assert words in message


class Probing(Scripted):
    """Runs another Trainer in a hook, as a linear probe does."""

    def on_validation_epoch_start(self):
        outer = get_context()
        self.probed = run_script(log_mean, numbers(5, 1))
        assert isinstance(error_of(run_script, lambda *_: 1 / 0, numbers(3, 1)), ZeroDivisionError)
        assert get_context() is outer
        assert outer.header_channel.group is not dist.group.WORLD

    def training_step(self, batch):
        return self.weight * 0


def fit_with_a_probe():
    live = len(dist.distributed_c10d._world.pg_map)
    model, trainer = Probing(log_mean), make_trainer(max_epochs=2, num_sanity_val_steps=0)
    trainer.fit(model, numbers(3, 1), numbers(7, 1))
    assert len(dist.distributed_c10d._world.pg_map) == live
    assert get_context().header_channel.group is dist.group.WORLD
    return model.probed, trainer.callback_metrics["mean"].item()


def test_a_nested_trainer_gives_the_outer_one_its_groups_back(ranks):
    assert ranks.run(fit_with_a_probe) == [(({"mean": 2}, []), 3)] * 3


def free_groups_while_their_threads_free_tensors():
    for _ in range(100):
        with make_context(None, torch.device("cpu"), GROUP_TIMEOUT) as comm:
            total = comm.all_reduce(torch.ones(1)).item()
        del comm
    return total


def test_freeing_a_side_group_never_hangs(ranks):
    assert ranks.run(free_groups_while_their_threads_free_tensors) == [3] * 3
