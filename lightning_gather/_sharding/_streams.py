"""Deals a stream, remembers how far it has been read, and takes it back there."""

import collections
import copy
import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_gather._sharding._checksums import checksum
from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Dealer, Pass, Settings, Start, Steps
from lightning_gather._sharding._order import length_of
from lightning_gather._sharding._reading import end_workers, reading_copy
from lightning_gather._sharding._rounds import Item, Rounds, Sameness
from lightning_gather._sharding._seeding import (
    export_generators,
    generators_kept,
    import_generators,
    load_generators,
    save_generators,
)
from lightning_gather._sharding._step import Share

_CALL = "the start of a stream"
# Enough for a checkpoint that goes back to an accumulation's start, behind a batch read ahead.
_SNAPSHOTS = 4


class StreamDealer(Dealer):
    """For anything that can only be iterated."""

    def __init__(self, loader: Any, settings: Settings) -> None:
        self.original = self.shown = loader
        self.settings, self.sameness = settings, Sameness(settings, "stream")
        self._reader: Any = None
        self._early: _StreamPass | None = None  # begun to count its steps

    def count_steps(self, start: Start, may_read: bool) -> int | None:
        lengths = self.settings.comm.handshake(_CALL, length_of(self.original))
        if None in lengths:
            return None
        if len(set(lengths)) == 1 < len(lengths):
            cursor = start.cursor
            if cursor is not None and cursor.is_own is False and cursor.ranks > 1:
                self.sameness.is_same = True
            elif may_read and self.sameness.is_same is None:
                self._early = _StreamPass(self, start)
        return self.steps_for(max(lengths))

    def start(self, start: Start) -> Pass:
        early, self._early = self._early, None
        if early is not None and start.cursor is None:
            early.saves_every = start.saves_every
            return early
        return _StreamPass(self, start)

    def catch_up(self, start: Start) -> None:
        cursor, holder = start.cursor, state_holder(self.original)
        assert cursor is not None
        is_lost = cursor.is_own and cursor.ranks != self.settings.comm.size
        if holder is not None and cursor.snapshot and "state" in cursor.snapshot and not is_lost:
            reading = _Reading(self, lambda: None)
            if type(self.original).__iter__ is not DataLoader.__iter__:
                reading.batch_sizes = None  # any size will do to bring it to its end
            reading.resume(cursor)
            if cursor.has_ended or cursor.batches == reading.length:
                reading.read_to_end()
            reading.forget_loaded_state()

    def close(self) -> None:
        end_workers(self._reader)
        self._reader = self._early = None

    def steps_for(self, batches: int) -> int:
        ranks = self.settings.comm.size if self.sameness.is_same else 1
        return batches // ranks if self.drops_last else -(-batches // ranks)

    @property
    def drops_last(self) -> bool:
        return getattr(self.original, "drop_last", False) is True

    def open(self, first_sizes: Sequence[int] = ()) -> Iterator[Item]:
        """Where torch's own loader makes the batches, each comes with its number of samples.

        Only such a loader can begin with batches of other sizes.
        """
        loader, changes = self.original, {}
        method = getattr(type(loader), "__iter__", None)
        is_torchs = method is DataLoader.__iter__ and loader.batch_sampler is not None
        if first_sizes and not is_torchs:
            raise ValueError(
                f"The checkpoint is from the middle of an epoch with batch_size={first_sizes[-1]}, "
                f"so it gives no place in a {type(loader).__name__} with {loader.batch_size}. Keep "
                "that batch size, or resume from a checkpoint of an epoch's end."
            )
        if not is_torchs:
            return map(Item, loader)
        if first_sizes:
            sizes = itertools.chain(first_sizes, itertools.repeat(loader.batch_size))
            changes = {"batch_sampler": ([None] * x for x in sizes), "persistent_workers": False}
        counting = _Counting(loader.collate_fn)
        self._reader = reading_copy(loader, self._reader, collate_fn=counting, **changes)
        return (Item(batch, Share(rows=rows)) for batch, rows in self._reader)


class _StreamPass(Pass):
    def __init__(self, dealer: StreamDealer, start: Start) -> None:
        self._dealer, self._start, self.saves_every = dealer, start, start.saves_every
        comm, cursor = dealer.settings.comm, start.cursor
        self._reading = _Reading(dealer, self._batches_between_snapshots)
        if cursor is None:
            self._reading.begin()
        else:
            cursor.check_ranks(comm.size)
            if cursor.is_own is not None and cursor.ranks == comm.size:
                dealer.sameness.is_same = not cursor.is_own
            self.first_step = cursor.steps
            with comm.raise_together(_CALL):
                self._reading.resume(cursor)
        self._rounds = Rounds(
            self._reading,
            dealer.settings,
            start,
            dealer.sameness,
            deals=True,
            drop_last=dealer.drops_last,
            first_step=self.first_step,
            used=self._reading.taken,
        )
        left = self._reading.length and self._reading.length - self._reading.taken
        self._rounds.compare()
        if cursor is not None and not dealer.sameness.is_same:  # as one rank's could not show
            dataclasses.replace(cursor, is_own=True).check_ranks(comm.size)
        lengths = comm.handshake(_CALL, left)
        self.length = None if None in lengths else self.first_step + dealer.steps_for(max(lengths))

    def steps(self, stop: int | None) -> Steps:
        is_resumed = self._start.cursor is not None
        try:
            for batch, step in self._rounds.steps(stop):
                if is_resumed and step.index + 1 == self.length:
                    self._reading.read_to_end()
                yield batch, step
            if is_resumed and self.first_step == self.length:
                self._reading.read_to_end()
        finally:
            self._reading.forget_loaded_state()

    def cursor(self, steps: int, is_complete: bool) -> Cursor:
        reading, used = self._reading, self._rounds.used_before(steps)
        has_ended = reading.has_ended and (is_complete or used == reading.taken)
        used = reading.taken if is_complete else used
        return Cursor(
            steps,
            self._start.cycle,
            is_complete,
            self._dealer.settings.comm.size,
            not self._dealer.sameness.is_same,
            batches=used,
            batch_sizes=reading.batch_sizes,
            has_ended=has_ended,
            snapshot=reading.snapshot(used, has_ended),
        )

    def _batches_between_snapshots(self) -> int | None:
        ranks = self._dealer.settings.comm.size if self._dealer.sameness.is_same else 1
        return self.saves_every and self.saves_every * ranks


class _Snapshot(NamedTuple):
    taken: int
    generators: tuple[Any, ...]
    state: Any


class _Reading(Iterator[Item]):
    """One rank's iterator. Like Lightning, it stops at the loader's length."""

    def __init__(self, dealer: StreamDealer, period: Callable[[], int | None]) -> None:
        self._dealer, self._period = dealer, period
        self._holder: Any = state_holder(dealer.original) if dealer.settings.is_training else None
        self._snapshots: collections.deque[_Snapshot] = collections.deque(maxlen=_SNAPSHOTS)
        self._first_checksum: int | None = None
        self._has_loaded_state = False
        self.length = length_of(dealer.original)
        self.taken, self.has_ended = 0, False
        size = getattr(dealer.original, "batch_size", None)
        self.batch_sizes = [[0, size]] if type(size) is int else None

    def begin(self, first_sizes: Sequence[int] = ()) -> None:
        self._first_generators = save_generators()
        self._items = self._dealer.open(first_sizes)

    def resume(self, cursor: Cursor) -> None:
        """Go to the snapshot, or else to the epoch's start, and drop what was used since."""
        snapshot = cursor.snapshot or {}
        with generators_kept():
            if "generators" in snapshot:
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
                    self._dealer.settings.warn(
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
            left = max(len(self._dealer.original.dataset) - sum(sizes), 0) / now[0][1]
            self.length = used + (int(left) if self._dealer.drops_last else math.ceil(left))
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
        if (item := next(self._items, None)) is None:
            self.has_ended = True
            raise StopIteration
        if not self.taken and self._dealer.settings.is_training:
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
        dataset: Any = getattr(self._dealer.original, "dataset", self._dealer.original)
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
        return _Snapshot(self.taken, save_generators(), copy.deepcopy(self._holder.state_dict()))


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


class _Counted(NamedTuple):
    batch: Any
    rows: int


class _Counting:
    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> _Counted:
        rows = len(samples)
        return _Counted(self._collate(samples), rows)
