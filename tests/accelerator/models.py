"""A module that uses a loss, ``chunked_forward`` and metrics, and its data."""

import lightning as L
import torch
import torchmetrics
from torch.utils.data import IterableDataset

from lightning_gather.losses import CLIPLoss, chunked_forward
from lightning_gather.metrics import EmbeddingRetrieval


def samples(count):
    rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "id": index, "name": f"n{index}"} for index, x in enumerate(rows)]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Pairs(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.loss = torch.nn.Linear(4, 4), CLIPLoss()
        self.mean, self.retrieval = torchmetrics.MeanMetric(), EmbeddingRetrieval(top_k=1)

    def training_step(self, batch):
        x = batch["x"]
        loss = self.loss(chunked_forward(self.encoder, x, chunk_size=2), x.flip(1), ids=batch["id"])
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=len(x))
        return loss

    def validation_step(self, batch):
        x, outputs = batch["x"], self.predict_step(batch)
        self.mean.update(x)
        self.retrieval.update(outputs["embedding"], x, document_ids=batch["name"])
        self.log("mean", self.mean)
        self.log("plain", x.mean(), sync_dist=True, batch_size=len(x))
        self.log_dict(self.retrieval)
        return outputs

    def predict_step(self, batch):
        return {"embedding": self.encoder(batch["x"]), "id": batch["id"], "name": batch["name"]}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)
