"""Contrastive losses over the batch of all ranks, in memory that grows linearly with it."""

from lightning_gather.losses._functional import clip_loss
from lightning_gather.losses._modules import CLIPLoss

__all__ = ["CLIPLoss", "clip_loss"]
