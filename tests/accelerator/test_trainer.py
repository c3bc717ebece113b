"""Whole runs on devices equal that of one CPU process."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gather.callbacks import GatherOutputs
from lightning_gather.compat import get_rank, get_world_size
from lightning_gather.strategies import GatherDDPStrategy
from tests.accelerator.checks import assert_near, on_host
from tests.accelerator.models import Pairs, Stream, samples
from tests.accelerator.pool import device_trainer, own_device
from tests.ranks import GROUP_TIMEOUT


def whole_run(folder, **options):
    data, model, outputs = samples(13), Pairs(), GatherOutputs(id_key="id")
    trainer = device_trainer(callbacks=[outputs], max_epochs=2, num_sanity_val_steps=0, **options)
    trainer.fit(model, DataLoader(data[:12], 12 // get_world_size()), DataLoader(data, 3))
    result = {key: trainer.callback_metrics[key] for key in ("mean", "plain", "loss_epoch")}
    result |= {"outputs": outputs.result("validate"), "weights": dict(model.named_parameters())}
    trainer.save_checkpoint(path := folder / "last.ckpt")
    # Fewer samples than ranks, and then a stream that only the last rank has.
    is_last = get_rank() == get_world_size() - 1
    for name, dataset in {"one": data[:1], "stream": Stream(data[:5] * is_last)}.items():
        loader = DataLoader(dataset, 2)
        (result[name],) = trainer.validate(Pairs(), loader, ckpt_path=path, verbose=False)
    if own_device().type == "cuda":  # no rank has opened another rank's GPU
        used = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        assert list(used) == [own_device().index]
    return on_host(result)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return whole_run(tmp_path_factory.mktemp("expected"))


@pytest.mark.parametrize("setup", ["alone", "bound", "both", "single"])
def test_fit_save_and_validate(devices, setup, expected, tmp_path):
    for result in devices.run(whole_run, tmp_path, setup=setup):
        assert_near(result, expected, 1e-4)


def test_with_no_side_group(devices, expected, tmp_path):
    strategy = GatherDDPStrategy(side_group=False, timeout=GROUP_TIMEOUT)
    for result in devices.run(whole_run, tmp_path, strategy=strategy, setup="alone"):
        assert_near(result, expected, 1e-4)


class PairsAndAMean(Pairs):
    """A local mean beside the global loss, and a log that only ``sync_logs`` makes global."""

    def training_step(self, batch):
        self.log("size", batch["x"].square().mean(), on_epoch=True, batch_size=len(batch["x"]))
        return super().training_step(batch) + self.encoder(batch["x"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)  # Adam would hide a wrong factor


def train_exactly(side_group=True):
    """On two ranks the last batch of 13 samples has a stand-in, and that of 15 is uneven."""
    results = []
    for count in (13, 15):
        options = {"exact_train": True, "sync_logs": True, "side_group": side_group}
        model = PairsAndAMean()
        trainer = device_trainer(GatherDDPStrategy(**options, timeout=GROUP_TIMEOUT))
        trainer.fit(model, DataLoader(samples(count), 6 // get_world_size()))
        results.append((dict(model.named_parameters()), trainer.callback_metrics["size_epoch"]))
    return on_host(results)


@pytest.mark.parametrize("side_group", [True, False])
def test_exact_training(devices, side_group):
    expected = train_exactly()
    for result in devices.run(train_exactly, side_group, setup="alone"):
        assert_near(result, expected, 1e-4)


def test_one_process_on_mps(simulated, expected, tmp_path):
    assert_near(*simulated.run(whole_run, tmp_path, setup="mps"), expected, 1e-4)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_mixed_precision(devices, precision, dtype, expected, tmp_path):
    for result in devices.run(whole_run, tmp_path, precision=precision, setup="alone"):
        assert result["outputs"]["embedding"].dtype == dtype
        assert_near(result, expected, 3e-2)
