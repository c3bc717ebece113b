"""An external merge sort of chunks, on this rank's own disk."""

import contextlib
import pathlib
import pickle
from collections.abc import Iterable, Iterator

from lightning_gather.callbacks._collecting import as_id_type
from lightning_gather.callbacks._files._formats import Format
from lightning_gather.callbacks._files._merging import Chunk, Keys, merge, sort
from lightning_gather.callbacks._files._records import naming_the_folder, scratch_file

_CHUNK_BYTES = 2**18  # small, since a merge holds a chunk of each run
_RUNS_IN_A_MERGE = 64


class SortedRuns:
    """Rows that arrive in order make a single run, and so do all rows unless it ``sorts``.

    When a level holds too many runs, they become one run of the next level. So memory grows only
    with the logarithm of the data.
    """

    def __init__(self, format: Format, folder: pathlib.Path | None, sorts: bool) -> None:
        self._format, self._folder, self._sorts = format, folder, sorts
        self._last_key: Keys | None = None
        self._levels = [_Level(format, folder)]

    def add(self, chunk: Chunk, id_type: str | None) -> None:
        """``id_type`` holds the keys of this chunk and of all earlier ones."""
        if not self._sorts:
            self._levels[0].write([chunk], continues=bool(self._levels[0].spans))
            return
        chunk, last_key = sort(self._format, [chunk]), self._last_key
        continues = last_key is not None and bool(chunk.keys[:1] > as_id_type(last_key, id_type))
        self._last_key = chunk.keys[-1:].copy()
        self._levels[0].write(_in_pieces([chunk]), continues)
        for depth, level in enumerate(self._levels):
            if len(level.spans) < _RUNS_IN_A_MERGE:
                break
            if level is self._levels[-1]:
                self._levels.append(_Level(self._format, self._folder))
            merged = merge(self._format, level.runs(id_type), _CHUNK_BYTES)
            self._levels[depth + 1].write(_in_pieces(merged))
            level.clear()
            self._last_key = None

    def read(self, id_type: str | None) -> Iterator[Chunk]:
        oldest_first = [run for level in reversed(self._levels) for run in level.runs(id_type)]
        return merge(self._format, oldest_first, _CHUNK_BYTES)

    def close(self) -> None:
        for level in self._levels:
            level.close()


def _in_pieces(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    for chunk in chunks:
        rows = -(-len(chunk) // max(1, int(chunk.nbytes // _CHUNK_BYTES)))
        yield from (chunk[first : first + rows] for first in range(0, len(chunk), rows))


class _Level:
    """Sorted runs in one file."""

    def __init__(self, format: Format, folder: pathlib.Path | None) -> None:
        self.spans: list[tuple[int, int]] = []
        self._format, self._folder, self._file = format, folder, scratch_file(folder)

    def write(self, chunks: Iterable[Chunk], continues: bool = False) -> None:
        end = self._file.seek(self.spans[-1][1] if self.spans else 0)
        start = self.spans.pop()[0] if continues else end
        with naming_the_folder(self._folder):
            for chunk in chunks:
                pickle.dump(chunk.dump(self._format), self._file, 5)
            self._file.flush()
        self.spans.append((start, self._file.tell()))

    def runs(self, id_type: str | None) -> list[Iterator[Chunk]]:
        return [self._read(start, end, id_type) for start, end in self.spans]

    def clear(self) -> None:
        self.spans = []
        self._file.truncate(0)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
            self._file.close()

    def _read(self, offset: int, end: int, id_type: str | None) -> Iterator[Chunk]:
        while offset < end:
            self._file.seek(offset)
            keys, *rest = pickle.load(self._file)
            offset = self._file.tell()
            yield Chunk.load(self._format, [as_id_type(keys, id_type), *rest])
