"""Evaluation shards with no repeated sample and the same number of steps on every rank."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_gather._draws import seeded
from lightning_gather._lightning import (
    Layout,
    cut,
    find_layout,
    strided_layout,
    unwrapped_batches,
    with_batch_sampler,
)
from lightning_gather.samplers import GlobalBatchSampler


class SizedBatches(BatchSampler):
    """Batches of given sizes from the start of a sampler. Only a stand-in reaches its padding."""

    sampler: DistributedSampler[Any]
    was_read = False

    def __init__(self, sampler: DistributedSampler[Any], batch_size: int, drop_last: bool) -> None:
        """Torch's arguments, with which Lightning remakes it to predict on a used loader."""
        super().__init__(sampler, batch_size, drop_last)
        self.layout = strided_layout(sampler, cut(len(sampler), batch_size)[: super().__len__()])

    def __len__(self) -> int:
        return len(self.layout.batch_sizes)

    def __iter__(self) -> Iterator[list[Any]]:
        self.was_read = True
        # Lightning strides over a custom sampler's order, which each rank draws for itself.
        with seeded(self.sampler.seed + self.sampler.epoch):
            indices = itertools.cycle(list(self.sampler))  # prediction's sampler has no padding
        return (list(itertools.islice(indices, size)) for size in self.layout.batch_sizes)


def shard_exactly(loader: Any, limit: float = 1.0) -> Any:
    """The exact version of a distributed loader, or the loader itself if it cannot be cut anew.

    ``limit`` is the Trainer's: a number of batches, or a share of them.
    """
    if isinstance(loader, DataLoader) and isinstance(unwrapped_batches(loader), GlobalBatchSampler):
        return loader
    layout = find_layout(loader)
    if layout is None or layout.is_unbatched:
        return loader
    plain = unwrapped_batches(loader)
    batches = SizedBatches(plain.sampler, plain.batch_size, plain.drop_last)
    batches.layout = _exact_layout(layout, batches, limit)
    exact = with_batch_sampler(loader, batches)
    if batches.layout.short_steps:
        exact.in_order = True  # a stand-in is known by its place
    return exact


def equal_steps_layout(loader: Any) -> Layout | None:
    """The layout of a sharded loader, if all ranks have the same number of steps."""
    layout = find_layout(loader)
    if layout is not None and layout.is_unbatched and loader.sampler.total_size % layout.ranks:
        return None
    return layout


def _exact_layout(layout: Layout, batches: SizedBatches, limit: float) -> Layout:
    size, sampler = batches.batch_size, batches.sampler
    fewest, longer_ranks = divmod(layout.samples, layout.ranks)
    if longer_ranks and (size == 1 or not (fewest or batches.drop_last)):
        # Some rank has no batch to split for the last step.
        return strided_layout(sampler, [1] * (fewest + 1), short_steps=(fewest,))
    if batches.drop_last:
        return strided_layout(sampler, [size] * (fewest // size))
    most = fewest + bool(longer_ranks)
    steps = len(cut(most, size))
    is_cut_short = limit < steps if isinstance(limit, int) else limit < 1
    if is_cut_short or steps < 2 or not (longer_ranks or fewest % size == 1):
        # Keep Lightning's full batches. Where a limit applies, they decide how many samples count.
        short, long = _filled(fewest, steps, size), _filled(most, steps, size)
    else:
        # Two steps are enough to spare the last one a single sample, but for batches of three.
        tail = 3 if size == 3 and fewest % size == 0 and steps > 2 else 2
        short, long = _evened(fewest, steps, size, tail), _evened(most, steps, size, tail)
    uneven = frozenset(
        step for step in range(max(steps - 3, 0), steps) if short[step] != long[step]
    )
    sizes = long if layout.rank < longer_ranks else short
    return strided_layout(sampler, sizes, uneven_steps=uneven)


def _filled(samples: int, steps: int, size: int) -> list[int]:
    """Full batches, but for one sample that is kept back if the last step would have none."""
    sizes = cut(samples, size)
    if len(sizes) < steps:
        sizes[-1:] = sizes[-1] - 1, 1
    return sizes


def _evened(samples: int, steps: int, size: int, tail: int) -> list[int]:
    """Full batches, and then ``tail`` that differ by one at most.

    The larger come first, so that the ranks' first steps together are the start of the dataset.
    """
    smallest, larger = divmod(samples - (steps - tail) * size, tail)
    return [size] * (steps - tail) + [smallest + 1] * larger + [smallest] * (tail - larger)
