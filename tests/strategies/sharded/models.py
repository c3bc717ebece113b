"""One model for every way of sharding, and what one process makes of it."""

import copy
import math

import lightning as L
import torch
from torch import nn

from lightning_gather.losses import (
    CLIPLoss,
    InfoNCELoss,
    NegativeQueue,
    SigLIPLoss,
    chunked_forward,
)
from tests.checks import own_rows
from tests.losses.dense import dense_clip_loss, dense_info_nce_loss, dense_siglip_loss

BOUND = 2.0


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4))
        self.right = nn.Linear(6, 4)
        self.clip = CLIPLoss(0.55, max_logit_scale=BOUND)  # it reaches the bound in two steps
        self.siglip = SigLIPLoss(0.5, bias=-1.0)
        self.fixed = InfoNCELoss(0.3)
        self.queue = NegativeQueue(16, 4)

    def forward(self, batch):
        left = chunked_forward(self.left, batch, chunk_size=3)
        right = self.right(batch)
        self.queue.push(right)
        return self.clip(right, right) + self.siglip(left, right) + self.fixed(left, right)

    def densely(self, batch):
        left, right = self.left(batch), self.right(batch)
        self.queue.push(right)
        self.clip.log_scale.data.clamp_(max=math.log(BOUND))
        return (
            dense_clip_loss(right, right, self.clip.log_scale.exp())
            + dense_siglip_loss(left, right, self.siglip.log_scale.exp(), self.siglip.logit_bias)
            + dense_info_nce_loss(left, right, self.fixed.log_scale.exp())
        )


class Model(L.LightningModule):
    def __init__(self, towers):
        super().__init__()
        self.towers, self.temperatures = copy.deepcopy(towers), []

    def training_step(self, batch):
        loss = self.towers(batch)
        self.temperatures.append(self.towers.clip.temperature.item())
        return loss

    def configure_optimizers(self):
        # As on a GPU, one call updates all parameters. A large eps keeps rounding errors small.
        # Not Adam: on a CPU, FSDP's full checkpoint overwrites its first moment with its second.
        return torch.optim.RMSprop(self.parameters(), lr=0.012, eps=1e-3, foreach=True)


def make_batches():
    return torch.randn(4, 12, 6)


def own_batches(batches, splits):
    return (own_rows(batch, split) for batch, split in zip(batches, splits, strict=True))


def fit_densely(towers, batches):
    """The final state of one process in float64, and the temperature at each step."""
    model = Model(towers).double()
    optimizer = model.configure_optimizers()
    for batch in batches.double():
        optimizer.zero_grad()
        model.towers.densely(batch).backward()
        model.temperatures.append(model.towers.clip.temperature.item())
        optimizer.step()
    assert abs(model.temperatures[1] - 1 / BOUND) < 1e-9
    state = model.state_dict()
    state = {name: x.float() if x.is_floating_point() else x for name, x in state.items()}
    return state, model.temperatures
