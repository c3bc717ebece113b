"""The private names of Lightning that the callbacks need, each under a test."""

import zlib
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_gather._loaders import SizedBatches, unwrapped_batches

_RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


def running_loaders(trainer: Trainer) -> list[tuple[list[Any], float]]:
    """For each ``dataloader_idx``, the loaders behind its batches and its most steps."""
    loop: Any = trainer._active_loop
    combined, steps = loop._combined_loader, loop.max_batches
    if combined._mode == "sequential":
        return [([loader], most) for loader, most in zip(combined.flattened, steps, strict=True)]
    return [(combined.flattened, min(steps) if isinstance(steps, list) else steps)]


def keeps_predictions(trainer: Trainer) -> bool:
    return trainer.predict_loop.return_predictions


def own_draw(loader: Any) -> int:
    """A checksum of the generator from which this rank alone draws the loader's order, or 0.

    Lightning deals out a random sampler's order by stride, but lets each rank draw it for itself.
    """
    if not isinstance(loader, DataLoader):
        return 0
    batches = unwrapped_batches(loader)
    wrapped = getattr(getattr(batches, "sampler", loader.sampler), "dataset", None)
    sampler = getattr(wrapped, "_sampler", None)
    if isinstance(batches, SizedBatches) or not isinstance(sampler, _RANDOM_SAMPLERS):
        return 0
    return zlib.crc32((sampler.generator or torch.default_generator).get_state().numpy().data)
