"""One rank's finished steps of one loader, in a file that outlives the run.

The first record describes the run, and each of the others is a step as it was returned. A second
run feeds them to its spool again, and so makes the file that the first run would have made.
"""

import contextlib
import errno
import os
import pathlib
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lightning_gather._errors import shorten
from lightning_gather._sharding import Step, running_step
from lightning_gather.callbacks._collecting import Selection, StepOutputs
from lightning_gather.callbacks._files import (
    Format,
    Spool,
    Worker,
    append_record,
    naming_the_folder,
    read_records,
)
from lightning_gather.callbacks._resuming._first_format import FirstFormat

FORMAT = "another release's format"
_SYNC_SECONDS = 2.0
_FIELDS_IN_FIRST_FORMAT = 5


class Span(NamedTuple):
    """The rows of one process's order that a record stands for."""

    start: int
    stop: int
    end_of_step: int
    step: int

    @staticmethod
    def of(step: Step) -> "Span":
        share = step.share
        assert step.rows_after is not None
        start = share.positions[0] if share.positions is not None else share.item or 0
        return Span(start, start + (share.rows or 1), step.rows_after, step.index)

    @staticmethod
    def of_rank(step: int, rank: int, ranks: int) -> "Span":
        """Where the ranks share no order of rows, each one's step counts as one."""
        return Span(step * ranks + rank, step * ranks + rank + 1, (step + 1) * ranks, step)


class Record(NamedTuple):
    step: StepOutputs
    communicated: bool
    span: Span
    end: int  # in the file


class Journal:
    """A step is written while the next one runs, and reaches the disk within a few seconds."""

    def __init__(
        self, path: pathlib.Path, run: dict[str, Any], old: FirstFormat | None = None
    ) -> None:
        """``run`` holds all that must be as it was, by the words that an error uses for it."""
        self.folder, self._path, self._run, self._old = path.parent, path, run, old
        with naming_the_folder(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._is_new = not path.exists()
            self._file = path.open("a+b")
        self._writer, self._syncer = Worker(), Worker()
        self._synced_at = time.monotonic()
        self._is_empty = True
        self.has_communicated = False
        self.keys: set[tuple[str, ...]] = set()  # of the outputs of each step

    def beside(self, name: str) -> "Journal":
        """That of a rank which this run does not have."""
        return Journal(self.folder / name, self._run, self._old)

    def scan(self) -> list[Span]:
        spans = []
        for record in self.read():
            spans.append(record.span)
            self.has_communicated |= record.communicated
            if record.step.outputs is not None:
                self.keys.add(_keys_of(record.step.outputs))
        return spans

    def read(self) -> Iterator[Record]:
        """Up to the first record that is torn."""
        self._lock()
        records = read_records(self._file)
        header: dict[str, Any] = next(records, [{}])[0]
        expected = self._run
        if header.get(FORMAT) == 1 and self._old is not None:
            expected = self._old.expected(self._run, header) | {FORMAT: 1}
        differing = [name for name, value in expected.items() if header.get(name) != value]
        for fields, end in records:
            if differing:
                raise self.refusal(f"they come from a run with {' and '.join(differing)}")
            if len(fields) == _FIELDS_IN_FIRST_FORMAT:
                *step, communicated = fields
                assert self._old is not None
                place = self._old.place(step[0], step[3], step[2] is not None)
                if place is None:
                    return
                fields = *step, *place[:2], communicated, place[2]
            *step, communicated, span = fields
            yield Record(StepOutputs(*step), communicated, Span(*span), end)

    def append(self, step: StepOutputs, communicated: bool, span: Span) -> None:
        """Raises the error of the step before, if that could not be written."""
        self._writer.start(self._write, (*step, communicated, tuple(span)))

    def wait(self) -> None:
        self._writer.wait()

    def drop_from(self, step: int) -> None:
        """Call this before the first ``append``, since it also drops a torn record."""
        self.wait()
        end = max((each.end for each in self.read() if each.span.step < step), default=0)
        self._file.truncate(end)
        self._is_empty = not end

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"Cannot resume from the kept rows: {reason}. To start anew, delete the folder "
            f"{self.folder} on every node."
        )

    def close(self, *, remove: bool) -> None:
        self._writer.close()
        self._syncer.close()
        if not remove:
            with contextlib.suppress(OSError):  # the error that ended the run says more
                os.fsync(self._file.fileno())
        with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
            self._file.close()
        if remove or (self._is_new and self._is_empty):
            self._path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # the last rank on this disk succeeds
                self.folder.rmdir()

    def _write(self, record: Any) -> None:
        with naming_the_folder(self.folder):
            if self._is_empty:
                append_record(self._file, self._run)
                self._is_empty = False
            append_record(self._file, record)
            now = time.monotonic()
            if now - self._synced_at >= _SYNC_SECONDS and not self._syncer.is_busy:
                self._synced_at = now
                self._syncer.start(os.fsync, self._file.fileno())

    def _lock(self) -> None:
        """Unlike ``flock``, this lock does not pass to a loader's workers, which may linger."""
        if sys.platform == "win32":
            return
        import fcntl

        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other: this disk has no locks
                raise OSError(
                    error.errno,
                    f"Another process still writes {self._path}. End it, or choose another path.",
                ) from None


class JournaledSpool(Spool):
    """A spool that starts with a journal's steps, and adds its own to the journal."""

    def __init__(
        self,
        selection: Selection,
        format: Format,
        journal: Journal,
        loaders: int,
        place: tuple[int, int] | None,
    ) -> None:
        """``place`` is this rank and the number of ranks, unless the steps go by a plan's rows."""
        super().__init__(selection, format, journal.folder, loaders)
        self.communicates = False  # then all ranks must take the same steps
        self.earlier_keys: set[tuple[str, ...]] = set()  # of the outputs of each earlier step
        self._journal, self._place = journal, place

    def replay(self, records: Iterable[Record], communicates: bool) -> None:
        self.communicates = communicates
        for record in records:
            super()._keep_plain(record.step)

    def _keep_plain(self, step: StepOutputs) -> None:
        if self.earlier_keys and step.outputs is not None:
            if (keys := _keys_of(step.outputs)) not in self.earlier_keys:
                kept = shorten(list(min(self.earlier_keys)))
                raise self._journal.refusal(
                    f"they have the keys {kept}, but the step now returns {shorten(list(keys))}"
                )
            self.earlier_keys = set()  # later steps may vary, as in any run
        running = running_step()
        assert running is not None
        span = (
            Span.of(running) if self._place is None else Span.of_rank(running.index, *self._place)
        )
        self._journal.append(step, self.communicates, span)
        super()._keep_plain(step)

    def _describe(self) -> Any:
        self._journal.wait()
        return super()._describe()

    def close(self) -> None:
        super().close()
        refused, self._refused = self._refused, None
        if refused is not None:  # kept, the step would fail the mended script too
            with contextlib.suppress(OSError):
                self._journal.drop_from(refused.batch_idx)


def _keys_of(outputs: Any) -> tuple[str, ...]:
    if isinstance(outputs, dict):
        return tuple(sorted(outputs))
    return ()
