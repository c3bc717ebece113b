"""A module whose steps report on the numbers in their batch, and runs of it."""

import lightning as L
import numpy as np
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather import Rows
from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from tests.trainers import make_trainer, sharding_warnings


def per_sample(ids):
    return {
        "id": ids,
        "name": [f"n{i}" for i in ids.tolist()],
        "nested": (ids.numpy() * 0.5, Rows(torch.ones(i) for i in ids.tolist())),
    }


class Reporter(L.LightningModule):
    def __init__(self, report=per_sample):
        super().__init__()
        self.report, self.weight, self.delivered = report, torch.nn.Parameter(torch.ones(())), []

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.report(batch)

    validation_step = predict_step = test_step

    def training_step(self, batch):
        self.log("synced", batch.float().mean(), on_epoch=True, sync_dist=True, prog_bar=True)
        return {"loss": self.weight * batch.sum(), "id": batch}

    def on_outputs_gathered(self, outputs, stage, dataloader_idx):
        self.delivered.append((stage, dataloader_idx, self.trainer.sanity_checking, outputs))
        if stage == "validate" and outputs is not None:
            self.log("count", float(len(outputs["id"])), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader(size, batch_size=2, **options):
    return DataLoader(range(size), batch_size, **options)


def ready_batches():
    return DataLoader(torch.arange(10).split([3, 1, 4, 2]), None)


def run(loaders, strategy="ours", stage="test", report=per_sample, trainer_options=None, **options):
    callback = GatherOutputs(**options)
    trainer = make_trainer(strategy, callbacks=[callback], **trainer_options or {})
    with sharding_warnings() as warned:
        getattr(trainer, stage)(Reporter(report), loaders)
    return callback.result(stage), [text for text in warned if text.startswith("GatherOutputs")]


class Stream(IterableDataset):
    def __init__(self, by_rank=([4, 0, 3, 1, 2], [], [6, 5, 0])):
        self.by_rank = by_rank

    def __iter__(self):
        return iter(self.by_rank[dist.get_rank()])


class Dropping(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() if 1 not in batch)


def write(path, loaders, strategy="stock", report=per_sample, **options):
    """The warnings of a prediction into ``path``."""
    trainer = make_trainer(strategy, callbacks=[GatherPredictionWriter(path, **options)])
    with sharding_warnings() as warned:
        trainer.predict(Reporter(report), loaders, return_predictions=False)
    return [text for text in warned if text.startswith("GatherPredictionWriter")]


def read(path):
    return np.load(path) if path.suffix == ".npy" else pq.read_table(path).to_pydict()
