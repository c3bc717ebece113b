"""Keeps one loader's rows on this rank's own disk, and gives them back in order."""

import contextlib
import dataclasses
import functools
import pathlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lightning_gather.callbacks._collecting._collector import Collector, Selection, StepOutputs
from lightning_gather.callbacks._collecting._ordering import PADDING, UNKNOWN_ORDER
from lightning_gather.callbacks._files._columns import (
    OBJECT_BYTES,
    Columns,
    first_rows,
    join_alike,
    named_columns,
    weigh,
)
from lightning_gather.callbacks._files._formats import Format, Table
from lightning_gather.callbacks._files._merging import Chunk, Keys, merge, sort

_SORTED_AT_ONCE_BYTES = 2**24
_CHUNK_BYTES = 2**18
_RUNS_IN_A_MERGE = 64
_UNMATCHED = (
    "the rows that the steps return do not match the samples of each batch, so they are in rank "
    "order and may hold repeated samples. Return one row for each sample (a Rows, if sizes "
    "differ), or else an id for each row and pass id_key"
)


class Spool(Collector):
    """An external merge sort. Rows that arrive in order, as without ids, make a single run.

    When a level holds too many runs, they become one run of the next level. So memory grows only
    with the logarithm of the data.
    """

    def __init__(
        self, selection: Selection, format: Format, folder: pathlib.Path | None, loaders: int
    ) -> None:
        super().__init__(selection)
        self.format = format
        self.empty: Table | None = None  # no rows, in types that hold all rows so far
        self.rows = self.nbytes = 0
        self.order_warning: str | None = None  # why the positions cannot be trusted
        self._folder = folder
        self._room = _SORTED_AT_ONCE_BYTES // loaders
        self._chunk_bytes = _CHUNK_BYTES  # small, since a merge holds a chunk of each run
        if selection.id_key is None:
            # A single run, written while its rows are still in the cache.
            self._room = self._chunk_bytes = min(self._room, 4 * _CHUNK_BYTES)
        self._waiting_bytes = 0
        self._last_key: Keys | None = None
        self._levels = [_Level(format, folder)]

    def read(self) -> Iterator[Chunk]:
        """All rows, by id if there are ids and else as they arrived."""
        if self.failure is not None:
            raise self.failure
        self._flush()
        oldest_first = [run for level in reversed(self._levels) for run in level.runs()]
        return merge(self.format, oldest_first, _CHUNK_BYTES)

    def close(self) -> None:
        super().close()
        for level in self._levels:
            level.close()

    def _keep(self, outputs: Any, ids: Keys | None, places: range | None) -> None:
        super()._keep(outputs, ids, places)
        nbytes = weigh(outputs) + (0 if ids is None else weigh(ids))
        self.nbytes += nbytes
        self._waiting_bytes += nbytes + 2 * OBJECT_BYTES
        # The first rows show at once whether the format can hold them.
        if self._waiting_bytes >= self._room or self.empty is None:
            self._flush()

    def _real_rows(self, step: StepOutputs) -> tuple[Columns, Keys, NDArray[np.int64]] | None:
        """The columns without padding, with each row's key and position. None if none is left."""
        columns, rows = named_columns(step.outputs, step.ids)
        positions = step.positions_of(rows)
        if step.ids is None and columns:
            if step.positions is None:
                self.order_warning = UNKNOWN_ORDER
            elif len(step.positions) != rows:
                self.order_warning = _UNMATCHED
            elif positions[-1] == PADDING:
                positions = positions[positions != PADDING]
                columns = first_rows(columns, len(positions))
        if not (columns and len(positions)):
            return None
        return columns, positions if step.ids is None else step.ids, positions

    def _encode_waiting(self) -> Chunk | None:
        self._waiting_bytes = 0
        if not (steps := list(filter(None, map(self._real_rows, self._take_waiting())))):
            return None
        columns, keys, positions = zip(*steps, strict=True)
        tables = [self.format.encode(alike) for alike in join_alike(columns)]
        self.empty = functools.reduce(self.format.widen, tables, self.empty)
        table = self.format.concat(tables) if len(tables) > 1 else tables[0]
        return Chunk(np.concatenate(keys), np.concatenate(positions), table)

    def _flush(self) -> None:
        if (chunk := self._encode_waiting()) is None:
            return
        self.rows += len(chunk)
        continues = self._last_key is not None
        if self._id_key is not None:
            chunk = sort(self.format, chunk)
            continues = continues and bool(chunk.keys[:1] > self._last_key)
        self._last_key = chunk.keys[-1:].copy()
        self._levels[0].write([chunk], self._chunk_bytes, continues)
        for depth, level in enumerate(self._levels):
            if len(level.spans) < _RUNS_IN_A_MERGE:
                break
            if level is self._levels[-1]:
                self._levels.append(_Level(self.format, self._folder))
            merged = merge(self.format, level.runs(), _CHUNK_BYTES)
            self._levels[depth + 1].write(merged, self._chunk_bytes)
            level.clear()
            self._last_key = None


def in_arrival_order(chunks: Iterable[Chunk], first_key: int) -> Iterator[Chunk]:
    for chunk in chunks:
        yield dataclasses.replace(chunk, keys=first_key + np.arange(len(chunk), dtype=np.int64))
        first_key += len(chunk)


class _Level:
    """Sorted runs in a file with no name, which the system removes even after a crash."""

    def __init__(self, format: Format, folder: pathlib.Path | None) -> None:
        self.spans: list[tuple[int, int]] = []
        self._format, self._folder = format, folder or tempfile.gettempdir()
        with self._naming_the_folder():
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, chunks: Iterable[Chunk], chunk_bytes: int, continues: bool = False) -> None:
        end = self._file.seek(self.spans[-1][1] if self.spans else 0)
        start = self.spans.pop()[0] if continues else end
        with self._naming_the_folder():
            for chunk in chunks:
                rows = -(-len(chunk) // max(1, int(chunk.nbytes // chunk_bytes)))
                for first in range(0, len(chunk), rows):
                    pickle.dump(chunk[first : first + rows].dump(self._format), self._file, 5)
            self._file.flush()
        self.spans.append((start, self._file.tell()))

    def runs(self) -> list[Iterator[Chunk]]:
        return [self._read(*span) for span in self.spans]

    def clear(self) -> None:
        self.spans = []
        self._file.truncate(0)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
            self._file.close()

    def _read(self, offset: int, end: int) -> Iterator[Chunk]:
        while offset < end:
            self._file.seek(offset)
            dumped = pickle.load(self._file)
            offset = self._file.tell()
            yield Chunk.load(self._format, dumped)

    @contextlib.contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot keep predictions in {self._folder}: {error.strerror}. Choose another "
                "folder with scratch_dir=.",
            ) from error
