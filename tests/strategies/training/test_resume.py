"""A resumed run goes on with the next sample, and ends with the uninterrupted run's weights."""

import functools
import random

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    Callback,
    GradientAccumulationScheduler,
)
from torch.utils.data import DataLoader, WeightedRandomSampler

from tests.checks import assert_close, error_of, the_same_error
from tests.released.make_0_1_0 import FOLDER
from tests.released.user_code import Embedder, loader
from tests.strategies.models import GatherModelParallel
from tests.strategies.training.models import (
    Sharded,
    Stream,
    Towers,
    cut,
    fit,
    joined_batches,
    own_stream,
    shuffled,
    weights_of,
)
from tests.trainers import sharding_warnings


class Saving(Callback):
    """Saves at every moment, under names such as ``step-0-2``."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, moment):
        name = f"{moment}-{trainer.current_epoch}-{trainer.fit_loop.batch_idx + 1}"
        trainer.save_checkpoint(self.folder / name)

    def on_train_batch_end(self, trainer, *args):
        self.save(trainer, "step")

    def on_validation_end(self, trainer, module):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "epoch")


class Validating(Towers):
    def __init__(self):
        super().__init__(["mean", "fused"])
        self.validated, self.started = [], []

    def on_train_epoch_start(self):
        self.started.append(self.current_epoch)
        if hasattr(dataset := self.trainer.train_dataloader.dataset, "set_epoch"):
            dataset.set_epoch(self.current_epoch)

    def validation_step(self, ids):
        self.validated.append(self.global_step)

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # sets the loaders up before the resume
        return super().configure_optimizers()


def run(make_loader, ckpt_path=None, model=Validating, **options):
    options = {"max_epochs": 2, "val": DataLoader(range(3)), "val_check_interval": 2} | options
    with sharding_warnings() as warned:
        trainer = fit(model := model(), make_loader(), ckpt_path=ckpt_path, **options)
    model.warned = warned
    model.steps = trainer.global_step
    return model


def assert_resumes(make_loader, folder, steps_before, **options):
    """``steps_before`` has, for each checkpoint's name, the steps that are not taken again."""
    whole = run(make_loader, callbacks=[Saving(folder)], **options)
    batches = [batch for epoch in joined_batches(whole) for batch in epoch]
    for name, steps in steps_before.items():
        resumed = run(make_loader, folder / name, **options)
        taken = [batch for epoch in joined_batches(resumed) for batch in epoch]
        assert taken == batches[steps:], (name, taken)
        assert_close(weights_of(resumed), weights_of(whole))
        assert (resumed.steps, resumed.warned) == (whole.steps, []), (name, resumed.warned)


class Loading(list):
    def __init__(self, ids):
        super().__init__(ids)
        self.loaded = []

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


def shuffling(dataset=range(22)):
    return DataLoader(dataset, 6 // dist.get_world_size(), shuffle=True)


class Shifting(list):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index + 30 * self.epoch


def resume_map_style_data(folder):
    assert_resumes(lambda: shuffling(Shifting(range(22))), folder / "shifting", {"step-1-2": 6})
    moments = {"step-0-2": 2, "validation-0-2": 2, "step-0-4": 4, "validation-0-4": 4}
    assert_resumes(shuffling, folder, moments | {"epoch-0-4": 4, "step-1-3": 7})
    assert run(shuffling, folder / "step-0-2").validated[0] == 2
    started = [0, 1] if lightning.__version__ < "2.5" else [1]
    assert run(shuffling, folder / "step-0-4").started == started
    moments = {"step-0-1": 1, "step-0-3": 3, "epoch-0-4": 4, "step-1-2": 6}
    assert_resumes(shuffling, folder / "x", moments, accumulate_grad_batches=2, max_steps=4)
    stopped = fit(Validating(), shuffling(), max_steps=6, max_epochs=2)
    stopped.save_checkpoint(folder / "stopped")
    return weights_of(run(shuffling))


def resume_on_other_ranks(path):
    dataset = Loading(range(22))
    model = run(lambda: shuffling(dataset), path)
    assert set(dataset.loaded) <= set(shuffled(22, 1)[12:])
    assert joined_batches(model) == [cut(shuffled(22, 1), 6)[2:]]
    return weights_of(model)


def resume_with_another_batch_size(path):
    model = run(lambda: DataLoader(range(22), 4, shuffle=True), path)
    assert (joined_batches(model), model.warned) == ([cut(shuffled(22, 1)[12:], 8)], [])
    return run(lambda: DataLoader(range(23), 4, shuffle=True), path).warned


def resume_with_other_batches(path):
    def batched(size):
        return lambda: DataLoader(range(20), batch_sampler=cut(range(20), size))

    run(batched(2), callbacks=[Saving(path)], max_epochs=1)
    model = run(batched(3), path / "step-0-1", max_epochs=1)
    assert (joined_batches(model), model.warned) == ([[[*range(4, 9)], *cut(range(9, 20), 6)]], [])


def test_a_batch_sampler_may_resume_with_another_size(ranks, tmp_path):
    ranks.run(resume_with_other_batches, tmp_path, world=2)


def test_map_style_data(ranks, tmp_path):
    whole = ranks.run(resume_map_style_data, tmp_path)[0]
    for world, name in (3, "stopped"), (1, "stopped"), (2, "step-1-2"):
        assert_close(ranks.run(resume_on_other_ranks, tmp_path / name, world=world)[0], whole)
    (warning,), _ = ranks.run(resume_with_another_batch_size, tmp_path / "stopped", world=2)
    assert "the same data" in warning


class Dropping(Validating):
    def loss(self, ids):
        return super().loss(ids) * (torch.rand(()) + random.random())

    def on_fit_start(self):
        torch.manual_seed(self.global_rank)
        random.seed(self.global_rank)


def resume_random_draws(folder):
    def make_loader():
        generator = torch.Generator().manual_seed(dist.get_rank())
        sampler = WeightedRandomSampler(torch.ones(11), 11, generator=generator)
        return DataLoader(range(11), 2, sampler=sampler)

    moments = {"step-1-2": 5, "epoch-1-3": 6, "step-2-1": 7}
    assert_resumes(make_loader, folder, moments, model=Dropping, max_epochs=3)


def test_a_samplers_own_generator_and_the_ranks_generators(ranks, tmp_path):
    ranks.run(resume_random_draws, tmp_path, world=2)


class Plateau(Validating):
    def validation_step(self, ids):
        self.log("loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": schedule, "monitor": "loss"}]


def resume_schedules(folder):
    def run_with(*callbacks, path=None, max_epochs=3):
        callbacks = [GradientAccumulationScheduler({0: 2}), *callbacks]
        limits = {"max_epochs": max_epochs, "max_steps": 100}
        return run(shuffling, path, Plateau, callbacks=callbacks, **limits)

    whole = weights_of(run_with(Saving(folder)))
    run_with(max_epochs=2).trainer.save_checkpoint(folder / "after")
    for name in "step-1-1", "step-1-4", "validation-1-4", "epoch-1-4", "after":
        assert_close(weights_of(run_with(path=folder / name)), whole)


def test_plateau_and_accumulation_schedules(ranks, tmp_path):
    ranks.run(resume_schedules, tmp_path, world=2)


class Stateful(Stream):
    place, read = 0, 0

    def __iter__(self):
        while self.place < len(self.ids):
            self.place, self.read = self.place + 1, self.read + 1
            yield self.ids[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def resume_streams(folder):
    moments = {"step-0-1": 1, "validation-0-2": 2, "step-0-4": 4, "epoch-0-4": 4, "step-1-3": 7}
    assert_resumes(lambda: own_stream([3, 7, 0], 2, Stateful), folder, moments)
    loader = own_stream([3, 7, 0], 2, Stateful)
    run(lambda: loader, folder / "step-1-3")
    assert loader.dataset.read == [1, 3, 0][dist.get_rank()]  # the last batch, and the rest
    moments = {"step-0-3": 3, "step-1-2": 6}
    for kind in Stream, Stateful:
        make_loader = functools.partial(own_stream, [3, 7, 0], 2, kind)
        assert_resumes(make_loader, folder / kind.__name__, moments, accumulate_grad_batches=2)
    moments = {"step-0-1": 1, "epoch-0-2": 2}  # each epoch goes on where the last one stopped
    make_loader = functools.partial(own_stream, [20, 20, 20], 2, Stateful)
    assert_resumes(make_loader, folder / "endless", moments, limit_train_batches=2)
    options = {"limit_train_batches": 2, "accumulate_grad_batches": 2}
    assert_resumes(make_loader, folder / "endless, summed", {"step-1-1": 3}, **options)


def resume_streams_on_other_ranks(folder):
    def make_loader():
        return own_stream([5, 5], 2, Stateful)

    assert joined_batches(run(make_loader, folder / "epoch-0-4")) == [
        cut([0, 1, 5, 6, 2, 3, 7, 8, 4, 9], 4)
    ]
    return error_of(run, make_loader, folder / "step-0-1")


def test_streams(ranks, tmp_path):
    ranks.run(resume_streams, tmp_path)
    errors = ranks.run(resume_streams_on_other_ranks, tmp_path, world=2)
    assert "Resume on 3 ranks, or from a checkpoint of an" in the_same_error(errors, ValueError)


class Offset(Stream):
    """A loaded state is where the next iteration starts, and the state stays at the end."""

    start = place = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for each in self.ids[self.place :]:
            self.place += 1
            yield each

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class Demanding(Stateful):
    def state_dict(self, workers, batch_size):
        raise AssertionError("only its own loader knows the arguments")


class Placing(Towers):
    def train_dataloader(self):
        trainer = self.trainer

        class FromTheStep(Stream):
            def __iter__(self):
                return iter(range(6 * trainer.global_step, 36))

        return DataLoader(FromTheStep(None), 2)


def resume_streams_of_any_kind(folder):
    moments = {"step-0-1": 1, "step-0-2": 2, "epoch-0-2": 2, "step-1-1": 3}
    for kind in Offset, Demanding:
        assert_resumes(functools.partial(own_stream, [4, 3, 1], 2, kind), folder / "own", moments)
        assert_resumes(lambda kind=kind: DataLoader(kind(range(11)), 2), folder / "one", moments)
    options = {"model": Placing, "val": None, "max_epochs": 1}
    whole = run(lambda: None, callbacks=[Saving(folder)], **options)
    resumed = run(lambda: None, folder / "step-0-4", **options)
    assert_close(weights_of(resumed), weights_of(whole))
    assert ["its own place" in each for each in resumed.warned] == [True] * (dist.get_rank() == 0)


def test_streams_of_any_kind(ranks, tmp_path):
    ranks.run(resume_streams_of_any_kind, tmp_path)


class ShardedTowers(Validating, Sharded):
    pass


def resume_sharded(folder):
    whole = None
    for options in {"callbacks": [Saving(folder)]}, {"ckpt_path": folder / "step-0-3"}:
        using = GatherModelParallel(3, 1)
        model = run(shuffling, model=ShardedTowers, using=using, val=None, max_epochs=1, **options)
        whole = whole or model
    assert joined_batches(model) == [joined_batches(whole)[0][3:]]
    assert_close(weights_of(model), weights_of(whole))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="an older FSDP2 needs a GPU")
def test_fsdp2(ranks, tmp_path):
    ranks.run(resume_sharded, tmp_path)


def resume_a_released_checkpoint():
    fit(model := Embedder(), loader(10), ckpt_path=FOLDER / "adam.ckpt", max_epochs=3)
    assert_close(model.state_dict(), torch.load(FOLDER / "adam-resumed.pt"))


def test_a_released_checkpoint(ranks):
    ranks.run(resume_a_released_checkpoint, world=1)
