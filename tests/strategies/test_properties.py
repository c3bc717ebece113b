"""Random modules and loaders on a random number of ranks give one device's numbers."""

import dataclasses
import random
import types

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, MetricCollection

from lightning_gather import all_gather, all_reduce
from lightning_gather.samplers import GlobalBatchSampler
from lightning_gather.strategies import GatherDDPStrategy
from tests.trainers import make_trainer, sharding_warnings


@dataclasses.dataclass(slots=True)
class Slotted:
    metric: object


# Each way to hold a metric, and to get it back.
HOLDERS = {
    "attribute": (lambda m: m, lambda held: held),
    "dict of lists": (lambda m: {"a": [m]}, lambda held: held["a"][0]),
    "helper": (lambda m: types.SimpleNamespace(inner=(m,)), lambda held: held.inner[0]),
    "slots": (Slotted, lambda held: held.metric),
    "collection": (lambda m: [MetricCollection({"m": m})], lambda held: held[0]["m"]),
}


@dataclasses.dataclass
class Case:
    sizes: list[int]
    batch_size: int
    loader: str
    stage: str
    style: str
    holder: str
    made_in: str
    communicates: bool

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        return cls(
            sizes=[rng.randint(1, rng.choice([4, 12, 30])) for _ in range(rng.choice([1, 1, 2]))],
            batch_size=rng.choice([1, 1, 2, 3, 5, 8]),
            loader=rng.choice(["plain", "shuffled", "global batches"]),
            stage=rng.choice(["validate", "test", "fit"]),
            style=rng.choice(["sync_dist", "default", "on_step", "log_dict"]),
            holder=rng.choice(list(HOLDERS)),
            made_in=rng.choice(["__init__", "setup", "the epoch's start"]),
            communicates=rng.random() < 0.4,
        )

    def make_loader(self, size):
        values = torch.arange(size, dtype=torch.float64) ** 2
        if self.loader != "global batches":
            return DataLoader(values, self.batch_size, shuffle=self.loader == "shuffled")
        batches = [part.tolist() for part in torch.arange(size).split(self.batch_size)]
        return DataLoader(values, batch_sampler=GlobalBatchSampler(batches))


class Drawn(L.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.layer, self.logged = case, torch.nn.BatchNorm1d(1), MeanMetric()
        self.make_state("__init__")

    def make_state(self, moment):
        if moment == self.case.made_in:
            self.held = HOLDERS[self.case.holder][0](CatMetric())

    def setup(self, stage):
        self.make_state("setup")

    def on_validation_epoch_start(self):
        self.make_state("the epoch's start")
        self.count = 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        case = self.case
        if case.communicates:
            all_gather(batch)
        if not self.trainer.sanity_checking:
            HOLDERS[case.holder][1](self.held).update(batch)
        if not getattr(self.trainer.strategy, "in_stand_in_step", False):
            self.count += len(batch)
        if dataloader_idx == 0:
            self.logged.update(batch)
            self.log("metric", self.logged)
        options = {"sync_dist": case.style != "default", "on_epoch": True}
        if case.style == "on_step":
            for reduction in ("mean", "sum", "max"):
                value = getattr(batch, reduction)()
                self.log(reduction, value, reduce_fx=reduction, on_step=True, **options)
            return
        # Which keys a rank logs, and in which order, depends on its samples.
        for group in dict.fromkeys((batch % 5).tolist()):
            rows = batch[batch % 5 == group]
            if case.style == "log_dict":
                self.log_dict({f"mean{group}": rows.mean()}, batch_size=len(rows), **options)
            else:
                self.log(f"mean{group}", rows.mean(), batch_size=len(rows), **options)
                self.log(f"min{group}", rows.min(), reduce_fx="min", **options)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            seen = HOLDERS[self.case.holder][1](self.held).compute()
            self.totals = sorted(torch.atleast_1d(seen).tolist()), int(all_reduce(self.count))

    test_step, on_test_epoch_start = validation_step, on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def training_step(self, batch):
        return self.layer(torch.rand(2, 1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def run_case(case):
    model, loaders = Drawn(case), [case.make_loader(size) for size in case.sizes]
    trainer = make_trainer(GatherDDPStrategy())
    with sharding_warnings() as warned:
        if case.stage == "fit":
            trainer.fit(model, DataLoader(range(4)), loaders)
        else:
            getattr(trainer, case.stage)(model, loaders, verbose=False)
    logged = {key: value.item() for key, value in trainer.callback_metrics.items()}
    return logged, model.totals, warned


@pytest.mark.parametrize("world", [2, 4, 3])
def test_random_cases_equal_one_device(ranks, world):
    for seed in range(100 * world, 100 * world + 10):
        case = Case.draw(seed)
        logged, totals, _ = run_case(case)
        assert totals[1] == sum(case.sizes)
        expected = pytest.approx(logged), totals, []
        assert ranks.run(run_case, case, world=world) == [expected] * world, (seed, case)
