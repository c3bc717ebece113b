"""Deals a stream: anything that can only be iterated."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Dealer, Pass, Settings, Start, Steps
from lightning_gather._sharding._order import length_of
from lightning_gather._sharding._reading import end_workers, reading_copy
from lightning_gather._sharding._rounds import Item, Rounds, Sameness
from lightning_gather._sharding._step import Share
from lightning_gather._sharding._stream_reading import StreamReading, state_holder

_CALL = "the start of a stream"
_SEEDS_WORKERS = "pl_worker_init_function"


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
                self._early = self._begin(start)
        return self.steps_for(max(lengths))

    def start(self, start: Start) -> Pass:
        early, self._early = self._early, None
        if early is not None and start.cursor is None:
            early.saves_every = start.saves_every
            return early
        return self._begin(start)

    def catch_up(self, start: Start) -> None:
        cursor, holder = start.cursor, state_holder(self.original)
        assert cursor is not None
        is_lost = cursor.is_own and cursor.ranks != self.settings.comm.size
        if holder is not None and cursor.snapshot and "state" in cursor.snapshot and not is_lost:
            reading = StreamReading(self.original, self.open, self.settings, start)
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

    @property
    def _tries_shared_workers(self) -> bool:
        """``seed_everything(workers=True)`` seeds by rank, so one stream would pass for shards."""
        start = getattr(self.original, "worker_init_fn", None)
        is_lightnings = getattr(getattr(start, "func", None), "__name__", "") == _SEEDS_WORKERS
        is_torchs = getattr(type(self.original), "__iter__", None) is DataLoader.__iter__
        is_open = self.settings.seeds_samples and self.sameness.is_same is not False
        return is_lightnings and is_torchs and is_open and self.original.num_workers > 0

    def _begin(self, start: Start) -> "_StreamPass":
        has_tried, begun = self._tries_shared_workers, _StreamPass(self, start)
        if has_tried and not self.sameness.is_same:  # only copies in the workers have been read
            self.close()
            return _StreamPass(self, start)
        return begun

    def open(self, first_sizes: Sequence[int] = ()) -> Iterator[Item]:
        """Where torch's own loader makes the batches, each comes with its number of samples.

        Only such a loader can begin with batches of other sizes.
        """
        loader = self.original
        changes: dict[str, Any] = {}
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
        if self._tries_shared_workers:
            changes["worker_init_fn"] = functools.partial(loader.worker_init_fn, rank=0)
        counting = _Counting(loader.collate_fn)
        self._reader = reading_copy(loader, self._reader, collate_fn=counting, **changes)
        return (Item(batch, Share(rows=rows)) for batch, rows in self._reader)


class _StreamPass(Pass):
    def __init__(self, dealer: StreamDealer, start: Start) -> None:
        self._dealer, self._start, self.saves_every = dealer, start, start.saves_every
        comm, cursor = dealer.settings.comm, start.cursor
        period = self._batches_between_snapshots
        self._reading = StreamReading(dealer.original, dealer.open, dealer.settings, start, period)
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


class _Counted(NamedTuple):
    batch: Any
    rows: int


class _Counting:
    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> _Counted:
        rows = len(samples)
        return _Counted(self._collate(samples), rows)
