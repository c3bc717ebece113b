"""Any number of ranks ends with the weights of a plain loop in one process."""

import pickle
import random

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler
from torchmetrics import CatMetric, MetricCollection, SumMetric

from lightning_gather.callbacks import GatherOutputs
from lightning_gather.samplers import GlobalBatchSampler
from tests.checks import assert_close, error_of, the_same_error
from tests.strategies.models import GatherModelParallel
from tests.strategies.training.models import (
    KINDS,
    SAMPLES,
    Sharded,
    SizedStream,
    Stream,
    Towers,
    assert_trains_as,
    cut,
    fit,
    join_streams,
    joined_batches,
    own_stream,
    plain_loop,
    shares,
    shuffled,
    strategy,
    weights_of,
)
from tests.trainers import notices, sharding_warnings


def train_on_map_style_data():
    batch_size = 12 // dist.get_world_size()
    with sharding_warnings() as warned, notices() as told:
        fit(model := Towers(KINDS), DataLoader(range(26), batch_size), max_epochs=2)
        assert_trains_as(model, [cut(range(26), 12)] * 2)
        fit(model := Towers(KINDS), DataLoader(range(49), batch_size, shuffle=True), max_epochs=2)
        assert_trains_as(model, [cut(shuffled(49, epoch), 12) for epoch in range(2)])
    is_told = dist.get_rank() == 0 and dist.get_world_size() > 1
    assert (["pass shuffle=True" in each for each in told], warned) == ([True] * is_told, [])


@pytest.mark.parametrize("world", [1, 2, 4, 3])
def test_map_style_data(ranks, world):
    ranks.run(train_on_map_style_data, world=world)


def train_on_random_cases():
    choose, world = random.Random(0), dist.get_world_size()
    for case in range(10):
        kinds = [KINDS[case % 5], *choose.sample(KINDS, case // 5)]
        model, size = Towers(kinds, choose.choice([None, 2])), choose.randint(1, 4)
        accumulate, clip = choose.randint(1, 3), choose.choice([None, 0.2])
        if case % 2:
            samples = choose.randint(1, 30)
            loader, batches = DataLoader(range(samples), size), cut(range(samples), size * world)
        else:
            lengths = choose.sample([0, 1, 5, 9, 12], world)
            loader = own_stream(lengths, size, choose.choice([Stream, SizedStream]))
            batches = join_streams(shares(lengths), size)
        fit(model, loader, max_epochs=2, accumulate_grad_batches=accumulate, gradient_clip_val=clip)
        assert_trains_as(model, [batches] * 2, accumulate=accumulate, clip=clip)


@pytest.mark.parametrize("world", [3, 2])
def test_random_data_losses_accumulation_chunks_and_clipping(ranks, world):
    ranks.run(train_on_random_cases, world=world)


class ByLength(BatchSampler):
    def __iter__(self):
        return (sorted(batch, reverse=True) for batch in super().__iter__())


def train_with_samplers():
    world = dist.get_world_size()
    own_sampler = DistributedSampler(range(13), seed=7)
    by_length = ByLength(range(7), 2, False)
    dealt = join_streams([[1, 0, 6], [3, 2], [5, 4]], 2)
    cases = [
        (DataLoader(range(13), 2, drop_last=True), cut(range(12), 6)),
        (DataLoader(range(13), 2, sampler=own_sampler), cut(shuffled(13, 7), 6)),
        (DataLoader(range(13), 2, num_workers=1), cut(range(13), 6)),
        (DataLoader(range(7), batch_sampler=by_length), dealt),
        (DataLoader(torch.arange(7).split(2), batch_size=None), cut(range(7), 6)),
    ]
    with sharding_warnings() as warned:
        for loader, batches in cases:
            fit(model := Towers(KINDS), loader)
            assert_trains_as(model, [batches])
    assert warned == []
    weighted = WeightedRandomSampler(torch.arange(1, 14), 13, replacement=False)
    fit(model := Towers(), DataLoader(range(13), 6 // world, sampler=weighted), max_epochs=2)
    for epoch, batches in enumerate(joined_batches(model)):
        torch.manual_seed(epoch)
        assert batches == cut(list(weighted), 6)


def test_samplers(ranks):
    ranks.run(train_with_samplers)


class Growing:
    """It has more batches in each epoch, which its length does not tell."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([[0, 1, 2, 3], [4], [5, 6], [7, 8, 9]][: 2 + getattr(self, "epoch", 0)])


class Validating(Towers):
    def __init__(self, *args):
        super().__init__(*args)
        self.validated = []

    def validation_step(self, ids):
        assert not self.trainer.strategy.in_stand_in_step
        self.validated.append(self.global_step)


def train_with_global_batches():
    epochs = [[[0, 1, 2, 3], [4], [5, 6], [7, 8, 9]][:steps] for steps in (2, 3, 4)]
    loader = DataLoader(range(10), batch_sampler=GlobalBatchSampler(Growing()))
    fit(model := Validating(KINDS), loader, val=DataLoader(range(3)), max_epochs=3)
    assert_trains_as(model, epochs)
    assert model.validated == [2, 5, 9]
    with pytest.raises(ValueError, match="Remove exact_train=False"):
        fit(Towers(), loader, using=strategy(exact_train=False))


def test_global_batches_need_exact_training(ranks):
    ranks.run(train_with_global_batches)


def validate_within_epochs():
    val, batches = DataLoader(range(3)), join_streams(shares([7, 0, 2]), 2)
    for kind, interval in (Stream, 2), (SizedStream, 0.5), (SizedStream, 2):
        loader, model = own_stream([7, 0, 2], 2, kind), Validating(KINDS)
        fit(model, loader, val=val, val_check_interval=interval, max_epochs=2)
        assert_trains_as(model, [batches] * 2)
        assert model.validated == [2, 4, 6, 8]
    fit(model := Towers(), own_stream([7, 0, 2], 2), limit_train_batches=3, max_epochs=2)
    assert_trains_as(model, [batches[:3]] * 2)


def test_val_check_interval_and_limits(ranks):
    ranks.run(validate_within_epochs)


class Peeking(Towers):
    def on_train_epoch_start(self):
        if self.trainer.is_global_zero:
            next(iter(self.trainer.train_dataloader))


def peek():
    loader, epochs = DataLoader(range(14), 2), [cut(range(14), 6)] * 2
    fit(model := Peeking(), loader, max_epochs=2)
    assert_trains_as(model, epochs)


def test_one_rank_may_read_the_loader(ranks):
    ranks.run(peek)


class Observing(Towers):
    def __init__(self):
        super().__init__()
        self.ids, self.norm = CatMetric(), torch.nn.BatchNorm1d(1, affine=False).double()

    def training_step(self, ids, batch_idx):
        self.ids.update(ids)
        self.norm(SAMPLES[ids, None])
        self.log("epoch_mean", ids.double().mean(), on_step=False, on_epoch=True, sync_dist=True)
        self.log("step_mean", ids.double().mean(), sync_dist=True)
        return {"loss": super().training_step(ids, batch_idx), "id": ids}


def observe():
    for loader, last in (DataLoader(range(7), 2), 6), (own_stream([0, 5, 2], 2), 4):
        outputs = GatherOutputs("train", keys="id", id_key=None if last == 6 else "id")
        options = {"callbacks": [outputs], "using": strategy(sync_batchnorm=False)}
        logged = fit(model := Observing(), loader, **options).callback_metrics
        assert sorted(model.ids.compute().tolist()) == list(range(7))
        assert outputs.result("train")["id"].tolist() == list(range(7))
        assert logged["epoch_mean"] == 3
        assert logged["step_mean"] == last
    # Rank 0 has no batch, and gets the statistics of rank 1 before each forward pass.
    alone = Observing().norm
    for ids in cut(range(5 if dist.get_rank() == 1 else 4), 2):
        alone(SAMPLES[ids, None])
    assert_close(model.norm.state_dict(), alone.state_dict())


def test_a_stand_in_adds_nothing_to_metrics_logs_outputs_or_running_statistics(ranks):
    ranks.run(observe)


class Reporting(Towers):
    """Reads its metrics in each step, and starts them anew in every second one."""

    def __init__(self):
        super().__init__()
        self.metrics, self.reports = MetricCollection([SumMetric(), CatMetric()]), []

    def training_step(self, ids, batch_idx):
        self.metrics(ids)
        return self.loss(ids)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        pickle.loads(pickle.dumps(self.metrics.clone())).reset()
        total, ids = (self.metrics.compute()[key] for key in ("SumMetric", "CatMetric"))
        self.reports.append((total.item(), sorted(ids.reshape(-1).tolist())))
        if batch_idx % 2:
            self.metrics.reset()


def report():
    fit(model := Reporting(), own_stream([1, 4, 3], 1))
    assert model.reports == [(6, [0, 1, 5]), (14, [0, 1, 2, 5, 6]), (10, [3, 7]), (14, [3, 4, 7])]


def test_metrics_may_be_read_reset_and_copied_in_a_stand_in_step(ranks):
    ranks.run(report)


class Manual(Towers):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, ids, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(ids, batch_idx))
        self.optimizers().step()
        self.lr_schedulers().step()


def optimise_manually():
    fit(model := Manual(KINDS), DataLoader(range(14), 2), max_epochs=2)
    assert_trains_as(model, [cut(range(14), 6)] * 2)
    fit(model := Manual(KINDS), own_stream([0, 5, 2], 2))
    assert_trains_as(model, [join_streams(shares([0, 5, 2]), 2)])


def test_manual_optimisation(ranks):
    ranks.run(optimise_manually)


def train_sharded():
    for loader, batches in [
        (DataLoader(range(14), 2), cut(range(14), 6)),
        (own_stream([0, 5, 2], 2), join_streams(shares([0, 5, 2]), 2)),
    ]:
        using = GatherModelParallel(3, 1)
        fit(model := Sharded(KINDS), loader, using=using, accumulate_grad_batches=2, max_epochs=2)
        (reference := Towers(KINDS)).scale.requires_grad_(False)
        assert_trains_as(model, [batches] * 2, reference, accumulate=2)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="an older FSDP2 needs a GPU")
def test_fsdp2(ranks):
    ranks.run(train_sharded)


def train_in_mixed_precision():
    expected = plain_loop([cut(range(14), 6)], Towers(KINDS)).float()
    for dtype, tolerance in ("bf16", 0.02), ("16", 0.003):
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0) if dtype == "16" else None
        precision = MixedPrecision(f"{dtype}-mixed", "cpu", scaler)
        using = strategy(precision_plugin=precision)
        fit(model := Towers(KINDS).float(), DataLoader(range(14), 2), using=using)
        assert_close(weights_of(model), expected, tolerance)


def test_mixed_precision(ranks):
    ranks.run(train_in_mixed_precision)


class Combining(Towers):
    def training_step(self, batch, batch_idx):
        return sum(map(self.loss, batch))


def train_on_combined_loaders():
    def loss_of(batches):
        return sum(reference.loss(torch.tensor(ids)) for ids in batches)

    loaders = [DataLoader(range(19), 2, drop_last=True), DataLoader(range(20, 44), 4)]
    fit(model := Combining(), loaders)
    steps = list(zip(cut(range(18), 6), cut(range(20, 44), 12) * 2, strict=False))
    reference = Towers()
    assert_close(weights_of(model), plain_loop([steps], reference, loss_of=loss_of))
    errors = []
    for sizes in (7, 12), (2, 4), (10, 12):
        loaders = [DataLoader(range(size), 2) for size in sizes]
        errors.append(error_of(fit, model := Combining(), loaders))
        assert model.global_step == 0
    return errors


def test_combined_loaders_are_exact_or_refused_before_the_first_step(ranks):
    for errors in zip(*ranks.run(train_on_combined_loaders), strict=True):
        assert "drop_last=True" in the_same_error(errors, ValueError)
