"""Contrastive losses over the batch of all ranks, in memory that grows linearly with it."""

from lightning_gather.losses._distillation import distillation_loss
from lightning_gather.losses._functional import clip_loss, nt_xent_loss, siglip_loss, supcon_loss
from lightning_gather.losses._grad_cache import chunked_forward
from lightning_gather.losses._info_nce import info_nce_loss
from lightning_gather.losses._matryoshka import MatryoshkaLoss
from lightning_gather.losses._maxsim import MaxSimLoss, maxsim_loss
from lightning_gather.losses._modules import (
    CLIPLoss,
    InfoNCELoss,
    NTXentLoss,
    SigLIPLoss,
    SupConLoss,
)
from lightning_gather.losses._queue import NegativeQueue

__all__ = [
    "CLIPLoss",
    "InfoNCELoss",
    "MatryoshkaLoss",
    "MaxSimLoss",
    "NTXentLoss",
    "NegativeQueue",
    "SigLIPLoss",
    "SupConLoss",
    "chunked_forward",
    "clip_loss",
    "distillation_loss",
    "info_nce_loss",
    "maxsim_loss",
    "nt_xent_loss",
    "siglip_loss",
    "supcon_loss",
]
