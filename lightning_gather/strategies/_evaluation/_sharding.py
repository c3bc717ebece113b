"""Evaluation shards with no repeated sample and the same number of steps on every rank."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_gather._draws import seeded
from lightning_gather._lightning import (
    Layout,
    cut,
    find_layout,
    strided_layout,
    unwrapped_batches,
    with_batch_sampler,
)


class SizedBatches(BatchSampler):
    """Batches of given sizes from the start of a sampler. Only a stand-in reaches its padding."""

    sampler: DistributedSampler[Any]

    def __init__(self, sampler: DistributedSampler[Any], batch_size: int, drop_last: bool) -> None:
        """Torch's arguments, with which Lightning remakes it to predict on a used loader."""
        super().__init__(sampler, batch_size, drop_last)
        self.layout = strided_layout(sampler, cut(len(sampler), batch_size)[: super().__len__()])

    def __len__(self) -> int:
        return len(self.layout.batch_sizes)

    def __iter__(self) -> Iterator[list[Any]]:
        # Lightning strides over a custom sampler's order, which each rank draws for itself.
        with seeded(self.sampler.seed + self.sampler.epoch):
            indices = itertools.cycle(list(self.sampler))  # prediction's sampler has no padding
        return (list(itertools.islice(indices, size)) for size in self.layout.batch_sizes)


def shard_exactly(loader: Any) -> Any:
    """The exact version of a distributed loader, or the loader itself if it cannot be cut anew."""
    layout = find_layout(loader)
    if layout is None or layout.is_unbatched:
        return loader
    plain = unwrapped_batches(loader)
    batches = SizedBatches(plain.sampler, plain.batch_size, plain.drop_last)
    batches.layout = _exact_layout(layout, batches)
    exact = with_batch_sampler(loader, batches)
    if batches.layout.short_steps:
        exact.in_order = True  # a stand-in is known by its place
    return exact


def count_real_steps(loader: Any) -> int | None:
    """The steps before this rank's stand-in, if any. None where ranks' steps may differ."""
    layout = find_layout(loader)
    if layout is None or (layout.is_unbatched and loader.sampler.total_size % layout.ranks):
        return None
    return sum(start < layout.samples for start in layout.starts)


def _exact_layout(layout: Layout, batches: SizedBatches) -> Layout:
    size, sampler = batches.batch_size, batches.sampler
    fewest, longer_ranks = divmod(layout.samples, layout.ranks)
    if longer_ranks and (size == 1 or not (fewest or batches.drop_last)):
        # Some rank has no batch to split for the last step.
        return strided_layout(sampler, [1] * (fewest + 1), short_steps=(fewest,))
    if batches.drop_last:
        return strided_layout(sampler, [size] * (fewest // size))
    sizes = cut(fewest + (layout.rank < longer_ranks), size)
    if layout.rank >= longer_ranks > 0 and fewest % size == 0:
        # The longer ranks take one more step for their one more sample. Keeping back just one
        # sample for it means that a batch limit still gives the start of the dataset, with no gap.
        sizes[-1:] = sizes[-1] - 1, 1
    return strided_layout(sampler, sizes)
