"""What release 0.2.0 could store beyond the first: it loads, and goes on working."""

import pickle
import shutil

import numpy as np
import pytest
import torch
import torchmetrics

from tests.checks import assert_close
from tests.released.make_0_2_0 import FOLDER, fit
from tests.released.test_stored_files import assert_parquet_in, needs_as_new
from tests.released.user_code import SAMPLES, Ranker, loader
from tests.trainers import make_trainer


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_matryoshka_and_a_queue():
    stored, fresh = Ranker(), Ranker()
    stored.loss, stored.queue = load("MatryoshkaLoss-NegativeQueue")
    fresh.training_step(torch.arange(4))
    assert_close(*(model.training_step(torch.arange(4, 8)) for model in (stored, fresh)))
    assert_close(stored.queue.keys, SAMPLES[2:8, 4:])


def test_a_sampler():
    sampler = load("GlobalBatchSampler")
    assert list(sampler) == [[4, 0, 2], [1, 3]]
    sampler.set_epoch(1)
    assert len(sampler) == 2


@needs_as_new(torchmetrics)
def test_the_metrics_keep_grades_exclusions_and_the_temperature():
    retrieval, knn = load("search-metrics")
    assert (retrieval.compute(), knn.compute()) == ({"ndcg@1": 0.5, "hit@1": 1}, 1)


@pytest.mark.parametrize("world", [1, 2])
def test_training_resumes_in_mid_epoch(ranks, world):
    for weights in ranks.run(fit, FOLDER / "mid-epoch.ckpt", world=world):
        assert_close(weights, torch.load(FOLDER / "uninterrupted.pt"))


@pytest.mark.skipif(np.__version__ < "2", reason="holds arrays of numpy 2")
def test_a_prediction_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FOLDER / "predictions.parquet.resume", "predictions.parquet.resume")
    model, (writer, outputs) = Ranker(), load("callbacks")
    model.last = 0  # which the stored rows hold
    make_trainer(callbacks=[writer]).predict(model, loader(), return_predictions=False)
    assert_parquet_in(tmp_path)
    assert (outputs.pad_value, outputs.allow_pickle) == (-1, True)
