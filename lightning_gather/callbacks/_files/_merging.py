"""Merges streams of sorted rows, holding only the head of each. It knows nothing of ranks."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_gather.callbacks._collecting import in_order
from lightning_gather.callbacks._files._columns import weigh
from lightning_gather.callbacks._files._formats import Format, Table

Keys = NDArray[Any]


@dataclasses.dataclass
class Chunk:
    """At least one row, each with the key to sort by and the position that breaks a tie."""

    keys: Keys
    positions: NDArray[np.int64]
    table: Table
    row_bytes: float

    @staticmethod
    def of(format: Format, keys: Keys, positions: NDArray[np.int64], table: Table) -> "Chunk":
        nbytes = weigh(keys) + positions.nbytes + format.weigh(table)
        return Chunk(keys, positions, table, nbytes / len(keys))

    @staticmethod
    def load(format: Format, dumped: Sequence[NDArray[Any]]) -> "Chunk":
        keys, positions, table = dumped
        return Chunk.of(format, keys, positions, format.load(table))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "Chunk":
        return Chunk(self.keys[rows], self.positions[rows], self.table[rows], self.row_bytes)

    @property
    def nbytes(self) -> float:
        return self.row_bytes * len(self)

    def dump(self, format: Format) -> tuple[NDArray[Any], ...]:
        return self.keys, self.positions, format.dump(self.table)


def concat(format: Format, chunks: Sequence[Chunk]) -> Chunk:
    """In the format's type as it is now. The keys must have one dtype."""
    keys = np.concatenate([chunk.keys for chunk in chunks])
    positions = np.concatenate([chunk.positions for chunk in chunks])
    table = format.concat([chunk.table for chunk in chunks])
    return Chunk(keys, positions, table, sum(chunk.nbytes for chunk in chunks) / len(keys))


def sort(format: Format, chunks: Sequence[Chunk]) -> Chunk:
    """As ``concat``, but in the order of the keys, with the first row of each."""
    keys = np.concatenate([chunk.keys for chunk in chunks])
    positions = np.concatenate([chunk.positions for chunk in chunks])
    rows = in_order(keys, positions)
    if np.array_equal(rows, np.arange(len(keys))):
        return concat(format, chunks)
    table = format.take([chunk.table for chunk in chunks], rows)
    row_bytes = sum(chunk.nbytes for chunk in chunks) / len(keys)
    return Chunk(keys[rows], positions[rows], table, row_bytes)


class Cursor:
    """The head of a stream whose keys rise strictly.

    In a round of a merge, each cursor reports the last key of its next ``nbytes``. All then give
    their rows up to the smallest of those keys, so equal keys meet in one round.
    """

    def __init__(self, chunks: Iterable[Chunk], nbytes: int) -> None:
        self._blocks, self._nbytes = iter(chunks), nbytes
        self._head: collections.deque[Chunk] = collections.deque()

    def last_key(self) -> Keys | None:
        """An array with the key that lies ``nbytes`` ahead, or None if all the rest is nearer."""
        room: float = self._nbytes
        for index in itertools.count():
            if index == len(self._head):
                self._head.extend(itertools.islice(self._blocks, 1))
            if index == len(self._head):
                break
            chunk = self._head[index]
            if (row := int(max(room, 0) // chunk.row_bytes)) < len(chunk):
                return chunk.keys[row : row + 1]
            room -= chunk.nbytes
        return None

    def take(self, bound: Keys | None) -> list[Chunk]:
        taken = []
        while self._head:
            chunk = self._head[0]
            rows = len(chunk) if bound is None else int(chunk.keys.searchsorted(bound, "right")[0])
            if rows < len(chunk):
                if rows:
                    taken.append(chunk[:rows])
                    self._head[0] = chunk[rows:]
                break
            taken.append(self._head.popleft())
        return taken


def least(last_keys: Keys | None) -> Keys | None:
    return None if last_keys is None else np.sort(last_keys)[:1]


def merge(format: Format, streams: Sequence[Iterable[Chunk]], nbytes: int) -> Iterator[Chunk]:
    """One stream from several. Where keys and positions tie, the earlier stream wins."""
    if len(streams) == 1:
        yield from streams[0]
        return
    cursors = [Cursor(stream, nbytes) for stream in streams]
    while cursors:
        last_keys = [key for cursor in cursors if (key := cursor.last_key()) is not None]
        bound = least(np.concatenate(last_keys) if last_keys else None)
        if chunks := [chunk for cursor in cursors for chunk in cursor.take(bound)]:
            yield sort(format, chunks)
        if bound is None:
            return
