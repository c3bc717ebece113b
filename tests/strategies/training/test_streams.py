"""Streams in training: of unequal length, of any class, and the same on all ranks."""

import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, SumMetric

from tests.strategies.training.models import (
    KINDS,
    SizedStream,
    Stream,
    Towers,
    assert_trains_as,
    cut,
    fit,
    join_streams,
    joined_batches,
    own_stream,
    shares,
)
from tests.trainers import notices, sharding_warnings


def train_on_own_data():
    for kind in Stream, SizedStream, list:
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "use_distributed_sampler": False}
        with sharding_warnings() as warned:
            trainer = fit(model := Towers(KINDS), own_stream([5, 9, 0], 2, kind), **options)
        assert (trainer.global_step, warned) == (6, [])
        assert_trains_as(model, [join_streams(shares([5, 9, 0]), 2)] * 2, accumulate=2)
    fit(model := Towers(), own_stream([9, 1, 9], 2, SizedStream), limit_train_batches=0.8)
    assert_trains_as(model, [join_streams(shares([9, 1, 9]), 2)[:4]])


def test_each_rank_may_have_any_amount_of_its_own_data(ranks):
    ranks.run(train_on_own_data)


class Planning(Towers):
    def configure_optimizers(self):
        self.planned = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def train_on_one_stream():
    for loader, batches, planned in [
        (DataLoader(Stream(range(22)), 2), cut(range(22), 6), -1),
        (DataLoader(SizedStream(range(19)), 2), cut(range(19), 6), 8),
        (DataLoader(SizedStream(range(22)), 2, drop_last=True), cut(range(18), 6), 6),
        (DataLoader(Stream(range(22)), 2, drop_last=True), cut(range(18), 6), -1),
        (OwnBatches(7), cut(range(7), 6), 4),
    ]:
        with notices() as told:
            fit(model := Planning(KINDS), loader, max_epochs=2)
        assert_trains_as(model, [batches] * 2)
        assert model.planned == planned
        assert ["its own files" in each for each in told] == [True] * (dist.get_rank() == 0)


class OwnBatches:
    def __init__(self, size):
        self.batches = torch.arange(size).split(2)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def test_a_stream_that_is_the_same_on_all_ranks_is_dealt_out(ranks):
    ranks.run(train_on_one_stream)


class Drawn(Stream):
    def __iter__(self):
        left = list(self.ids)
        while left:
            yield left.pop((random.getrandbits(8) + np.random.randint(99)) % len(left))


class DrawingApart(Towers):
    def on_train_batch_end(self, *args):
        for _ in range(self.global_rank):
            random.random(), np.random.rand()


def train_on_a_stream_that_draws(workers):
    with pytest.MonkeyPatch.context() as patch:
        for name in "PL_GLOBAL_SEED", "PL_SEED_WORKERS":
            patch.setenv(name, "0")  # so that they are put back
        L.seed_everything(0, workers=True, verbose=False)
        loader = DataLoader(Drawn(range(14)), 2, num_workers=workers)
        fit(model := DrawingApart(), loader, max_epochs=2)
    return [np.concatenate(batches).tolist() for batches in joined_batches(model)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_draws_alike_whatever_else_the_ranks_draw(ranks, workers):
    first, second = ranks.run(train_on_a_stream_that_draws, workers, world=2)[0]
    assert sorted(first) == sorted(second) == list(range(14))
    assert first != second


def train_on_streams_that_part():
    ids = [[*range(4), *range(10 * rank + 10, 10 * rank + 14)] for rank in range(2)]
    with sharding_warnings() as warned:
        fit(model := Towers(), DataLoader(Stream(ids[dist.get_rank()]), 2))
    assert_trains_as(model, [[[0, 1, 2, 3], *join_streams([x[4:] for x in ids], 2)]])
    return warned


def test_ranks_that_part_later_keep_their_own_batches(ranks):
    (warning,), others = ranks.run(train_on_streams_that_part, world=2)
    assert ("Each rank keeps its own" in warning, others) == (True, [])


class Tagged(torch.Tensor):
    pass


class OwnLoader:
    """Its last batch on rank 1 is short, and every batch has a tensor of ``batch_size`` rows."""

    batch_size = np.int64(2)

    def __iter__(self):
        for part in cut(shares([2, 5, 6])[dist.get_rank()], 2):
            ids = torch.tensor(part).as_subclass(Tagged)
            ids.tag = "kept"
            yield {"ids": ids, "edges": torch.eye(2).to_sparse()}


class Tagging(Towers):
    def training_step(self, batch, batch_idx):
        assert (batch["ids"].tag, batch["edges"].is_sparse) == ("kept", True)
        return super().training_step(batch["ids"].as_subclass(torch.Tensor), batch_idx)


def lend_special_tensors():
    with sharding_warnings() as warned:
        fit(model := Tagging(), OwnLoader())
    assert warned == []
    assert_trains_as(model, [join_streams(shares([2, 5, 6]), 2)])


def test_a_loader_of_any_class_with_tensors_of_any_kind(ranks):
    ranks.run(lend_special_tensors)


class Counting(Towers):
    def __init__(self):
        super().__init__()
        self.total, self.ids = SumMetric(), CatMetric()
        self.total.persistent(True)
        self.ids.persistent(True)

    def training_step(self, ids, batch_idx):
        self.total.update(2**ids)
        self.ids.update(ids)
        return self.loss(ids)


def count(saved, resumed, epochs):
    loader = own_stream({1: [8], 2: [2, 6], 3: [1, 7, 0]}[dist.get_world_size()], 2)
    model, saving = Counting(), ModelCheckpoint(saved.parent, saved.stem, every_n_train_steps=1)
    options = {"callbacks": [saving], "enable_checkpointing": True, "max_epochs": epochs}
    trainer = fit(model, loader, resumed, **options)
    trainer.save_checkpoint(saved.with_name(f"after-{saved.name}"))
    return model.total.compute().item(), sorted(model.ids.compute().tolist())


def test_persistent_metric_states_count_once_on_any_number_of_ranks(ranks, tmp_path):
    ranks.run(count, tmp_path / "first.ckpt", None, 1, world=2)
    for name in "first.ckpt", "after-first.ckpt":  # the one is saved in a stand-in step of rank 0
        assert torch.load(tmp_path / name)["state_dict"]["total.sum_value"] == 255
    for world in 2, 3:
        saved = tmp_path / str(world) / "second.ckpt"
        results = ranks.run(count, saved, tmp_path / "after-first.ckpt", 2, world=world)
        assert results == [(510, sorted(2 * list(range(8))))] * world
