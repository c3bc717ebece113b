"""What training gets without exact_train."""

import itertools
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchmetrics import CatMetric, SumMetric

from tests.checks import assert_close, recorded_calls
from tests.strategies.training.models import (
    SizedStream,
    Stream,
    Towers,
    assert_trains_as,
    cut,
    dense_loss,
    fit,
    join_streams,
    joined_batches,
    own_stream,
    plain_loop,
    shares,
    weights_of,
)
from tests.trainers import sharding_warnings


def train_on_unequal_streams():
    def loss_of(parts):
        means = [reference.loss(torch.tensor(part)) for part in parts if part]
        reference.kinds = ["fused"]
        fused = reference.loss(torch.tensor([*itertools.chain(*parts)]), dense_loss)
        reference.kinds = ["mean"]
        return sum(means) / len(means) + fused

    lengths = [5, 9, 0]
    steps = list(itertools.zip_longest(*(cut(ids, 2) for ids in shares(lengths)), fillvalue=[]))
    for kind in Stream, SizedStream, list:
        model, reference = Towers(["mean", "fused"]), Towers()
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "use_distributed_sampler": False}
        trainer = fit(model, own_stream(lengths, 2, kind), exact=False, **options)
        assert trainer.global_step == 6
        assert joined_batches(model) == [join_streams(shares(lengths), 2)] * 2
        assert_close(weights_of(model), plain_loop([steps] * 2, reference, 2, loss_of=loss_of))


def test_unequal_streams_finish_with_the_mean_over_the_ranks_that_have_a_batch(ranks):
    ranks.run(train_on_unequal_streams)


class Noisy(Towers):
    def training_step(self, ids, batch_idx):
        return super().training_step(ids, batch_idx) * torch.rand(())


def compare_with_stock_ddp():
    weighted = WeightedRandomSampler(torch.ones(14), 14, replacement=False)
    loaders = [DataLoader(range(14), 2), DataLoader(range(14), 2, sampler=weighted)]
    for loader in [*loaders, own_stream([6, 5, 6], 2)]:
        weights = []
        for using in "stock", "ours":
            torch.manual_seed(0)
            fit(model := Noisy(), loader, using=using, max_epochs=2)
            weights.append(weights_of(model))
        assert torch.equal(*weights)
    counts = []
    for using, samples in itertools.product(["stock", "ours"], [6, 18]):
        with recorded_calls() as calls:
            fit(Towers(), DataLoader(range(samples), 2), using=using)
        counts.append(len(calls))
    assert counts[1] - counts[0] == counts[3] - counts[2]


def test_even_steps_stay_as_under_stock_ddp(ranks):
    ranks.run(compare_with_stock_ddp)


class Peeking(Towers):
    def on_train_epoch_end(self):
        torch.rand(1 + self.global_rank)  # the ranks' generators drift apart
        if self.trainer.is_global_zero:
            next(iter(self.trainer.train_dataloader))


def draw_a_custom_order():
    for generator in None, torch.Generator().manual_seed(dist.get_rank()):
        sampler = WeightedRandomSampler(torch.ones(40), 40, replacement=False, generator=generator)
        fit(model := Peeking(), DataLoader(range(40), 10, sampler=sampler), False, max_epochs=3)
        epochs = [list(itertools.chain(*batches)) for batches in joined_batches(model)]
        assert [sorted(ids) for ids in epochs] == [list(range(40))] * 3
        assert epochs[1] != epochs[2]


def test_all_ranks_draw_a_custom_samplers_order_alike(ranks):
    ranks.run(draw_a_custom_order, world=2)


class Independent(DistributedSampler):
    def __iter__(self):
        generator = torch.Generator().manual_seed(int(self.seed))
        return iter(torch.randint(12, (len(self),), generator=generator).tolist())


class Prefetching(DataLoader):
    """Its thread reaches the sampler while rank 0 fetches, and while the other rank does not."""

    def __iter__(self):
        batches, read = super().__iter__(), []
        self.thread = threading.Thread(target=read.extend, args=(batches,))

        def take():
            if self.thread.ident is None:
                self.thread.start()
            self.thread.join()
            yield from read

        return take()


class Waiting(Towers):
    def on_train_start(self):
        if self.global_rank:
            self.trainer.train_dataloader.thread.start()
            self.trainer.train_dataloader.thread.join()


def keep_draws_of_their_own():
    rank, ids = dist.get_rank(), range(12)
    shard = [*range(rank, 9, 2), 0][:5]  # padded
    for loader in (
        DataLoader(ids, 2, sampler=Independent(ids, seed=np.int64(rank))),
        DataLoader(ids, 2, sampler=shard),
    ):
        fit(stock := Towers(), loader, using="stock")
        fit(ours := Towers(), loader, using="ours")
        assert ours.seen == stock.seen
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Towers(), loader)
    assert any("no sample in common" in str(each.message) for each in caught) == (rank == 1)
    fit(Waiting(), Prefetching(ids, 2, sampler=list(ids)), False)


def test_a_sampler_that_means_to_differ_by_rank_stays_as_under_stock_ddp(ranks):
    ranks.run(keep_draws_of_their_own, world=2)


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
    fit(Tagging(), OwnLoader(), False)
    with sharding_warnings() as warned:
        fit(model := Tagging(), OwnLoader())
    assert len(warned) == (dist.get_rank() == 1)
    assert_trains_as(model, [join_streams(shares([2, 5, 6]), 2)])


def test_a_loader_of_any_class_with_tensors_of_any_kind(ranks):
    ranks.run(lend_special_tensors)


def feed(is_sharded, exact):
    loader = own_stream([4, 4], 2) if is_sharded else DataLoader(Stream(range(4)), 2)
    with sharding_warnings() as warned:
        fit(Towers(), loader, exact, max_epochs=2)
    return warned


@pytest.mark.parametrize("exact", [False, True])
def test_one_warning_when_all_ranks_feed_the_same_rows(ranks, exact):
    (warning,), others = ranks.run(feed, False, exact, world=2)
    assert "the same rows" in warning
    assert others == []
    assert ranks.run(feed, True, exact, world=2) == [[], []]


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
    trainer = fit(model, loader, False, resumed, **options)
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
