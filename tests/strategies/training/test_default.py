"""What training gets without exact_train."""

import itertools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchmetrics import CatMetric, SumMetric

from tests.checks import assert_close, recorded_calls
from tests.strategies.training.models import (
    SizedStream,
    Stream,
    Towers,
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
