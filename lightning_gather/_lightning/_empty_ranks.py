"""Keeps a rank whose loaders have length 0 in a loop that the other ranks run.

Lightning would skip all of that loop's hooks on it, and no hook runs in time to prevent that.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._comm import get_context
from lightning_gather._lightning._names import uses

uses(
    "callbacks sync_logs",
    "test_loop._max_batches",
    "test_loop.setup_data",
    "predict_loop.setup_data",
)
_FLAG = "allow_zero_length_dataloader_with_multiple_devices"  # without it, Lightning raises


@contextlib.contextmanager
def empty_ranks_kept_in_step(trainer: Trainer) -> Iterator[None]:
    """The strategy and each callback enter this, and leave it in any order. The first one acts."""
    fit_validation = trainer.fit_loop.epoch_loop.val_loop
    every = fit_validation, trainer.validate_loop, trainer.test_loop, trainer.predict_loop
    loops = [loop for loop in every if "setup_data" not in vars(loop)]
    for loop in loops:
        vars(loop)["setup_data"] = functools.partial(_set_up_together, trainer, loop)
    try:
        yield
    finally:
        for loop in loops:
            del vars(loop)["setup_data"]


def _set_up_together(trainer: Trainer, loop: Any) -> None:
    type(loop).setup_data(loop)
    sources = trainer.lightning_module, getattr(trainer, "datamodule", None)
    limits = loop.max_batches if loop is trainer.predict_loop else loop._max_batches
    if limits and trainer.world_size > 1 and any(getattr(each, _FLAG, False) for each in sources):
        own = any(limits)
        if any(get_context().handshake("the setup of a loop", own)) and not own:
            limits[0] = 1  # the loader then ends at once, like an empty stream
