"""The private names of Lightning that the callbacks need, each under a test."""

import functools
import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer


def running_loaders(trainer: Trainer) -> list[tuple[list[Any], float]]:
    """For each ``dataloader_idx``, the loaders behind its batches and its most steps."""
    loop: Any = trainer._active_loop
    combined, steps = loop._combined_loader, loop.max_batches
    if combined._mode == "sequential":
        return [([loader], most) for loader, most in zip(combined.flattened, steps, strict=True)]
    return [(combined.flattened, min(steps) if isinstance(steps, list) else steps)]


def keeps_predictions(trainer: Trainer) -> bool:
    return trainer.predict_loop.return_predictions


def keep_empty_ranks_in_step(trainer: Trainer) -> None:
    """Make a rank whose loaders are all empty run the epoch's hooks, as on an empty stream.

    Lightning would skip them all, and leave the other ranks waiting. No hook runs in between.
    """
    flag = "allow_zero_length_dataloader_with_multiple_devices"
    sources = trainer.lightning_module, getattr(trainer, "datamodule", None)
    if trainer.world_size == 1 or not any(getattr(source, flag, False) for source in sources):
        return
    fit_validation = trainer.fit_loop.epoch_loop.val_loop
    for loop in fit_validation, trainer.validate_loop, trainer.test_loop, trainer.predict_loop:
        if getattr(loop.setup_data, "func", None) is not _set_up_without_skipping:
            vars(loop)["setup_data"] = functools.partial(
                _set_up_without_skipping, loop, loop.setup_data
            )


def _set_up_without_skipping(loop: Any, setup_data: Callable[[], None]) -> None:
    setup_data()
    steps = getattr(loop, "_max_batches", loop.max_batches)
    if not any(steps):
        steps[:] = [math.inf] * len(steps)
