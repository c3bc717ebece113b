import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from tests.accelerator.checks import assert_near, host_waits
from tests.accelerator.models import Pairs, samples
from tests.accelerator.pool import device_trainer


def watch(callback):
    """The waits in each call of the hook that follows a step."""
    hook, by_step = callback.on_predict_batch_end, []

    def watched(*args, **kwargs):
        with host_waits() as waits:
            hook(*args, **kwargs)
        by_step.append(waits)

    callback.on_predict_batch_end = watched
    return by_step


def predict(strategy, folder):
    callbacks = [
        outputs := GatherOutputs("predict", id_key="id"),
        GatherPredictionWriter(folder / "out.npy", keys="embedding"),
        GatherPredictionWriter(folder / "out.parquet", id_key="id"),
    ]
    waits = [watch(callback) for callback in callbacks]
    trainer = device_trainer(strategy, callbacks=callbacks)
    trainer.predict(Pairs(), DataLoader(samples(13), 1), return_predictions=False)
    return outputs.result("predict"), waits


@pytest.mark.parametrize("strategy", ["ours", "stock"])
def test_predictions_arrive_whole_with_one_wait_a_step(devices, strategy, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    expected = Pairs().predict_step(next(iter(DataLoader(samples(13), 13))))
    results, waits = zip(*devices.run(predict, strategy, tmp_path, setup="alone"), strict=True)
    for result in results:
        assert result["embedding"].is_cpu
        assert_near(result, expected)
    table = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (table["id"], table["name"]) == (expected["id"].tolist(), expected["name"])
    for rows in (table["embedding"], np.load(tmp_path / "out.npy")):
        assert_near(torch.tensor(rows), expected["embedding"])
    # With NCCL alone, the ranks' check for errors after steps 1, 2, 4, ... goes through the device.
    checks = (1, 2, 4, 8) if strategy == "stock" else ()
    for by_step in itertools.chain.from_iterable(waits):
        assert all(len(own) <= 1 + (step in checks) for step, own in enumerate(by_step, 1)), by_step
