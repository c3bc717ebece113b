"""Lets Lightning's prediction loop begin each loader at a later batch, and load none before it."""

import contextlib
import copy
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather._draws import seeded
from lightning_gather._lightning._loops import FetchedBatch, _Fetcher
from lightning_gather._lightning._names import overridden, require, uses

uses("predict_loop._combined_loader", "predict_loop._data_fetcher")


class DrawnLoader(NamedTuple):
    loader: Any
    batches: list[Any]  # this rank's indices by step; none unless the dataset is map-style


@contextlib.contextmanager
def first_batches_skipped(
    trainer: Trainer, count: Callable[[list[DrawnLoader]], list[int]]
) -> Iterator[None]:
    """``count`` says how many batches of each loader to skip. The others keep their ``batch_idx``.

    It is called when the loop asks for its first batch, after all hooks that start the epoch.
    """
    loop: Any = trainer.predict_loop
    reset = loop.reset

    def reset_with_no_loader() -> None:
        combined = loop._combined_loader
        # Lightning would start the first loader here, and its workers would read ahead.
        empty = type(combined)([range(0) for _ in combined.flattened], combined._mode)
        with overridden(loop, "_combined_loader", empty):
            reset()
        steps = _remaining_steps(combined.flattened, loop.max_batches, count)
        installed.callback(steps.close)
        loop._data_fetcher = _Fetcher(loop._data_fetcher, steps)

    with contextlib.ExitStack() as installed, overridden(loop, "reset", reset_with_no_loader):
        yield


def _remaining_steps(
    loaders: list[Any], limits: list[float], count: Callable[[list[DrawnLoader]], list[int]]
) -> Generator[FetchedBatch, None, None]:
    drawn = [
        DrawnLoader(each, _draw(each, most)) for each, most in zip(loaders, limits, strict=True)
    ]
    for index, ((loader, batches), first) in enumerate(zip(drawn, count(drawn), strict=True)):
        if rest := batches[first:]:
            for batch_idx, batch in enumerate(_with_batches(loader, rest), first):
                yield FetchedBatch(batch, batch_idx, index)


def _draw(loader: Any, limit: float) -> list[Any]:
    """Seeded, so that a loader that shuffles has the same order in each run."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return []
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    with seeded(int(os.getenv("PL_GLOBAL_SEED", "0"))):
        steps = itertools.islice(sampler, None if math.isinf(limit) else int(limit))
        return [copy.copy(indices) for indices in steps]  # a sampler may fill one list again


def _with_batches(loader: DataLoader[Any], batches: list[Any]) -> DataLoader[Any]:
    changed = copy.copy(loader)
    require(changed, "_iterator")
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(changed).update({name: batches, "_iterator": None})
    return changed
