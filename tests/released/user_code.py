"""A user's classes, which the stored files name. They must keep their names and their module."""

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, SumMetric

from lightning_gather import losses, metrics
from lightning_gather.strategies import GatherStrategyMixin

LOSSES = ["CLIPLoss", "InfoNCELoss", "NTXentLoss", "SigLIPLoss", "SupConLoss"]
SAMPLES = torch.arange(80.0, dtype=torch.float64).square().sin().view(10, 8)


def loss_of(loss, rows):
    if isinstance(loss, losses.SupConLoss):
        return loss(rows, torch.arange(len(rows)) % 2)
    return loss(*rows.chunk(2, dim=1))


def loader(batch_size=4):
    return DataLoader(range(len(SAMPLES)), batch_size=batch_size)


class Boxes(metrics.GatherMetric):
    def __init__(self):
        super().__init__(id_state="names")
        self.add_gather_state("names", persistent=True)
        self.add_gather_state("boxes", persistent=True)

    def update(self, names, boxes):
        self.names.append(names)
        self.boxes.append(boxes)

    def compute(self):
        return dict(zip(self.names, map(len, self.boxes), strict=True))


class OwnStrategy(GatherStrategyMixin, DDPStrategy):
    pass


class Embedder(L.LightningModule):
    """Learns every loss's parameters with Adam."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.eye(8))
        self.losses = torch.nn.ModuleList(
            getattr(losses, name)(learn_temperature=True) for name in LOSSES
        )
        self.mean_id = MeanMetric()
        self.double()

    def training_step(self, ids):
        return sum(loss_of(loss, SAMPLES[ids] @ self.weight) for loss in self.losses)

    def validation_step(self, ids):
        self.mean_id.update(ids)
        self.log("mean_id", self.mean_id)
        return self.predict_step(ids)

    def predict_step(self, ids):
        names = [f"sample {each}" for each in ids.tolist()]
        return {"id": ids, "name": names, "embedding": SAMPLES[ids].float()}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Ranker(L.LightningModule):
    """Trains against a queue, and raises at the sample ``last``."""

    last = None

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.eye(8))
        inner = losses.InfoNCELoss(0.5, learn_temperature=True, false_negative_margin=0.5)
        self.loss, self.queue = losses.MatryoshkaLoss(inner, [4, 2]), losses.NegativeQueue(6, 4)
        self.rows = SumMetric()
        self.rows.persistent(True)
        self.double()

    def training_step(self, ids):
        queries, keys = (SAMPLES[ids] @ self.weight).chunk(2, dim=1)
        loss = self.loss(queries, keys, shared_negatives=self.queue.keys)
        self.queue.push(keys)
        self.rows.update(len(ids))
        return loss

    def predict_step(self, ids):
        if self.last in ids.tolist():
            raise ZeroDivisionError
        return Embedder.predict_step(self, ids)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)
