"""Encoders whose own forward pass communicates: SyncBatchNorm, FSDP and FSDP2."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_gather import all_gather, losses
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.compat import get_world_size
from lightning_gather.strategies import GatherStrategyMixin
from tests.accelerator.checks import assert_near, on_device, on_host, own_part, splits
from tests.accelerator.pool import device_trainer, own_device
from tests.ranks import GROUP_TIMEOUT


def normalized_encoder():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 4))


def check_sync_batch_norm():
    """Ranks with unlike numbers of chunks must not leave each other in a collective."""
    plain, x = normalized_encoder(), torch.randn(12, 4)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(normalized_encoder()).to(own_device())
    losses.clip_loss(plain(x), x, 10.0).backward()
    own = on_device(own_part(x, splits(12)[-2:][0]))
    losses.clip_loss(losses.chunked_forward(synced, own, chunk_size=12), own, 10.0).backward()
    assert_near(all_gather(synced[0].weight.grad[None]).mean(0), plain[0].weight.grad, 1e-4)
    assert_near(synced[1].running_var, plain[1].running_var)
    losses.clip_loss(losses.chunked_forward(synced, own, chunk_size=4), own, 10.0).backward()
    assert synced[1].num_batches_tracked == 1 + 3
    assert synced[0].weight.grad.isfinite().all()


def test_sync_batch_norm(devices):
    devices.run(check_sync_batch_norm)


class Sharded(L.LightningModule):
    """The loss is a plain attribute, and its ``log_scale`` has no dimensions."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        self.loss = getattr(losses, loss)()

    def configure_model(self):
        if self.device_mesh is not None:
            dist.fsdp.fully_shard(self.encoder, mesh=self.device_mesh["data_parallel"])

    def training_step(self, x):
        return self.loss(losses.chunked_forward(self.encoder, x, chunk_size=4), x.flip(1))

    def validation_step(self, x):
        return self.encoder(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, foreach=False)


class GatherFSDP(GatherStrategyMixin, FSDPStrategy):
    pass


class GatherFSDP2(GatherStrategyMixin, ModelParallelStrategy):
    pass


def fit_and_validate(loss, version=None):
    model, outputs, size = Sharded(loss), GatherOutputs("validate"), get_world_size()
    strategy = "ours"
    if version == 1:
        strategy, model.configure_model = GatherFSDP(timeout=GROUP_TIMEOUT), None
    elif version == 2:
        strategy = GatherFSDP2(size, tensor_parallel_size=1, timeout=GROUP_TIMEOUT)
    x, trainer = torch.randn(13, 4), device_trainer(strategy, callbacks=[outputs], max_epochs=2)
    model.to(own_device())  # FSDP would assign to `.data`, which torch refuses for the simulator
    trainer.fit(model, DataLoader(x[:12], 12 // size), DataLoader(x, 3))
    assert model.loss.log_scale.ndim == 0
    return on_host((outputs.result("validate"), model.loss.temperature))


@pytest.mark.parametrize("loss", ["CLIPLoss", "SigLIPLoss"])
@pytest.mark.parametrize("version", [1, 2], ids=["FSDP", "FSDP2"])
def test_a_sharded_model_trains_as_one_process_does(devices, version, loss):
    expected = fit_and_validate(loss)
    for result in devices.run(fit_and_validate, loss, version, setup="alone"):
        assert_near(result, expected, 1e-4)
