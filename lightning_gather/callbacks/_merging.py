"""Merges streams of sorted rows, holding only the head of each. It knows nothing of ranks."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_gather.callbacks._formats import Format, Table
from lightning_gather.callbacks._named_columns import weigh
from lightning_gather.callbacks._ordering import in_order

Keys = NDArray[Any]


@dataclasses.dataclass
class Block:
    """At least one row, each with the key to sort by and the position that breaks a tie."""

    keys: Keys
    positions: NDArray[np.int64]
    table: Table
    row_bytes: float = 0

    def __post_init__(self) -> None:
        if not self.row_bytes:
            held = weigh(self.keys) + self.positions.nbytes + self.table.nbytes
            self.row_bytes = held / len(self)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.keys[rows], self.positions[rows], self.table[rows], self.row_bytes)

    @property
    def nbytes(self) -> float:
        return self.row_bytes * len(self)

    def dump(self, format: Format) -> tuple[NDArray[Any], ...]:
        return self.keys, self.positions, format.dump(self.table)

    @staticmethod
    def load(format: Format, dumped: Sequence[NDArray[Any]]) -> "Block":
        keys, positions, table = dumped
        return Block(keys, positions, format.load(table))


def concat(format: Format, blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    keys = np.concatenate([block.keys for block in blocks])
    positions = np.concatenate([block.positions for block in blocks])
    table = format.concat([block.table for block in blocks])
    return Block(keys, positions, table, sum(block.nbytes for block in blocks) / len(keys))


def sort(format: Format, block: Block) -> Block:
    """In the order of the keys, with the first row of each."""
    rows = in_order(block.keys, block.positions)
    if np.array_equal(rows, np.arange(len(block))):
        return block
    table = format.take(block.table, rows)
    return Block(block.keys[rows], block.positions[rows], table, block.row_bytes)


class Cursor:
    """The head of a stream whose keys rise strictly.

    In a round of a merge, each cursor names its reach and then gives up its rows up to the least
    reach of all. So equal keys meet in one round, and no cursor gives much more than ``nbytes``.
    """

    def __init__(self, blocks: Iterable[Block], nbytes: int) -> None:
        self._blocks, self._nbytes = iter(blocks), nbytes
        self._head: collections.deque[Block] = collections.deque()

    def reach(self) -> Keys | None:
        """An array with the key that lies ``nbytes`` ahead, or None if all the rest is nearer."""
        room: float = self._nbytes
        for index in itertools.count():
            if index == len(self._head):
                self._head.extend(itertools.islice(self._blocks, 1))
            if index == len(self._head):
                break
            block = self._head[index]
            if (row := int(max(room, 0) // block.row_bytes)) < len(block):
                return block.keys[row : row + 1]
            room -= block.nbytes
        return None

    def take(self, bound: Keys | None) -> list[Block]:
        taken = []
        while self._head:
            block = self._head[0]
            rows = len(block) if bound is None else int(block.keys.searchsorted(bound, "right")[0])
            if rows < len(block):
                if rows:
                    taken.append(block[:rows])
                    self._head[0] = block[rows:]
                break
            taken.append(self._head.popleft())
        return taken


def least(reaches: Keys | None) -> Keys | None:
    return None if reaches is None else np.sort(reaches)[:1]


def merge(format: Format, streams: Sequence[Iterable[Block]], nbytes: int) -> Iterator[Block]:
    """One stream from several. Where keys and positions tie, the earlier stream wins."""
    if len(streams) == 1:
        yield from streams[0]
        return
    cursors = [Cursor(stream, nbytes) for stream in streams]
    while cursors:
        reaches = [reach for cursor in cursors if (reach := cursor.reach()) is not None]
        bound = least(np.concatenate(reaches) if reaches else None)
        if blocks := [block for cursor in cursors for block in cursor.take(bound)]:
            yield sort(format, concat(format, blocks))
        if bound is None:
            return
