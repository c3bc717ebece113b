"""Takes part in the setup of a Trainer's training loaders."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._lightning._names import overridden, require, uses

uses(
    "_accelerator_connector.use_distributed_sampler",
    "_data_connector._prepare_dataloader",
    "fit_loop._combined_loader",
    "fit_loop._load_combined_loader_states",
    "fit_loop.setup_data",
)
_ALLOWS_EMPTY_RANKS = "allow_zero_length_dataloader_with_multiple_devices"


@contextlib.contextmanager
def training_loaders_replaced(trainer: Trainer, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Use ``replace(loader)`` for each training loader. Where that is None, Lightning shards it."""
    connector: Any = trainer._data_connector
    prepare = connector._prepare_dataloader

    def replace_or_prepare(dataloader: Any, shuffle: bool, mode: Any) -> Any:
        replaced = replace(dataloader) if mode.value == "train" else None
        return prepare(dataloader, shuffle=shuffle, mode=mode) if replaced is None else replaced

    with overridden(connector, "_prepare_dataloader", replace_or_prepare):
        yield


def shards_loaders(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def replace_wrapped_sampler(wrapper: Any, sampler: Iterable[Any]) -> None:
    """Put ``sampler`` inside Lightning's distributed wrapper."""
    require(wrapper.dataset, "_sampler")
    wrapper.dataset._sampler = sampler


@contextlib.contextmanager
def training_lengths_agreed(
    trainer: Trainer,
    agree: Callable[[list[Any], list[float]], tuple[list[float], bool]],
    around: Callable[[], contextlib.AbstractContextManager[None]],
) -> Iterator[None]:
    """Make Lightning plan the epoch with the same number of steps on every rank.

    ``agree(loaders, steps)`` gives the steps of each loader, and whether the caller will start the
    loaders itself. Otherwise Lightning starts them during the setup, which ``around()`` encloses.
    """
    loop: Any = trainer.fit_loop
    set_up, load_states = loop.setup_data, loop._load_combined_loader_states

    def set_up_together() -> None:
        with contextlib.ExitStack() as stack:

            def agree_before_the_start() -> None:
                combined = loop._combined_loader
                loaders, own_steps = combined.flattened, combined.limits
                combined.limits, is_deferred = agree(loaders, own_steps)
                if not is_deferred:
                    load_states()
                if is_deferred or combined.limits != own_steps:
                    stack.callback(setattr, combined, "flattened", loaders)
                    combined.flattened = [
                        _WithLength(() if is_deferred else loader, steps)
                        for loader, steps in zip(loaders, combined.limits, strict=True)
                    ]

            stack.enter_context(around())
            stack.enter_context(overridden(trainer.lightning_module, _ALLOWS_EMPTY_RANKS, True))
            hook = "_load_combined_loader_states"  # it comes between the limits and their use
            stack.enter_context(overridden(loop, hook, agree_before_the_start))
            set_up()

    with overridden(loop, "setup_data", set_up_together):
        yield


class _WithLength:
    def __init__(self, batches: Iterable[Any], length: float) -> None:
        self._batches, self._length = batches, length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __len__(self) -> int:
        if math.isinf(self._length):
            raise TypeError("A stream has no length.")
        return int(self._length)
