"""How a DataLoader deals samples to ranks and cuts them into batches.

The strategy sets this layout and the callbacks read it.
"""

import copy
import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

_STRIDING_PACKAGES = ("torch", "lightning", "lightning_fabric", "pytorch_lightning")


class Shard(NamedTuple):
    """One rank's share of a loader. Its k-th sample stands at position ``rank + k * ranks``."""

    rank: int
    ranks: int
    samples: int  # over all ranks; positions from here on are padding
    batch_size: int
    drop_last: bool
    batch_sizes: list[int]
    is_unbatched: bool = False  # then a sample is an item of the dataset, perhaps a whole batch


class SizedBatches(BatchSampler):
    """Batches of given sizes from the start of a sampler. Only a stand-in reaches its padding."""

    sampler: DistributedSampler[Any]

    def __init__(self, sampler: DistributedSampler[Any], batch_size: int, drop_last: bool) -> None:
        """Torch's arguments, with which Lightning remakes it to predict on a used loader."""
        super().__init__(sampler, batch_size, drop_last)
        self.sizes = cut(len(sampler), batch_size)[: super().__len__()]

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[list[Any]]:
        # Lightning strides over a custom sampler's order, which each rank draws for itself.
        with isolate_rng(include_cuda=False):
            seed = (self.sampler.seed + self.sampler.epoch) % 2**32
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            indices = itertools.cycle(list(self.sampler))  # prediction's sampler has no padding
        return (list(itertools.islice(indices, size)) for size in self.sizes)


def find_shard(loader: object) -> Shard | None:
    """None where the layout cannot be known, as for a stream or a custom batch sampler."""
    batches = unwrapped_batches(loader) if isinstance(loader, DataLoader) else None
    if not isinstance(batches, BatchSampler):
        return None
    sampler: Any = batches.sampler
    if not _is_striding(sampler):
        return None
    if isinstance(batches, SizedBatches):
        sizes = batches.sizes
    elif type(batches).__iter__ is BatchSampler.__iter__:
        sizes = cut(len(sampler), batches.batch_size)[: len(batches)]
    else:
        return None
    samples = _count_samples(sampler)
    return Shard(
        sampler.rank, sampler.num_replicas, samples, batches.batch_size, batches.drop_last, sizes
    )


def find_unbatched_shard(loader: object) -> Shard | None:
    """The shard of a loader with ``batch_size=None``, whose steps cannot be cut anew."""
    if not isinstance(loader, DataLoader) or loader.batch_sampler is not None:
        return None
    sampler: Any = loader.sampler
    if not _is_striding(sampler) or not getattr(loader, "in_order", True):
        return None
    samples, sizes = _count_samples(sampler), [1] * len(sampler)
    return Shard(sampler.rank, sampler.num_replicas, samples, 1, False, sizes, is_unbatched=True)


def with_batch_sizes(loader: DataLoader[Any], sizes: list[int]) -> DataLoader[Any]:
    """A copy of a loader that has a shard, alike in all but the sizes of its batches."""
    plain = unwrapped_batches(loader)
    batches: Any = SizedBatches(plain.sampler, plain.batch_size, plain.drop_last)
    batches.sizes = sizes
    if plain is not loader.batch_sampler:
        batches = type(loader.batch_sampler)(batches)  # type: ignore[misc, call-arg]
    # A copy keeps any subclass and setting, where a new instance would need its arguments.
    changed = copy.copy(loader)
    vars(changed).update(batch_sampler=batches, _iterator=None)
    return changed


def unwrapped_batches(loader: DataLoader[Any]) -> Any:
    """For prediction, Lightning wraps the batch sampler to record its indices."""
    return getattr(loader.batch_sampler, "_batch_sampler", loader.batch_sampler)


def cut(samples: int, batch_size: int) -> list[int]:
    full, rest = divmod(samples, batch_size)
    return [batch_size] * full + [rest] * bool(rest)


def _is_striding(sampler: object) -> bool:
    return (
        isinstance(sampler, DistributedSampler)
        and type(sampler).__iter__.__module__.partition(".")[0] in _STRIDING_PACKAGES
    )


def _count_samples(sampler: Any) -> int:
    return min(len(sampler.dataset), sampler.total_size)
