"""Loads given shares through a copy of the user's loader, with each sample's draws seeded."""

import collections
import contextlib
import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Subset, get_worker_info

from lightning_gather._sharding._dealer import Start
from lightning_gather._sharding._seeding import generators_set_aside, seed_generators, seeded
from lightning_gather._sharding._step import Share


class Request(NamedTuple):
    """What a worker gets in place of a batch's indices."""

    indices: Any
    seed: int  # of the epoch
    positions: Any  # one for each index
    batch_seed: int


def request_maker(start: Start, rank: int, owner: int | None) -> Callable[[Share], Request]:
    """``owner`` is this rank if the shares' positions are its own, and not one process's."""
    seed = start.seed_for("sample", -1 if owner is None else owner)

    def make(share: Share) -> Request:
        positions = [share.item] if share.positions is None else share.positions
        batch_seed = start.seed_for("batch", rank, positions[0] or 0)
        return Request(share.indices, seed, positions, batch_seed)

    return make


def reading_copy(loader: Any, earlier: Any = None, **changes: Any) -> Any:
    """Keeps any subclass and setting, and the persistent workers of the ``earlier`` copy."""
    changed = copy.copy(loader)
    is_persistent = earlier is not None and earlier.persistent_workers and loader.persistent_workers
    vars(changed).update(changes, _iterator=earlier._iterator if is_persistent else None)
    return changed


def end_workers(loader: Any) -> None:
    if hasattr(iterator := getattr(loader, "_iterator", None), "_shutdown_workers"):
        iterator._shutdown_workers()  # type: ignore[union-attr]


def follows_its_sampler(loader: Any) -> bool:
    """Whether it gives one batch for each batch of indices, in order. Torchdata's does."""
    method = getattr(type(loader), "__iter__", None)
    is_torchdatas = getattr(method, "__module__", "").startswith("torchdata.")
    return method is DataLoader.__iter__ or is_torchdatas


def seeded_batches(loader: Any, seeds: Iterator[int] | None) -> Iterator[Any]:
    """For a loader with its own ``__iter__``, which may draw too: one of ``seeds`` a batch."""
    batches = None
    while True:
        with contextlib.nullcontext() if seeds is None else generators_set_aside():
            if seeds is not None:
                seed_generators(0, next(seeds))
            batches = iter(loader) if batches is None else batches
            batch = next(batches, batches)
        if batch is batches:
            return
        yield batch


class Reader:
    def __init__(self, seeds_samples: bool) -> None:
        self._seeds_samples = seeds_samples
        self._loader: Any = None
        self._requests = _Requests()  # persistent workers' iterator keeps asking the same object

    def read(
        self,
        loader: Any,
        shares: Iterator[tuple[Share, Any]],
        start: Start,
        rank: int,
        owner: int | None,
    ) -> Iterator[tuple[Any, Any]]:
        """Each share's batch, with the tag that came with it."""
        tags: collections.deque[Any] = collections.deque()
        request = request_maker(start, rank, owner)

        def noted() -> Iterator[Any]:
            for share, tag in shares:
                tags.append(tag)
                yield request(share) if self._seeds_samples else share.indices

        self._requests.remaining = noted()
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        changes: dict[str, Any] = {name: self._requests, "in_order": True}
        if self._seeds_samples:
            changes["dataset"] = _SeededDataset(loader.dataset)
            changes["worker_init_fn"] = _WorkerStart(loader.worker_init_fn)
        self._loader = reading_copy(loader, self._loader, **changes)
        workers_seed = start.seed_for("workers", rank)
        with seeded(workers_seed) if self._seeds_samples else contextlib.nullcontext():
            batches = iter(self._loader)  # which draws the seeds of its workers
        loads_here = self._seeds_samples and not loader.num_workers
        while True:
            with generators_set_aside() if loads_here else contextlib.nullcontext():
                batch = next(batches, self)
            if batch is self:
                return
            yield batch, tags.popleft()

    def close(self) -> None:
        end_workers(self._loader)
        self._loader, self._requests.remaining = None, iter(())


class _Requests:
    remaining: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return (request for request in self.remaining)


class _SeededDataset:
    """The seeds go on into ``collate_fn``, which torch calls next."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, request: Request) -> Any:
        seed_generators(request.seed, request.positions[0])
        return self.dataset[request.indices]

    def __getitems__(self, request: Request) -> Any:
        dataset: Any = self.dataset
        indices = request.indices
        while type(dataset) is Subset:  # which would list all indices before it loads a sample
            indices = [dataset.indices[at] for at in indices]
            dataset = dataset.dataset
        indices = SeedingIndices(indices, request)
        if getattr(dataset, "__getitems__", None):
            seed_generators(request.batch_seed, 1)
            samples = dataset.__getitems__(indices)
        else:
            samples = [dataset[index] for index in indices]
        seed_generators(request.batch_seed)
        return samples


class SeedingIndices(list[Any]):
    """Seeds the generators for each index as it is taken, also within ``__getitems__``."""

    def __init__(self, indices: Iterable[Any], request: Request | None = None) -> None:
        super().__init__(indices)
        self._request = request

    def __iter__(self) -> Iterator[Any]:
        # A loader's own thread shares the generators with the step that runs meanwhile.
        may_seed = generators_set_aside.thread == threading.get_ident() or get_worker_info()
        if (request := self._request) is None or not may_seed:
            yield from super().__iter__()
            return
        for index, position in zip(super().__iter__(), request.positions, strict=False):
            seed_generators(request.seed, position)
            yield index

    def __reduce__(self) -> tuple[Any, ...]:
        return SeedingIndices, (self[:], self._request)


class _WorkerStart:
    """Shows the user's own dataset in ``get_worker_info()``."""

    def __init__(self, start: Callable[[int], None] | None) -> None:
        self._start = start

    def __call__(self, worker: int) -> None:
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self._start is not None:
            self._start(worker)
