"""Any map-style loader gives each sample once, in evaluation and in training."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
    random_split,
)

from lightning_gather import all_gather
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.samplers import GlobalBatchSampler
from tests.checks import error_of, the_same_error
from tests.strategies.models import Judge, numbers, run_script
from tests.strategies.training.models import (
    KINDS,
    Towers,
    assert_trains_as,
    cut,
    fit,
    joined_batches,
    shuffled,
)
from tests.trainers import make_trainer, sharding_warnings

ROWS = range(13)


class Prefetching(DataLoader):
    def __iter__(self):
        yield from list(super().__iter__())


class SelfBatching(DataLoader):
    def __iter__(self):
        return map(torch.tensor, cut(list(self.sampler), self.batch_size))


class Wrapping(DataLoader):
    """It has bound its sampler before anyone could lead it."""

    def __init__(self, dataset, batch_size, **options):
        super().__init__(dataset, batch_size, **options)
        self.inner = DataLoader(dataset, batch_size, sampler=self.sampler)

    def __iter__(self):
        return iter(self.inner)


class Counted(BatchSampler):
    def __iter__(self):
        for self.count, batch in enumerate(super().__iter__()):
            yield batch


class Skipping(BatchSampler):
    def __iter__(self):
        return ([x for x in batch if x != 13] for batch in super().__iter__())


class ByLength(BatchSampler):
    def __iter__(self):
        order = sorted(self.sampler, key=lambda index: index % 3)
        return iter(BatchSampler(order, self.batch_size, self.drop_last))


class Logged(DistributedSampler):
    def __iter__(self):
        self.order = list(super().__iter__())
        return iter(self.order)


class Blocks(DistributedSampler):
    def __iter__(self):
        start = self.rank * self.num_samples
        return (index % len(self.dataset) for index in range(start, start + self.num_samples))


class Unsized:
    def __iter__(self):
        return iter(ROWS)


def stateful(*args, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **options)


def own_rows():
    return list(ROWS[dist.get_rank() :: dist.get_world_size()])


def by_length():
    return ByLength(SequentialSampler(ROWS), 3, drop_last=False)


BY_LENGTH = [*ROWS[::3], *ROWS[1::3], *ROWS[2::3]]
# Each with the order of its outputs, if one process has one.
UNPADDED = {
    "torchdata": (lambda: stateful(ROWS, 3), ROWS),
    "torchdata with a worker": (lambda: stateful(ROWS, 1, num_workers=1), ROWS),
    "a prefetching loader": (lambda: Prefetching(ROWS, 2), ROWS),
    "a loader that cuts up its sampler": (lambda: SelfBatching(ROWS, 2), ROWS),
    "a batch sampler that skips": (
        lambda: DataLoader(range(14), batch_sampler=Skipping(range(14), 3, False)),
        ROWS,
    ),
    "buckets": (lambda: DataLoader(ROWS, batch_sampler=by_length()), BY_LENGTH),
    "global buckets": (
        lambda: DataLoader(ROWS, batch_sampler=GlobalBatchSampler(by_length())),
        BY_LENGTH,
    ),
    "a list of batches": (lambda: DataLoader(ROWS, batch_sampler=cut(ROWS, 4)), ROWS),
    "a sampler with no length": (lambda: DataLoader(ROWS, 2, sampler=Unsized()), ROWS),
    "a sampler of this rank's rows": (lambda: DataLoader(ROWS, 2, sampler=own_rows()), ROWS),
    "batches of this rank's rows": (
        lambda: DataLoader(ROWS, batch_sampler=cut(own_rows(), 2)),
        ROWS,
    ),
}
PADDED = {
    "blocks": (lambda: DataLoader(ROWS, 2, sampler=Blocks(ROWS)), ROWS),
    "subclasses": (
        lambda: Prefetching(ROWS, batch_sampler=Counted(Logged(ROWS), 3, drop_last=False)),
        shuffled(13, 0),
    ),
}


def evaluate_each():
    for name, (make_loader, order) in (UNPADDED | PADDED).items():
        model, outputs = Judge(), GatherOutputs()
        with sharding_warnings() as warned:
            (logged,) = make_trainer(callbacks=[outputs]).test(model, make_loader(), verbose=False)
        results = logged["mean"], model.samples, outputs.result("test").tolist(), warned
        assert results == (pytest.approx(6), list(ROWS), list(order), []), (name, results)


def train_on_each():
    for name, (make_loader, _) in UNPADDED.items():
        with sharding_warnings() as warned:
            fit(model := Towers(KINDS), make_loader(), max_epochs=2)
        epochs = joined_batches(model)
        seen = [sorted(itertools.chain(*batches)) for batches in epochs]
        assert (seen, warned) == ([list(ROWS)] * 2, []), (name, seen, warned)
        assert_trains_as(model, epochs)
    fit(model := Towers(), Wrapping(range(12), 2))
    assert sorted(itertools.chain(*joined_batches(model)[0])) == list(range(12))


@pytest.mark.parametrize("run", [evaluate_each, train_on_each])
def test_each_sample_once(ranks, run):
    pytest.importorskip("torchdata")
    ranks.run(run)


class Dropping(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() if 4 not in batch)


def log_mean(module, batch):
    module.log("mean", batch.double().mean())


def test_a_loader_may_drop_batches(ranks):
    assert (
        ranks.run(run_script, log_mean, Dropping(range(7)))
        == [(pytest.approx({"mean": 17 / 6}), [])] * 3
    )


class Endless:
    def __iter__(self):
        return (index % 64 for index in itertools.count())


class Overlong(Endless):
    def __len__(self):
        return 2**40


class Outrunning(Endless):
    def __len__(self):
        return 20


def train_without_end():
    for sampler, steps in (Endless(), [5]), (Overlong(), [5]), (Outrunning(), [4, 1]):
        loader = DataLoader(range(64), 6 // dist.get_world_size(), sampler=sampler)
        fit(model := Towers(KINDS), loader, max_steps=5, max_epochs=None)
        assert_trains_as(model, [cut(range(6 * count), 6) for count in steps])


@pytest.mark.parametrize("world", [1, 3])
def test_an_endless_sampler(ranks, world):
    ranks.run(train_without_end, world=world)


class Steering(Towers):
    def on_train_epoch_start(self):
        loader = self.trainer.train_dataloader
        assert (type(loader), loader.dataset, loader.batch_size) == (DataLoader, range(20), 2)
        loader.sampler.set_epoch(100 + self.current_epoch)
        loader.batch_sampler.batch_size = 2 + self.current_epoch


def steer_the_loader():
    fit(model := Steering(), DataLoader(range(20), 2, shuffle=True), max_epochs=2)
    assert_trains_as(model, [cut(shuffled(20, 100), 6), cut(shuffled(20, 101), 9)])
    sampler = DistributedSampler(range(20), seed=5, drop_last=True)
    fit(model := Steering(), DataLoader(range(20), 2, sampler=sampler), max_epochs=2)
    assert_trains_as(model, [cut(shuffled(20, 105)[:18], 6), cut(shuffled(20, 106)[:18], 9)])

    orders = []
    for seed in 1, 2, 1:
        model, sampler = Towers(), WeightedRandomSampler(torch.ones(20), 12)
        torch.manual_seed(seed + 10 * dist.get_rank())
        fit(model, DataLoader(range(20), 2, sampler=sampler))
        orders.append(joined_batches(model))
    assert orders[0] == orders[2] != orders[1]

    generator = torch.Generator().manual_seed(dist.get_rank())
    sampler = WeightedRandomSampler(torch.ones(20), 20, replacement=False, generator=generator)
    fit(model := Towers(), DataLoader(range(20), 2, sampler=sampler), max_epochs=2)
    sampler.generator = torch.Generator().manual_seed(0)
    assert_trains_as(model, [cut(list(sampler), 6) for _ in range(2)])


def test_hooks_seeds_and_generators_decide_the_order_as_on_one_device(ranks):
    ranks.run(steer_the_loader)


class Files:
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return int(self.names[index])


def deal_other_datasets():
    own = random.Random(dist.get_rank())
    subset, _ = random_split(range(40), [30, 10], torch.Generator().manual_seed(dist.get_rank()))
    errors = []
    for dataset in subset, Files(own.sample([str(x) for x in range(30)], 30)):
        errors.append(error_of(fit, model := Towers(), DataLoader(dataset, 2)))
        assert model.seen == []
    fit(Towers(), DataLoader(subset, 2), use_distributed_sampler=False)
    return errors


def test_a_dataset_that_differs_between_the_ranks_is_refused(ranks):
    of_split, of_files = zip(*ranks.run(deal_other_datasets, world=2), strict=True)
    assert "random_split with no seed" in the_same_error(of_split, ValueError)
    assert "dataset.names in different orders" in the_same_error(of_files, ValueError)


def log_each_mean(module, batch):
    for name, rows in batch.items():
        if rows is not None:
            module.log(name, rows.mean(), batch_size=len(rows))


def combine(mode, short, batch_size=6):
    batch_size //= dist.get_world_size() if dist.is_initialized() else 1
    loaders = {"short": numbers(short, batch_size), "long": numbers(17, batch_size)}
    return run_script(log_each_mean, CombinedLoader(loaders, mode))


def test_combined_loaders_of_different_lengths(ranks):
    for mode, short in ("max_size", 7), ("min_size", 10), ("max_size_cycle", 10):
        logged, _ = combine(mode, short)
        assert ranks.run(combine, mode, short) == [(pytest.approx(logged), [])] * 3
    errors = ranks.run(error_of, combine, "min_size", 7)
    assert "use the mode 'sequential' or 'max_size'" in the_same_error(errors, ValueError)


class Capped(DataLoader):
    def __len__(self):
        return 2


class Cyclic(torch.utils.data.Dataset):
    def __init__(self):
        self.part = Subset(self, range(13))

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index


class Banking(Towers):
    def on_train_epoch_start(self):
        self.bank = torch.cat([all_gather(ids) for ids in self.trainer.train_dataloader])


def train_with_odd_loaders():
    fit(model := Towers(), Capped(range(30), 2))
    assert_trains_as(model, [cut(range(12), 6)])
    fit(model := Banking(), DataLoader(Cyclic().part, 2))
    assert_trains_as(model, [cut(ROWS, 6)])
    return model.bank.unique().tolist()


def test_a_loaders_own_length_and_a_hook_that_reads_the_loader_with_a_gather(ranks):
    assert ranks.run(train_with_odd_loaders) == [list(ROWS)] * 3
