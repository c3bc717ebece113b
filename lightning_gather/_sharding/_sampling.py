"""Reads from a map-style loader how it orders its samples, and draws that order."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from lightning_gather._sharding._global_batches import GlobalBatches
from lightning_gather._sharding._order import (
    MOST_INDICES,
    Order,
    as_list,
    draw_batches,
    draw_indices,
    length_of,
    order_of_all_rows,
)
from lightning_gather._sharding._seeding import mix, seeded


def is_plain_batching(batches: object) -> bool:
    """Whether it only cuts its sampler's order into batches of ``batch_size``, as torch's does."""
    method = getattr(type(batches), "__iter__", None)
    is_torchdatas = getattr(method, "__module__", "").startswith("torchdata.")
    return isinstance(batches, BatchSampler) and (method is BatchSampler.__iter__ or is_torchdatas)


def is_stock_distributed_sampler(sampler: object) -> bool:
    return getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__


class Sampling:
    """A loader's samplers. Their settings are read at each use, since a hook may change them."""

    def __init__(self, loader: Any, ranks: int, may_shard: bool) -> None:
        self.dataset = loader.dataset
        self.is_batched = loader.batch_sampler is not None
        self.source = loader.batch_sampler if self.is_batched else loader.sampler
        self.is_global = isinstance(self.source, GlobalBatches)
        self.is_plain = is_plain_batching(self.source) and self.is_batched
        # What gives single indices. Behind a batch sampler of the user's it may be unknown.
        self.sampler: Any = self.source
        if self.is_batched:
            self.sampler = getattr(self.source, "sampler", loader.sampler)
        samplers = self.source, self.sampler, loader.sampler, getattr(self.source, "sampler", None)
        self.is_distributed = any(
            isinstance(each, DistributedSampler) or getattr(each, "num_replicas", None) == ranks > 1
            for each in samplers
        )
        self._is_stock = (
            is_stock_distributed_sampler(self.sampler)
            and self.sampler.num_replicas == ranks
            and (self.is_plain or self.sampler is self.source)
        )
        # Whether Lightning would leave the loader as it is. Then user code keeps seeing it.
        self.is_kept = self.is_global or self.is_distributed or not may_shard
        self.is_own = self.is_kept and not (self.is_global or self._is_stock)
        self.splits = self.is_plain or self.is_global

    @property
    def is_lazy(self) -> bool:
        """Whether it may be too long to draw at once."""
        if self.is_global:
            return False
        length = length_of(self.sampler if self.is_plain else self.source)
        return length is None or length > max(MOST_INDICES, length_of(self.dataset) or 0)

    @property
    def draws_all_rows(self) -> bool:
        """Whether the order follows from the seed, so that the sampler is never iterated."""
        sampler = self.sampler
        if self.is_own or self.is_global or not (self.is_plain or sampler is self.source):
            return False
        is_shuffle = (
            type(sampler).__name__ == "RandomSampler"  # torchdata's is no subclass of torch's
            and type(sampler).__module__.startswith("torch")
            and not sampler.replacement
            and len(sampler) == len(sampler.data_source)
        )
        return self._is_stock or is_shuffle or type(sampler) is SequentialSampler

    def own_epoch(self) -> int | None:
        """The epoch that the user or Lightning gave to a sampler that shuffles by it."""
        if self.is_global:
            return int(self.source._epoch)
        epoch = getattr(self.sampler, "epoch", None)
        return epoch if self.is_kept and isinstance(epoch, int) else None

    def batch_rows(self, ranks: int) -> int | None:
        return self.source.batch_size * ranks if self.is_plain else None

    def count_rows(self) -> int | None:
        if self._is_stock:
            return self._stock_rows()
        return None if self.is_global else length_of(self.sampler)

    def count_steps(self, ranks: int, seed: int) -> int | None:
        """If it is dealt to ``ranks``, and keeps to its length."""
        if self.is_global:
            self.source._seed = seed
            return len(self.source)
        sampler = self.sampler if self.is_plain else self.source
        length = self._stock_rows() if self._is_stock else length_of(sampler)
        if length is None:
            return None
        size = self.batch_rows(ranks) or ranks
        return length // size if self.is_plain and self.source.drop_last else -(-length // size)

    def draw(self, seed: int, epoch: int, batch_rows: int | None, anew: bool = False) -> Order:
        """One process's batches, of ``batch_rows`` where the loader's batching is plain."""
        if self.is_global:
            self.source._seed = seed
            return self.source._draw(anew)
        if self.draws_all_rows:
            order = self._order_of_all_rows(seed, epoch)
        else:
            with seeded(seed + epoch):
                if batch_rows is None:
                    return draw_batches(self.source, are_items=not self.is_batched)
                # Lightning ends an epoch at the loader's length, whatever the sampler has left.
                order = draw_indices(self.sampler, -(-len(self.sampler) // batch_rows) * batch_rows)
        return order.cut(batch_rows or 1, self.is_plain and self.source.drop_last)

    def draw_lazily(self, seed: int, epoch: int, count: int) -> Iterator[list[Any]]:
        """The loader's own batches, ``count`` at a time."""
        with seeded(seed + epoch):
            batches = itertools.islice(self.source, length_of(self.source))
        for turn in itertools.count():
            with seeded(mix(seed, epoch, turn) if turn else seed + epoch):
                taken = itertools.islice(batches, count)
                drawn = list(map(as_list, taken) if self.is_batched else taken)
            if not drawn:
                return
            yield drawn

    def _stock_rows(self) -> int:
        return int(min(len(self.sampler.dataset), self.sampler.total_size))

    def _order_of_all_rows(self, seed: int, epoch: int) -> Order:
        sampler = self.sampler
        if self._is_stock:
            seed = int(sampler.seed) + epoch
            order = order_of_all_rows(len(sampler.dataset), seed if sampler.shuffle else None)
            return Order(order.indices[: self._stock_rows()], ())
        if type(sampler) is SequentialSampler:
            return order_of_all_rows(len(sampler), None)
        seed = seed if sampler.generator is None else sampler.generator.initial_seed()
        return order_of_all_rows(len(sampler), seed + epoch)
