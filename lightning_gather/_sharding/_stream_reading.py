"""Reads one rank's stream, remembers how far it has got, and takes it back there."""

import collections
import contextlib
import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from lightning_gather._sharding._checksums import checksum
from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Settings, Start
from lightning_gather._sharding._order import length_of
from lightning_gather._sharding._rounds import Item
from lightning_gather._sharding._seeding import (
    OwnGenerators,
    export_generators,
    import_generators,
    load_generators,
    save_generators,
)

# Enough for a checkpoint that goes back to an accumulation's start, behind a batch read ahead.
_SNAPSHOTS = 4


class _Snapshot(NamedTuple):
    taken: int
    generators: tuple[Any, ...]
    state: Any


class StreamReading(Iterator[Item]):
    """One rank's iterator. Like Lightning, it stops at the loader's length."""

    def __init__(
        self,
        loader: Any,
        open: Callable[[Sequence[int]], Iterator[Item]],
        settings: Settings,
        start: Start,
        period: Callable[[], int | None] = lambda: None,
    ) -> None:
        """``period()`` is the number of batches between copies of the stream's state."""
        self._loader, self._open, self._settings, self._period = loader, open, settings, period
        self._holder: Any = state_holder(loader) if settings.is_training else None
        # Alike on ranks that were seeded alike, whatever each has drawn since.
        self._generators: Any = OwnGenerators(start.seed_for("stream", torch.initial_seed()))
        if not settings.seeds_samples:
            self._generators = contextlib.nullcontext()
        self._snapshots: collections.deque[_Snapshot] = collections.deque(maxlen=_SNAPSHOTS)
        self._first_checksum: int | None = None
        self._has_loaded_state = False
        self.length = length_of(loader)
        self.taken, self.has_ended = 0, False
        size = getattr(loader, "batch_size", None)
        self.batch_sizes = [[0, size]] if type(size) is int else None

    def begin(self, first_sizes: Sequence[int] = ()) -> None:
        with self._generators:
            self._first_generators = save_generators()
            self._items = self._open(first_sizes)

    def resume(self, cursor: Cursor) -> None:
        """Go to the snapshot, or else to the epoch's start, and drop what was used since."""
        snapshot = cursor.snapshot or {}
        if "generators" in snapshot:
            with self._generators:
                load_generators(import_generators(snapshot["generators"]))
        if "state" in snapshot and self._holder is not None:
            self._holder.load_state_dict(copy.deepcopy(snapshot["state"]))
            self._has_loaded_state, self.taken = True, snapshot["taken"]
        used = cursor.steps if cursor.batches is None else cursor.batches
        self.begin(self._keep_sizes(cursor, used)[self.taken :])
        self.has_ended = snapshot.get("is_over", False)  # only from 0.2.0
        while self.taken < used and (item := next(self, None)) is not None:
            if self.taken == 1 and snapshot.get("first") not in (None, self._first_checksum):
                self._items, self.taken = itertools.chain([item], self._items), 0
                self._settings.warn(
                    "resumes a stream whose first batch is not the one that the checkpoint "
                    "saw. It takes the stream to have found its own place, and skips nothing. "
                    "If it has not, seed it, or give it state_dict and load_state_dict"
                )
                break

    def _keep_sizes(self, cursor: Cursor, used: int) -> list[int]:
        """The sizes of the ``used`` batches, unless all are of the loader's size today."""
        earlier, now = cursor.batch_sizes, self.batch_sizes
        if earlier is None or now is None or earlier == now:
            return []
        ends = [first for first, _ in earlier[1:]] + [used]
        runs = zip(earlier, ends, strict=True)
        sizes = [size for (first, size), end in runs for _ in range(first, end)]
        self.batch_sizes = [*earlier, [used, now[0][1]]]
        if self.length is not None:
            left = max(len(self._loader.dataset) - sum(sizes), 0) / now[0][1]
            self.length = used + (int(left) if self._loader.drop_last else math.ceil(left))
        return sizes

    def __next__(self) -> Item:
        if self.has_ended:
            raise StopIteration
        period = self._period()
        is_due = period and (self.taken == 1 or not self.taken % period)
        if self._holder is not None and self.taken and is_due:
            self._snapshots.append(self._take_snapshot())
        if self.taken == self.length:
            raise StopIteration
        with self._generators:
            item = next(self._items, None)
        if item is None:
            self.has_ended = True
            raise StopIteration
        if not self.taken and self._settings.is_training:
            self._first_checksum = checksum(item.batch)
        self.taken += 1
        return item

    def read_to_end(self) -> None:
        """A loader may go back to its loaded state until an iterator of it has ended."""
        if self._has_loaded_state and not self.has_ended:
            next(self._items, None)
            self.has_ended = True

    def forget_loaded_state(self) -> None:
        """A Hugging Face dataset does so even then."""
        dataset: Any = getattr(self._loader, "dataset", self._loader)
        if self._has_loaded_state and hasattr(dataset, "_starting_state_dict"):
            dataset.load_state_dict(None)

    def snapshot(self, used: int, has_ended: bool) -> dict[str, Any]:
        """One from before the last of the ``used`` batches, so that a resume reads that again.

        The stream then goes on, or ends, as it would have. A later state may not tell which.
        """
        # After its only batch, a stream that has ended is best read from its start.
        may_go_on = used and not (has_ended or used == self.length)
        snapshots = [
            x for x in self._snapshots if x.taken < used or (may_go_on and x.taken == used == 1)
        ]
        if self._holder is not None and not snapshots and may_go_on and used == self.taken:
            snapshots = [self._take_snapshot()]
        if not snapshots:
            generators = export_generators(self._first_generators)
            return {"generators": generators, "first": self._first_checksum}
        taken, states, state = snapshots[-1]
        return {"generators": export_generators(states), "taken": taken, "state": state}

    def _take_snapshot(self) -> _Snapshot:
        with self._generators:
            generators = save_generators()
        return _Snapshot(self.taken, generators, copy.deepcopy(self._holder.state_dict()))


def state_holder(loader: Any) -> Any:
    """The loader, or else its dataset if that is read in this process. None if it has no state."""
    reads_here = isinstance(loader, DataLoader) and not loader.num_workers
    holder: Any
    for holder in loader, loader.dataset if reads_here else None:
        if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict"):
            try:
                inspect.signature(holder.state_dict).bind()
            except TypeError:  # it wants arguments that only its own loader knows
                continue
            return holder
    return None
