"""Finds a Trainer's loaders, and changes them as Lightning prepares them."""

import contextlib
import copy
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_gather._lightning._layout import unwrapped_batches
from lightning_gather._lightning._names import overridden, require, uses
from lightning_gather._lightning._samplers import wrapped_sampler
from lightning_gather.samplers import FilledBatchSampler, GlobalBatchSampler

uses(
    "_active_loop",
    "_data_connector._prepare_dataloader",
    "_data_connector._resolve_sampler",
    "fit_loop._combined_loader",
    "test_loop._combined_loader",
    "predict_loop._combined_loader",
)
_RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


@contextlib.contextmanager
def evaluation_loaders_changed(
    trainer: Trainer, ranks: int, change: Callable[[Any, str], Any]
) -> Iterator[None]:
    """Pass each evaluation loader, with its sampler injected, through ``change(loader, stage)``.

    The public ``process_dataloader`` is not told the stage, and comes after the warning and the
    assertion that are avoided here.
    """
    connector: Any = trainer._data_connector
    prepare, resolve = connector._prepare_dataloader, connector._resolve_sampler

    def resolve_with_padding(dataloader: Any, shuffle: bool, mode: Any) -> Any:
        sampler = dataloader.sampler
        is_too_short = isinstance(sampler, Sized) and 0 < len(sampler) < ranks
        if mode.value == "predict" and (is_too_short or dataloader.batch_sampler is None):
            mode = type(mode).TESTING  # its sampler pads, and the padding feeds the stand-ins
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
            return resolve(dataloader, shuffle=shuffle, mode=mode)

    def prepare_and_change(dataloader: Any, shuffle: bool, mode: Any) -> Any:
        if mode.value == "train":
            return prepare(dataloader, shuffle=shuffle, mode=mode)
        with overridden(connector, "_resolve_sampler", resolve_with_padding):
            return change(prepare(dataloader, shuffle=shuffle, mode=mode), mode.value)

    with overridden(connector, "_prepare_dataloader", prepare_and_change):
        yield


@contextlib.contextmanager
def global_batches_kept(trainer: Trainer) -> Iterator[None]:
    """Let an evaluation loader with a ``GlobalBatchSampler`` pass with no sampler injected."""
    connector: Any = trainer._data_connector
    prepare = connector._prepare_dataloader

    def prepare_or_keep(dataloader: Any, shuffle: bool, mode: Any) -> Any:
        batches = unwrapped_batches(dataloader) if isinstance(dataloader, DataLoader) else None
        if mode.value == "train" or not isinstance(batches, GlobalBatchSampler):
            return prepare(dataloader, shuffle=shuffle, mode=mode)
        filled: Any = FilledBatchSampler(batches)
        if mode.value == "predict" and batches is dataloader.batch_sampler:
            # Have Lightning wrap a plain batch sampler to record indices, and then put ours in.
            plain = DataLoader(range(1), sampler=DistributedSampler(range(1), 1, 0))  # type: ignore[arg-type, var-annotated]
            filled = type(prepare(plain, shuffle=False, mode=mode).batch_sampler)(filled)
        kept = with_batch_sampler(dataloader, filled)
        kept.in_order = True  # a stand-in is known by its place
        return kept

    with overridden(connector, "_prepare_dataloader", prepare_or_keep):
        yield


def with_batch_sampler(loader: DataLoader[Any], batches: Iterable[list[Any]]) -> DataLoader[Any]:
    """A copy of ``loader``, alike in all but its batch sampler."""
    if unwrapped_batches(loader) is not loader.batch_sampler:
        batches = type(loader.batch_sampler)(batches)  # type: ignore[misc, call-arg, assignment]
    # A copy keeps any subclass and setting, where a new instance would need its arguments.
    changed = copy.copy(loader)
    require(changed, "_iterator")
    vars(changed).update(batch_sampler=batches, _iterator=None)
    return changed


def running_loaders(trainer: Trainer) -> list[tuple[list[Any], float]]:
    """For each ``dataloader_idx``, the loaders behind its batches and its most steps."""
    loop: Any = trainer._active_loop
    combined, steps = loop._combined_loader, loop.max_batches
    if combining_mode(trainer) == "sequential":
        return [([loader], most) for loader, most in zip(combined.flattened, steps, strict=True)]
    if isinstance(steps, list):
        steps = min(steps) if combining_mode(trainer) == "min_size" else max(steps)
    return [(combined.flattened, steps)]


def combining_mode(trainer: Trainer) -> str:
    """That of the running loop's ``CombinedLoader``."""
    loop: Any = trainer._active_loop
    require(loop._combined_loader, "_mode")
    return loop._combined_loader._mode


def own_draw(loader: Any) -> int:
    """A checksum of the generator from which this rank alone draws the loader's order, or 0.

    Lightning deals out a random sampler's order by stride, but lets each rank draw it for itself.
    """
    if not isinstance(loader, DataLoader):
        return 0
    batches = unwrapped_batches(loader)
    sampler = wrapped_sampler(getattr(batches, "sampler", loader.sampler))
    # This package's batch samplers, which state their layout, draw alike on all ranks.
    if hasattr(batches, "layout") or not isinstance(sampler, _RANDOM_SAMPLERS):
        return 0
    return zlib.crc32((sampler.generator or torch.default_generator).get_state().numpy().data)
