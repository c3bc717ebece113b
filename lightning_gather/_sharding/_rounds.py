"""Keeps the ranks in step over batches whose number only each rank's own iterator can tell."""

import array
import collections
import copy
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_gather._sharding._checksums import checksum
from lightning_gather._sharding._dealer import Settings, Start, Steps
from lightning_gather._sharding._objects import broadcast_object
from lightning_gather._sharding._step import Share, Step

_CALL = "the fetch of a batch"
_PARTED = "began with the same batches on all ranks, so they were dealt out, but now they differ"
_SHARD_IT = (
    "Make it the same on all ranks, with seed_everything and one seed for any generator that it "
    "owns, or give each rank its own part from the start"
)


class Item(NamedTuple):
    batch: Any
    share: Share = Share()
    check: int | None = None  # must be alike on all ranks, if given


class _Report(NamedTuple):
    rows: int | None  # 0 if the rank has no batch
    size: int  # of the batch as far as it shows, to choose a small one for lending
    has_more: bool
    has_run_out: bool
    borrowed_size: int | None
    check: int | None


class Sameness:
    """Whether a loader gives all ranks the same batches. Once they have differed, it stays no."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.is_same: bool | None = None  # not yet compared
        self.has_dealt = False
        self._settings, self._name = settings, name

    def part(self) -> None:
        """All ranks have just seen that their batches differ."""
        if self.has_dealt and not self._settings.is_training:
            raise RuntimeError(
                f"A {self._name} {_PARTED}, so no result could count each sample once. {_SHARD_IT}."
            )
        if self.has_dealt:
            self._settings.warn(
                f"has a {self._name} that {_PARTED}. Each rank keeps its own from here on. "
                + _SHARD_IT
            )
        self.is_same = self.has_dealt = False


class Rounds:
    """The steps of one pass. With ``deals``, batches that all ranks have go to one rank each."""

    def __init__(
        self,
        items: Iterator[Item],
        settings: Settings,
        start: Start,
        sameness: Sameness,
        *,
        deals: bool = False,
        drop_last: bool = False,
        first_step: int = 0,
        used: int = 0,
    ) -> None:
        self._items, self._settings, self._comm = items, settings, settings.comm
        self._start, self._sameness, self._drop_last = start, sameness, drop_last
        self._deals, self._first_step = deals, first_step
        self._waiting: collections.deque[Item] = collections.deque()
        self._used = array.array("q", [used])  # this rank's batches before each step
        self._borrowed: tuple[Any, int] | None = None
        self._has_ended = False

    @property
    def is_dealing(self) -> bool:
        return self._deals and bool(self._sameness.is_same)

    def used_before(self, step: int) -> int:
        return self._used[min(max(step - self._first_step, 0), len(self._used) - 1)]

    def compare(self) -> None:
        """Find out whether the ranks have the same batches. Nothing that it reads is lost."""
        if not self._deals or self._sameness.is_same is not None:
            return
        if self._comm.size == 1:
            self._sameness.is_same = True
            return
        # One batch first, since that settles it for most streams that shard themselves.
        self._sameness.is_same = self._agree(1) and self._agree(self._comm.size)

    def steps(self, stop: int | None) -> Steps:
        """With no ``stop`` it reads ahead, as Lightning does, to know the last step."""
        ranks, indices = self._comm.size, itertools.count(self._first_step)
        ahead = 0 if stop is not None else ranks if self._drop_last else 1
        for index in indices if stop is None else range(self._first_step, stop):
            if self.is_dealing and not self._agree(ranks, ahead):
                self._sameness.part()
            taken = self._deal(ahead) if self.is_dealing else self._take_own(stop is None)
            if taken is None:
                return
            batch, step = taken
            step.index, step.is_last = index, step.is_last or index + 1 == stop
            step.seed = self._start.seed_for("step", index, self._comm.rank)
            yield batch, step

    def _read(self, count: int) -> None:
        while len(self._waiting) < count and not self._has_ended:
            item = next(self._items, None)
            self._has_ended = item is None
            self._waiting.extend([] if item is None else [item])

    def _agree(self, count: int, ahead: int = 0) -> bool:
        """Whether all ranks have the same next ``count`` batches, and as many after them."""
        with self._comm.preparing(_CALL):
            self._read(count + ahead)
            if self._comm.size == 1:
                return True
            own = [checksum(item.batch) for item in itertools.islice(self._waiting, count)]
            own.append(min(len(self._waiting), count + ahead))
        return all(each == own for each in self._comm.handshake(_CALL, own)) and None not in own

    def _deal(self, ahead: int) -> tuple[Any, Step] | None:
        comm, used = self._comm, self._used[-1]
        if len(self._waiting) < (comm.size if self._drop_last else 1):
            return None
        items = [self._waiting.popleft() for _ in range(min(comm.size, len(self._waiting)))]
        self._used.append(used + len(items))
        if comm.size > 1 and not self._sameness.has_dealt:
            self._sameness.has_dealt = True
            self._settings.tell(
                "deals out a stream that is the same on all ranks, so each rank reads all of it. "
                "To read less, give each rank its own files, as split_dataset_by_node does"
            )
        rows = [self._rows(item) for item in items] + [0] * (comm.size - len(items))
        is_last = len(self._waiting) < ahead
        real = [item for item, count in zip(items, rows, strict=False) if count != 0]
        if not real:
            return None, Step(0, Share(), [None] * comm.size, False, is_last)
        is_idle = rows[comm.rank] == 0
        batch, share, _ = real[0] if is_idle else items[comm.rank]
        return batch, Step(0, share._replace(item=used + comm.rank), rows, is_idle, is_last)

    def _rows(self, item: Item | None) -> int | None:
        """Lightning leaves out a training step whose batch is None."""
        is_void = item is None or (item.batch is None and self._settings.is_training)
        return 0 if item is None or is_void else item.share.rows

    def _take_own(self, reads_ahead: bool) -> tuple[Any, Step] | None:
        comm = self._comm
        with comm.preparing(_CALL):
            self._read(1 + reads_ahead)
            item = self._waiting.popleft() if self._waiting else None
            own = self._report(item, has_more=bool(self._waiting) or not reads_ahead)
        reports = [_Report(*each) for each in comm.handshake(_CALL, own)]
        if all(each.has_run_out for each in reports):
            return None
        self._used.append(self._used[-1] + (item is not None))
        if len({each.check for each in reports} - {None}) > 1 and self._sameness.is_same:
            self._sameness.part()
        rows = [each.rows for each in reports]
        is_last = not any(each.has_more and not each.has_run_out for each in reports)
        if all(each == 0 for each in rows):
            return None, Step(0, Share(), [None] * comm.size, False, is_last)
        if 0 in rows:
            self._borrow(item, reports)
        if item is None or own.rows == 0:
            assert self._borrowed is not None
            return copy_batch(self._borrowed[0]), Step(0, Share(), rows, True, is_last)
        return item.batch, Step(0, item.share, rows, False, is_last)

    def _report(self, item: Item | None, has_more: bool) -> _Report:
        borrowed_size = None if self._borrowed is None else self._borrowed[1]
        if (rows := self._rows(item)) == 0 or item is None:
            return _Report(0, 0, has_more, item is None, borrowed_size, None)
        size = first_dimension(item.batch) or 1 if rows is None else rows
        return _Report(rows, size, has_more, False, borrowed_size, item.check)

    def _borrow(self, item: Item | None, reports: list[_Report]) -> None:
        """A stand-in may index the gathered rows with its own, so it must not have more."""
        sizes = {rank: each.size for rank, each in enumerate(reports) if each.rows != 0}
        held = [each.borrowed_size for each in reports if each.rows == 0]
        if any(size is None or size > sum(sizes.values()) for size in held):
            lender = max(sizes, key=sizes.__getitem__)
            lent = broadcast_object(self._comm, _CALL, item and item.batch, lender)
            if self._comm.rank not in sizes:
                self._borrowed = lent, sizes[lender]


def copy_batch(batch: Any) -> Any:
    """A step may change its batch."""
    try:
        return copy.deepcopy(batch)
    except RuntimeError:  # it refuses most subclasses of Tensor
        return pickle.loads(pickle.dumps(batch))


def first_dimension(batch: Any) -> int | None:
    """Of a batch's first tensor or array, as Lightning counts. Failing that, of a plain list."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if shape is not None:
        return 1
    if isinstance(batch, str | bytes):
        return None
    if hasattr(batch, "values") and hasattr(batch, "keys"):
        children = list(batch.values())
    elif isinstance(batch, list | tuple):
        children = list(batch)
    else:
        children = [x for x in getattr(batch, "__dict__", {}).values() if hasattr(x, "shape")]
    is_list = isinstance(batch, list | tuple) and bool(batch)
    if is_list and all(isinstance(each, str | bytes | int | float) for each in children):
        return len(children)
    children.sort(key=lambda each: not hasattr(each, "shape"))
    return next((rows for rows in map(first_dimension, children) if rows is not None), None)
