"""Modules, loaders and strategies that the strategy's tests share."""

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import CatMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryRecall

from lightning_gather._comm import current_step
from lightning_gather.strategies import GatherStrategyMixin
from tests.trainers import make_trainer, sharding_warnings

_HAS_AVERAGE = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="an older gloo lacks the average that sync_dist then asks for"
)
BOTH_GRAD_MODES = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("gloo", id="no_grad"),
        pytest.param("cpu:gloo", id="inference_mode", marks=_HAS_AVERAGE),
    ],
)


class Judging:
    """Scores samples that are integers, in every way that user code does. Right on 0 and 1."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.register_buffer("synced_by_ddp", torch.zeros(1))
        self.accuracy, self.seen, self.trained = BinaryAccuracy(), CatMetric(), SumMetric()
        self.ranking = MetricCollection([BinaryAUROC(), BinaryAccuracy(), BinaryRecall()])
        self.steps = 0

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.steps += not current_step().is_stand_in
        batch = torch.atleast_1d(torch.as_tensor(batch))
        self.layer(batch[:, None].float())
        if dataloader_idx == 0:
            self.accuracy(batch < 2, torch.ones_like(batch))
            self.log("accuracy", self.accuracy)
        self.ranking.update((batch * 7 % 10) / 10, batch % 2)
        self.seen.update(batch)
        options = {"sync_dist": True, "batch_size": len(batch)}
        self.log("mean", batch.double().mean(), prog_bar=True, **options)
        self.log("count", float(len(batch)), reduce_fx="sum", **options)
        self.log("least", batch.min() + 1.0, reduce_fx="min", **options)
        return batch

    def on_test_epoch_end(self):
        self.log_dict(self.ranking.compute(), sync_dist=True)
        self.samples = sorted(torch.atleast_1d(self.seen.compute()).int().tolist())
        self.ranking.reset()
        self.seen.reset()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.test_step(batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self):
        self.on_test_epoch_end()

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.steps += not current_step().is_stand_in
        return batch

    def training_step(self, batch):
        self.trained.update(len(batch))
        return self.layer(batch[:, None].float()).sum() * 0

    def configure_model(self):
        """ModelParallelStrategy asks for this hook."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Judge(Judging, L.LightningModule):
    pass


class GatherModelParallel(GatherStrategyMixin, ModelParallelStrategy):
    pass


class Stream(IterableDataset):
    """This rank's stretch of the integers, with ``split[rank]`` of them."""

    def __init__(self, split):
        self.split = split

    def own(self):
        rank = torch.distributed.get_rank()
        return range(sum(self.split[:rank]), sum(self.split[: rank + 1]))

    def __iter__(self):
        return iter(self.own())


def stream(*split):
    return DataLoader(Stream(split), 2)


def evaluate(loaders, stage="test", strategy="ours", model=Judge, **options):
    """What a run logs, the samples that its metrics saw, its real steps and its warnings."""
    model = model()
    with sharding_warnings() as warned:
        trainer = make_trainer(strategy, **options)
        logged = getattr(trainer, stage)(model, loaders, verbose=False)
    return logged, model.samples, model.steps, warned


class Scripted(L.LightningModule):
    """Each of its steps is ``step(module, batch)``, and ``state`` gives its attributes."""

    def __init__(self, step=None, **state):
        super().__init__()
        self.weight, self.step = torch.nn.Parameter(torch.zeros(())), step
        for name, value in state.items():
            setattr(self, name, value)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.batch_idx = str(batch_idx)  # a number that changes would count as a side effect
        if self.step is not None:
            self.step(self, batch)

    validation_step = test_step

    def training_step(self, batch, batch_idx):
        self.test_step(batch, batch_idx)
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def numbers(size, batch_size):
    return DataLoader(torch.arange(size, dtype=torch.float64), batch_size)


def run_script(step, loaders, stage="test", strategy="ours", state=None, **options):
    """What a run of a ``Scripted`` module logs, and its warnings."""
    with sharding_warnings() as warned:
        trainer = make_trainer(strategy, **options)
        getattr(trainer, stage)(Scripted(step, **state or {}), loaders)
    return {key: value.item() for key, value in trainer.callback_metrics.items()}, warned
