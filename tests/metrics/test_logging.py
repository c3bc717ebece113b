"""The metrics as objects in a Trainer's `self.log`."""

import lightning as L
import torch
import torch.distributed as dist
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from lightning_gather.metrics import EmbeddingRetrieval, KNNAccuracy, fuse_sync
from tests.checks import assert_close
from tests.trainers import make_trainer


class Logging(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.stock = MetricCollection([BinaryAccuracy(), BinaryAUROC()], prefix="stock/")
        self.retrieval = EmbeddingRetrieval(top_k=(1, 3))
        self.knn = KNNAccuracy(k=3)
        self.step_values = []
        fuse_sync(self, keep_cache=True)

    def validation_step(self, batch):
        queries, documents, labels = batch
        self.stock.update(queries[:, 0].sigmoid(), labels)
        self.knn.update(queries, labels)
        self.step_values.append(self.retrieval(queries, documents)["mrr@3"])
        self.log_dict(self.stock)
        self.log_dict(self.retrieval)
        self.log("knn", self.knn)
        self.log("step", self.retrieval["mrr@3"], on_step=True, on_epoch=False, prog_bar=True)

    def on_validation_batch_end(self, *_):
        assert self.trainer.progress_bar_metrics["step"] == self.step_values[-1]


def validate_twice(epochs):
    module, results = Logging(), []
    for rows in epochs:
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows), batch_size=2)
        trainer = make_trainer("stock", inference_mode=dist.is_initialized())
        results += trainer.validate(module, loader, verbose=False)
        assert module.retrieval.queries == module.knn.features == []
    return results


def test_logged_metrics_equal_one_device(ranks):
    epochs = [(*torch.randn(2, 12, 4), torch.arange(12) % 2) for _ in range(2)]
    expected = validate_twice(epochs)
    assert len(expected[0]) == 9
    assert_close(ranks.run(validate_twice, epochs, world_backend="cpu:gloo"), [expected] * 3, 1e-6)
