"""Made ``0.1.0/``, as ``python -m tests.released.make_0_1_0`` on that release (commit 7e46f0a).

It is a record, and a model for the next release's script. It refuses to overwrite the folder.
"""

import contextlib
import importlib.metadata
import json
import pathlib
import pickle
import tempfile

import torch
import torchmetrics as tm

from lightning_gather import GatherLayer, GatherMismatchError, Rows, TensorBucket, losses, metrics
from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from lightning_gather.strategies import GatherDDPStrategy
from tests.ranks import GROUP_TIMEOUT, RankPool
from tests.released.user_code import LOSSES, Boxes, Embedder, OwnStrategy, loader
from tests.trainers import make_trainer

FOLDER = pathlib.Path(__file__).parent / "0.1.0"


def store(name, value):
    (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


def store_small_classes():
    store("GatherLayer", GatherLayer())
    store("Rows", Rows([torch.ones(2, 4), torch.ones(0, 4)]))
    bucket = TensorBucket(16)
    bucket.add_to_bucket(torch.arange(4.0), write_back_tensor=(whole := torch.zeros(2, 2)))
    store("TensorBucket", (bucket, whole))
    kinds = [GatherMismatchError, *GatherMismatchError.__subclasses__()]
    store("GatherMismatchError", [kind("the ranks differ") for kind in kinds])


def store_losses():
    for name in LOSSES:
        store(name, [getattr(losses, name)(0.25, learn_temperature=x) for x in (False, True)])


def store_own_metrics():
    axes = torch.eye(4)
    boxes, retrieval, knn = Boxes(), metrics.EmbeddingRetrieval(1), metrics.KNNAccuracy(1)
    boxes(["b", "a"], Rows([torch.zeros(0, 4), torch.zeros(2, 4)]))
    retrieval.update(documents=axes, document_ids=list("abcd"))
    retrieval.update(axes[:2], relevant_ids=[["a", "c"], ["b"]])
    knn.update(axes, torch.arange(4), bank=True)
    knn.update(axes, torch.tensor([0, 1, 2, 2]))
    for name, metric in {"GatherMetric": boxes, "EmbeddingRetrieval": retrieval}.items():
        store(name, metric)
    store("KNNAccuracy", knn)
    retrieval["recall@1"].compute()
    store("EmbeddingRetrieval-computed", retrieval)
    paired = metrics.EmbeddingRetrieval((1, 2), pad_id=-1)
    paired(axes, axes[[0, 1, 3, 2]])
    store("EmbeddingRetrieval-paired", paired)
    try:
        Boxes().compute()
    except RuntimeError as error:
        store("NoDataError", error)


def stock_metrics():
    return {
        "metric": tm.AUROC("binary"),
        "collection": tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary")]),
        "wrapper": tm.MinMaxMetric(tm.Accuracy("binary")),
        "composition": tm.Precision("binary") + tm.Recall("binary"),
    }


def feed(metric):
    metric.update(torch.tensor([0.1, 0.6, 0.35, 0.8]), torch.tensor([0, 0, 1, 1]))


def store_fused_metrics():
    for name, metric in stock_metrics().items():
        feed(metrics.fuse_sync(metric))
        metric.compute()
        store(f"fused-{name}", metric)


def store_callbacks_and_predictions():
    outputs = GatherOutputs("predict", keys=["id", "name"], id_key="id")
    parquet = GatherPredictionWriter("predictions.parquet", id_key="id")
    npy = GatherPredictionWriter("predictions.npy", keys="embedding")
    store("GatherOutputs-new", outputs)
    store("GatherPredictionWriter-new", [parquet, npy])
    with contextlib.chdir(FOLDER):
        make_trainer(callbacks=[outputs, parquet, npy]).predict(Embedder(), loader())
    store("GatherOutputs-used", outputs)
    store("GatherPredictionWriter-used", [parquet, npy])


def fit_on_a_rank(path):
    model, trainer = Embedder(), make_trainer()
    trainer.fit(model, loader(5), loader())
    trainer.save_checkpoint(path)
    return model


def store_training():
    store("GatherDDPStrategy", GatherDDPStrategy(timeout=GROUP_TIMEOUT))
    store("GatherStrategyMixin", OwnStrategy(timeout=GROUP_TIMEOUT, fuse_metrics=False))
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(RankPool(scratch)) as pool:
        from tests.released.make_0_1_0 import fit_on_a_rank  # a rank cannot import __main__'s

        store("module-after-fit", pool.run(fit_on_a_rank, FOLDER / "adam.ckpt", world=2)[0])
    model = Embedder()
    make_trainer(max_epochs=3).fit(model, loader(10), ckpt_path=FOLDER / "adam.ckpt")
    torch.save(model.state_dict(), FOLDER / "adam-resumed.pt")


if __name__ == "__main__":
    FOLDER.mkdir()
    versions = {x: importlib.metadata.version(x) for x in ("torch", "lightning", "torchmetrics")}
    (FOLDER / "versions.json").write_text(json.dumps(versions) + "\n")
    store_small_classes()
    store_losses()
    store_own_metrics()
    store_fused_metrics()
    store_callbacks_and_predictions()
    store_training()
