"""What exact training and unequal streams need of a device."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_gather.compat import get_rank, get_world_size
from lightning_gather.losses import clip_loss
from lightning_gather.samplers import ShardedLoader
from lightning_gather.strategies import GatherDDPStrategy
from tests.accelerator.checks import assert_near, host_waits, on_host
from tests.accelerator.models import Stream
from tests.accelerator.pool import device_trainer, own_device
from tests.ranks import GROUP_TIMEOUT

ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


class Encoder(L.LightningModule):
    def __init__(self, middle=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 6, bias=False), middle(6), nn.Linear(6, 4))

    def training_step(self, x):
        encoded = self.layers(x)
        return clip_loss(encoded, x, 5.0) + encoded.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit(model, loader, exact=True, **options):
    strategy = GatherDDPStrategy(exact_train=exact, timeout=GROUP_TIMEOUT)
    device_trainer(strategy, **options).fit(model, loader)


def streams(*lengths):
    return DataLoader(Stream(ROWS[: sum(lengths)].split(lengths)[get_rank()]), 2)


class Classifier(Encoder):
    def training_step(self, x):
        labels = (x[:, 0] > 0).long() - (x[:, 1] > 0.5).long()
        return nn.functional.cross_entropy(self.layers(x), labels, ignore_index=-1)


def waits_of(loader, exact, model=None):
    with host_waits() as waits:
        fit(model or Encoder(), loader, exact)
    return len(waits)


def count_waits():
    """Each run has 3 or 5 steps, of which the last is uneven or has a stand-in."""
    waits_of(DataLoader(ROWS, 2), False)  # a first loss probes the device
    return {
        "even": [waits_of(DataLoader(ROWS[:count], 2), False) for count in (12, 20)],
        "exact": [waits_of(DataLoader(ROWS[:count], 2), True) for count in (9, 17)],
        "layers and tokens": [
            waits_of(DataLoader(ROWS[:count], 2), True, Classifier(nn.BatchNorm1d))
            for count in (10, 18)
        ],
        "exact streams": [waits_of(streams(3, count), True) for count in (6, 10)],
    }


def test_a_step_adds_no_host_wait_beside_a_gloo_group(devices):
    if devices.fall_back:
        pytest.skip(devices.fall_back)
    for counts in devices.run(count_waits, setup="alone"):
        in_two_steps = {name: more - fewer for name, (fewer, more) in counts.items()}
        assert max(in_two_steps.values()) <= in_two_steps["even"], counts


def train_with_batch_norm():
    """On two ranks, rank 0 stands in from the second step on."""
    model = Encoder(nn.BatchNorm1d)
    if get_world_size() == 1:
        fit(model, DataLoader([ROWS[:4], ROWS[4:6], ROWS[6:8]], batch_size=None))
    else:
        fit(model, streams(2, 6), sync_batchnorm=True)
    return on_host(dict(model.state_dict()))


def test_a_stand_in_adds_nothing_to_sync_batch_norm(devices):
    expected = train_with_batch_norm()
    for result in devices.run(train_with_batch_norm, setup="alone"):
        assert_near(result, expected, 1e-4)


def classify():
    fit(model := Classifier(nn.BatchNorm1d), DataLoader(ROWS[:22], 10 // get_world_size()))
    return on_host(dict(model.state_dict()))


def test_a_count_on_the_device_weighs_its_mean(devices):
    expected = classify()
    for result in devices.run(classify, setup="alone"):
        assert_near(result, expected, 1e-4)


def train_in_a_loop_of_ones_own(device=None):
    """Two heads on two rows a rank, with counts on the device. The last step has a stand-in."""
    device, world = device or own_device(), get_world_size()
    layers = Encoder().layers.to(device)
    model = DistributedDataParallel(layers) if world > 1 else layers
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.05)
    loader = ShardedLoader(DataLoader(ROWS[:9], 4 // world))
    for x in loader:
        encoded = model(x := x.to(device))
        labels = (x > 0).long() - (x < -0.5).long()
        logits = torch.stack([encoded, encoded.sin()], dim=1)
        heads = [nn.functional.cross_entropy(logits * k, labels, ignore_index=-1) for k in (1, 2)]
        optimizer.zero_grad()
        loader.weigh(sum(heads) / 2 + clip_loss(encoded, x, 5.0)).backward()
        optimizer.step()
    return on_host(dict(layers.state_dict()))


@pytest.mark.parametrize("setup", ["side", "alone"])
def test_a_sharded_loader_gives_one_processs_weights(devices, setup):
    expected = train_in_a_loop_of_ones_own("cpu")
    for result in devices.run(train_in_a_loop_of_ones_own, setup=setup):
        assert_near(result, expected, 1e-4)
