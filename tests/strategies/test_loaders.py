"""Any loader is exact, or gets a warning whose advice applies."""

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from lightning_gather.callbacks import GatherOutputs
from lightning_gather.samplers import GlobalBatchSampler
from tests.strategies.models import Judge, numbers, run_script
from tests.trainers import make_trainer


def log_mean(module, batch):
    module.log("mean", batch.double().mean(), sync_dist=True)


def average(make_loader, *args, **options):
    return run_script(log_mean, make_loader(*args), **options)


def stateful(batch_size, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(range(13), batch_size, num_workers=workers)


@pytest.mark.parametrize(("batch_size", "workers"), [(3, 0), (1, 1)])
def test_torchdatas_loader(ranks, batch_size, workers):
    pytest.importorskip("torchdata")
    assert ranks.run(average, stateful, batch_size, workers) == [({"mean": 6}, [])] * 3


class Prefetching(DataLoader):
    def __iter__(self):
        yield from list(super().__iter__())


class Counted(BatchSampler):
    def __iter__(self):
        for self.count, batch in enumerate(super().__iter__()):
            yield batch


class Logged(DistributedSampler):
    def __iter__(self):
        self.order = list(super().__iter__())
        return iter(self.order)


def subclassed():
    return Prefetching(range(13), batch_sampler=Counted(Logged(range(13)), 3, drop_last=False))


def test_subclasses_that_keep_the_order_are_exact(ranks):
    assert ranks.run(average, subclassed) == [({"mean": 6}, [])] * 3


class SelfBatching(DataLoader):
    def __iter__(self):
        return iter(torch.tensor(list(self.sampler)).split(self.batch_size))


class Blocks(DistributedSampler):
    def __iter__(self):
        start = self.rank * self.num_samples
        return (index % len(self.dataset) for index in range(start, start + self.num_samples))


class ByLength(BatchSampler):
    def __iter__(self):
        order = sorted(self.sampler, key=lambda index: index % 3)
        return iter(BatchSampler(order, self.batch_size, self.drop_last))


def by_length(wrap=lambda batches: batches):
    batches = ByLength(SequentialSampler(range(7)), 3, drop_last=False)
    return DataLoader(range(7), batch_sampler=wrap(batches))


INEXACT = {
    "wrap its batch sampler in lightning_gather.samplers.GlobalBatchSampler": by_length,
    "Take the batches from super().__iter__()": lambda: SelfBatching(range(7), 2),
    "let Lightning add the distributed": lambda: DataLoader(range(7), sampler=Blocks(range(7))),
}


def warn_of(advice):
    return average(INEXACT[advice])[1]


@pytest.mark.parametrize("advice", INEXACT)
def test_the_advice_fits_the_loader(ranks, advice):
    (warning,), others = ranks.run(warn_of, advice, world=2)
    assert (advice in warning, others) == (True, [])


class Dropping(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() if 4 not in batch)


def dropping():
    return Dropping(range(7))


def test_a_dropped_batch_that_hides_a_stand_in_gets_a_warning(ranks):
    first, (warning,), last = (warned for _, warned in ranks.run(average, dropping))
    assert (first, last, "whose __iter__ drops batches" in warning) == ([], [], True)


def predict_global_batches():
    outputs = GatherOutputs()
    make_trainer(callbacks=[outputs]).predict(Judge(), by_length(GlobalBatchSampler))
    return outputs.result("predict").tolist()


@pytest.mark.parametrize("world", [2, 3])
def test_a_global_batch_sampler_makes_any_batches_exact(ranks, world):
    results = ranks.run(average, by_length, GlobalBatchSampler, world=world)
    assert results == [({"mean": 3}, [])] * world
    assert ranks.run(predict_global_batches, world=world) == [[0, 3, 6, 1, 4, 2, 5]] * world


def log_each_mean(module, batch):
    for name, rows in batch.items():
        if rows is not None:
            module.log(name, rows.mean(), sync_dist=True, batch_size=len(rows))


def combine(mode, batch_size):
    loaders = {"short": numbers(7, batch_size), "long": numbers(17, batch_size)}
    return run_script(log_each_mean, CombinedLoader(loaders, mode))


def test_combined_loaders_of_different_lengths(ranks):
    assert ranks.run(combine, "max_size", 2) == [(pytest.approx({"short": 3, "long": 8}), [])] * 3
    for mode, batch_size, advice in [
        ("max_size", 1, "Use a batch size of at least 2"),
        ("min_size", 2, "Use the mode 'sequential' or 'max_size'"),
        ("max_size_cycle", 2, "Use the mode 'sequential' or 'max_size'"),
    ]:
        _, (warning,) = ranks.run(combine, mode, batch_size)[0]
        assert advice in warning
