"""Works out each step's share of a loader that no dealer leads, as under a stock strategy."""

import zlib
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_gather._comm import CommContext
from lightning_gather._lightning import unwrapped_batches, wrapped_sampler
from lightning_gather._sharding import (
    GlobalBatches,
    Share,
    follows_its_sampler,
    is_plain_batching,
    is_stock_distributed_sampler,
    stock_plan,
)
from lightning_gather.callbacks._collecting._ordering import PADDING

_RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler


class Strided(NamedTuple):
    """Rank r's k-th sample stands at the position ``r + k * ranks``, or is padding."""

    rank: int
    ranks: int
    samples: int  # of all ranks, without the padding
    own_samples: int
    batch_size: int | None
    steps: int

    def share(self, step: int) -> Share:
        size = self.batch_size or 1
        places = np.arange(step * size, min((step + 1) * size, self.own_samples))
        positions = places * self.ranks + self.rank
        positions[positions >= self.samples] = PADDING
        if self.batch_size is None:
            return Share(item=int(positions[0]))
        return Share(rows=len(positions), positions=positions)


class StockSteps:
    """For the loaders behind one ``dataloader_idx``. Every rank must make it."""

    def __init__(self, loaders: Sequence[Any], most: float, comm: CommContext) -> None:
        first, *others = (_find_layout(loader, comm) for loader in loaders)
        self._layout = first if all(other == first for other in others) else None
        self._steps = 0 if self._layout is None else int(min(most, _count(self._layout)))
        is_sure = all(type(loader).__iter__ is DataLoader.__iter__ for loader in loaders)
        self.sure_steps = self._steps if is_sure else 0  # that this rank is sure to take
        self.due_steps = 0 if all(map(follows_its_sampler, loaders)) else self._steps
        self.draws = [_own_draw(loader) for loader in loaders]

    def share(self, step: int) -> Share:
        if self._layout is None or step >= self._steps:  # its __iter__ may make further batches
            return Share()
        return self._layout.share(step) if isinstance(self._layout, Strided) else self._layout[step]


def _count(layout: Strided | list[Share]) -> int:
    return layout.steps if isinstance(layout, Strided) else len(layout)


def _find_layout(loader: Any, comm: CommContext) -> Strided | list[Share] | None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if not getattr(loader, "in_order", True):
        return None
    batches = unwrapped_batches(loader)
    if isinstance(batches, GlobalBatches):
        plan = stock_plan(batches, comm)
        own = (plan.step(index, comm.rank) for index in range(len(plan)))
        return [Share() if x.is_stand_in else x.share._replace(indices=None) for x in own]
    if batches is not None and not is_plain_batching(batches):
        return None
    sampler: Any = loader.sampler if batches is None else batches.sampler
    if not isinstance(sampler, Sized):
        return None
    size, steps = (None, len(sampler)) if batches is None else (batches.batch_size, len(batches))
    is_wrapper = isinstance(sampler, DistributedSampler) and wrapped_sampler(sampler) is not None
    if is_wrapper or is_stock_distributed_sampler(sampler):
        strided: Any = sampler
        samples = min(len(strided.dataset), strided.total_size)
        return Strided(strided.rank, strided.num_replicas, samples, len(sampler), size, steps)
    return Strided(0, 1, len(sampler), len(sampler), size, steps) if comm.size == 1 else None


def _own_draw(loader: Any) -> int:
    """A checksum of the generator from which this rank alone draws the loader's order, or 0.

    Lightning deals out a random sampler's order by stride, but lets each rank draw it for itself.
    """
    if not isinstance(loader, DataLoader):
        return 0
    sampler = wrapped_sampler(getattr(unwrapped_batches(loader), "sampler", loader.sampler))
    if not isinstance(sampler, _RANDOM_SAMPLERS):
        return 0
    return zlib.crc32((sampler.generator or torch.default_generator).get_state().numpy().data)
