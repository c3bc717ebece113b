"""The pickles, checkpoints and prediction files of a release load, and go on working."""

import json
import pickle

import lightning
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torchmetrics
from packaging.version import Version

from lightning_gather import GatherMismatchError, Rows, all_gather, losses
from tests.checks import assert_close, assert_same, recorded_calls
from tests.released.make_0_1_0 import FOLDER, feed, stock_metrics
from tests.released.user_code import LOSSES, SAMPLES, Embedder, loader, loss_of
from tests.trainers import make_trainer

NAMES = [f"sample {index}" for index in range(10)]


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def needs_as_new(package):
    made_with = json.loads((FOLDER / "versions.json").read_text())[package.__name__]
    is_older = Version(package.__version__) < Version(made_with)
    return pytest.mark.skipif(is_older, reason=f"holds objects of {package.__name__} {made_with}")


def test_small_classes():
    assert_same(load("GatherLayer").apply(torch.ones(2)), (torch.ones(2),))
    assert_same(all_gather(load("Rows")), Rows([torch.ones(2, 4), torch.ones(0, 4)]))
    bucket, whole = load("TensorBucket")
    assert (bucket.current_size, bucket.max_size) == (4, 16)
    bucket.all_gather()
    assert whole.tolist() == [[0, 1], [2, 3]]


def test_errors():
    kinds = [RuntimeError, ValueError, TypeError, OSError, ImportError]
    for error, kind in zip(load("GatherMismatchError"), kinds, strict=True):
        assert isinstance(error, GatherMismatchError)
        assert isinstance(error, kind)
        assert str(error) == "the ranks differ"
    assert isinstance(load("NoDataError"), ValueError)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name):
    for learns, stored in zip((False, True), load(name), strict=True):
        outcomes = []
        for loss in stored, getattr(losses, name)(0.25, learn_temperature=learns):
            rows = SAMPLES.clone().requires_grad_()
            value = loss_of(loss, rows)
            outcomes.append([value, *torch.autograd.grad(value, [rows, *loss.parameters()])])
        assert_close(*outcomes)
        stored.log_scale.data.zero_()
        stored.reset_parameters()
        assert_close(stored.temperature, torch.tensor(0.25), 1e-6)
        assert name in repr(stored)


def use_own_metrics():
    axes, boxes, knn = torch.eye(4), load("GatherMetric"), load("KNNAccuracy")
    assert boxes.compute() == {"a": 2, "b": 0}
    assert boxes(["c"], Rows([torch.zeros(1, 4)])) == {"c": 1}
    assert boxes.compute() == {"a": 2, "b": 0, "c": 1}
    assert knn.compute() == 0.75
    knn.update(axes, torch.tensor([0, 0, 0, 0]))
    assert knn.compute() == 0.5
    for name in "EmbeddingRetrieval", "EmbeddingRetrieval-computed":
        retrieval = load(name)
        assert retrieval["recall@1"].compute() == 0.75
        assert list(retrieval.compute()) == ["recall@1", "mrr@1", "ndcg@1"]
        retrieval.update(axes[2:], relevant_ids=["a", "b"])
        assert retrieval["recall@1"].compute() == retrieval.compute()["recall@1"] == 0.375
        retrieval.reset()
        assert retrieval(axes, axes)["mrr@1"] == 1


@needs_as_new(torchmetrics)
def test_our_metrics(ranks):
    use_own_metrics()
    assert load("EmbeddingRetrieval-paired").compute()["recall@1"] == 0.5
    ranks.run(use_own_metrics, world=1)


def use_fused_metrics():
    for name, stock in stock_metrics().items():
        stored = load(f"fused-{name}")
        assert isinstance(stored, type(stock))
        feed(stock)
        stock.compute()
        for metric in stored, stock:
            metric.update(torch.tensor([0.9, 0.7]), torch.tensor([0, 1]))
        with recorded_calls() as calls:
            value = pickle.loads(pickle.dumps(stored)).compute()
        assert len(calls) == 1
        assert_close(value, stock.compute(), 1e-6)


@needs_as_new(torchmetrics)
def test_fused_metrics(ranks):
    ranks.run(use_fused_metrics, world=2)


def assert_parquet_in(folder):
    table = pq.read_table(folder / "predictions.parquet")
    embeddings = SAMPLES.float().numpy()
    assert table.to_pydict() == {
        "id": [*range(10)],
        "name": NAMES,
        "embedding": embeddings.tolist(),
    }
    assert table.schema == pq.read_schema(FOLDER / "predictions.parquet")


def assert_predictions_in(folder):
    assert_parquet_in(folder)
    assert_same(np.load(folder / "predictions.npy"), SAMPLES.float().numpy())


def test_prediction_files():
    assert_predictions_in(FOLDER)


@pytest.mark.parametrize("moment", ["new", "used"])
def test_callbacks(moment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs, writers = load(f"GatherOutputs-{moment}"), load(f"GatherPredictionWriter-{moment}")
    expected = {"id": torch.arange(10), "name": NAMES}
    if moment == "used":
        assert_same(outputs.result("predict"), expected)
    make_trainer(callbacks=[outputs, *writers]).predict(Embedder(), loader(3))
    assert_same(outputs.result("predict"), expected)
    assert_predictions_in(tmp_path)


def fit_with(name):
    model = load("module-after-fit")
    trainer = make_trainer(load(name), num_sanity_val_steps=0)
    trainer.fit(model, loader(), loader())
    return trainer.global_step, trainer.callback_metrics["mean_id"].item()


@needs_as_new(lightning)
@needs_as_new(torchmetrics)
@pytest.mark.parametrize("name", ["GatherDDPStrategy", "GatherStrategyMixin"])
def test_a_strategy_and_a_fitted_module(ranks, name):
    assert ranks.run(fit_with, name) == [(1, 4.5)] * 3


def test_training_resumes_with_adams_state():
    model = Embedder()
    make_trainer(max_epochs=3).fit(model, loader(10), ckpt_path=FOLDER / "adam.ckpt")
    assert_close(model.state_dict(), torch.load(FOLDER / "adam-resumed.pt"))
