"""Gives each rank its part of one process's batches, with no repeated sample."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_gather._draws import set_epoch_within
from lightning_gather._lightning import is_plain_batching, with_batch_sampler, wrapped_sampler
from lightning_gather.samplers import FilledBatchSampler, GlobalBatchSampler


class DealtBatches:
    """Whole batches, or the items of a loader with ``batch_size=None``, dealt to ranks in turn."""

    def __init__(self, items: Iterable[Any], ranks: int, seed: int | None) -> None:
        self.sampler = _fill(_Rounds(items, ranks), seed)  # Lightning sets this one's epoch
        self.set_epoch = self.sampler.set_epoch

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return (item for (item,) in self.sampler)


def fill_global_batches(loader: Any) -> DataLoader[Any] | None:
    """A copy of a loader with a ``GlobalBatchSampler``, with stand-ins. None for other loaders."""
    batches = index_sampler(loader)
    if not isinstance(batches, GlobalBatchSampler):
        return None
    return _with_index_sampler(loader, FilledBatchSampler(batches, communicates=False))


def shard_exactly(
    loader: Any, ranks: int, may_shard: bool, warn: Callable[[str], None]
) -> DataLoader[Any] | None:
    """The exact version of a map-style loader. None if each rank reads data of its own."""
    indices = index_sampler(loader)
    if indices is None:
        return None
    is_plain = is_plain_batching(indices)
    is_custom = loader.batch_sampler is not None and not is_plain
    sampler = getattr(indices, "sampler", None) if is_plain or is_custom else indices
    if isinstance(sampler, DistributedSampler):
        if is_custom or not _is_undone_by_one_rank(sampler, ranks):
            if sampler.total_size > len(sampler.dataset):  # type: ignore[arg-type]
                warn(
                    f"cannot take the padding out of a {type(sampler).__name__} here, so it may "
                    "repeat training samples. Pass the sampler of one process instead"
                )
            return None
    elif not may_shard:
        return None
    if is_custom:
        if ranks > 1:
            warn(
                f"deals whole batches of a {type(indices).__name__} to the ranks, so a step's "
                "samples depend on their number. Put it into a GlobalBatchSampler"
            )
        return _with_index_sampler(loader, DealtBatches(indices, ranks, None))
    order, seed = _order_of_one_process(sampler)
    if not is_plain:
        return _with_index_sampler(loader, DealtBatches(order, ranks, seed))
    batches = BatchSampler(order, indices.batch_size * ranks, indices.drop_last)
    return _with_index_sampler(loader, _fill(batches, seed))


def index_sampler(loader: Any) -> Any:
    """What gives a map-style loader each step's indices. None for a stream."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def planning_sampler(loader: Any) -> FilledBatchSampler | None:
    """The sampler that knows all ranks' parts of each step, if the loader has one."""
    indices = index_sampler(loader)
    indices = indices.sampler if isinstance(indices, DealtBatches) else indices
    return indices if isinstance(indices, FilledBatchSampler) else None


def _is_undone_by_one_rank(sampler: DistributedSampler[Any], ranks: int) -> bool:
    is_stock = type(sampler).__iter__ is DistributedSampler.__iter__
    return sampler.num_replicas == ranks and (is_stock or wrapped_sampler(sampler) is not None)


def _order_of_one_process(sampler: Any) -> tuple[Iterable[Any], int | None]:
    """A sampler of all samples, and its own seed if it has one."""
    if (wrapped := wrapped_sampler(sampler)) is not None:
        return wrapped, None
    if isinstance(sampler, DistributedSampler):
        return _Order(sampler.dataset, sampler.shuffle), sampler.seed  # type: ignore[arg-type]
    if (
        type(sampler).__name__ == "RandomSampler"  # torchdata's is no subclass of torch's
        and getattr(sampler, "replacement", True) is False
        and len(sampler) == len(sampler.data_source)
    ):
        seed = None if sampler.generator is None else sampler.generator.initial_seed()
        return _Order(sampler.data_source, shuffle=True), seed
    return sampler, None


def _fill(batches: Iterable[Any], seed: int | None) -> FilledBatchSampler:
    filled = FilledBatchSampler(GlobalBatchSampler(batches), communicates=False)
    filled.draws.seed = seed
    return filled


def _with_index_sampler(loader: DataLoader[Any], indices: Any) -> DataLoader[Any]:
    is_batched = loader.batch_sampler is not None
    changed = with_batch_sampler(loader, indices if is_batched else None)  # type: ignore[arg-type]
    if not is_batched:
        vars(changed)["sampler"] = indices
    changed.in_order = True  # a step's rows are known by its place
    return changed


class _Order:
    """All indices. Shuffled, they come in ``DistributedSampler``'s order for the same seed."""

    def __init__(self, dataset: Sized, shuffle: bool) -> None:
        self._dataset, self._shuffle = dataset, shuffle

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[int]:
        if not self._shuffle:
            return iter(range(len(self)))
        order = torch.randperm(len(self), device="cpu")
        return itertools.chain.from_iterable(chunk.tolist() for chunk in order.split(2**16))


class _Rounds:
    """Lists of one item for each rank."""

    def __init__(self, items: Iterable[Any], ranks: int) -> None:
        self._rounds = BatchSampler(items, ranks, drop_last=False)

    def __len__(self) -> int:
        return len(self._rounds)

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self._rounds)

    def set_epoch(self, epoch: int) -> None:
        set_epoch_within(self._rounds.sampler, epoch)
