"""The module of examples/clip_digits.py, on two devices and on one CPU."""

import runpy

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_gather.callbacks import GatherOutputs
from lightning_gather.compat import get_world_size
from lightning_gather.strategies import GatherDDPStrategy
from tests.accelerator.checks import assert_near, on_host
from tests.accelerator.pool import device_trainer
from tests.examples.scripts import EXAMPLES
from tests.ranks import GROUP_TIMEOUT
from tests.simulator import counting


def train_and_test():
    example = runpy.run_path(str(EXAMPLES / "clip_digits.py"))
    images = torch.tensor(example["load_digits"]().images / 16, dtype=torch.float32)
    torch.manual_seed(0)
    model, outputs = example["HalvesCLIP"](), GatherOutputs("test")
    strategy = GatherDDPStrategy(timeout=GROUP_TIMEOUT)
    trainer = device_trainer(strategy, callbacks=[outputs], max_epochs=15)
    training = DataLoader(TensorDataset(images[:239]), 240 // get_world_size())
    with counting() as seen:
        trainer.fit(model, training)
    (scores,) = trainer.test(model, DataLoader(TensorDataset(images[240:341]), 20), verbose=False)
    result = {"outputs": outputs.result("test"), "temperature": model.loss.temperature}
    return on_host(result), scores, {record.what for record in seen.collectives}


def test_it_agrees_with_one_cpu_process(devices):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    expected, expected_scores, _ = train_and_test()
    assert expected_scores["recall@10"] > 0.25  # 2.5 times that of chance
    for result, scores, collectives in devices.run(train_and_test, setup="alone"):
        assert_near(result, expected, 5e-3)
        assert scores == pytest.approx(expected_scores, abs=0.011)  # one query of 101
        if devices.device_type == "sim":
            assert {"all_gather", "all_reduce"} <= collectives
