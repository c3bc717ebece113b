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
from collections.abc import Iterator
from typing import Any

from lightning_gather._errors import shorten
from lightning_gather.callbacks._collecting import Selection, StepOutputs
from lightning_gather.callbacks._files import (
    Format,
    Spool,
    Worker,
    append_record,
    naming_the_folder,
    read_records,
)

_SYNC_SECONDS = 2.0


class Journal:
    """A step is written while the next one runs, and reaches the disk within a few seconds."""

    def __init__(self, path: pathlib.Path, run: dict[str, Any]) -> None:
        """``run`` holds all that must be as it was, by the words that an error uses for it."""
        self.folder, self._path, self._run = path.parent, path, run
        with naming_the_folder(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        self._writer, self._syncer = Worker(), Worker()
        self._synced_at = time.monotonic()
        self._is_empty = True

    def read(self) -> Iterator[tuple[StepOutputs, bool]]:
        """Each step, and whether it communicated. Call this first: it drops a torn last record."""
        self._lock()
        records, end = read_records(self._file), 0
        run: dict[str, Any] = next(records, [{}])[0]
        for (*step, communicated), end in records:  # noqa: B007
            if differing := [name for name, value in self._run.items() if run.get(name) != value]:
                raise self.refusal(f"they come from a run with {' and '.join(differing)}")
            yield StepOutputs(*step), communicated
        self._file.truncate(end)
        self._is_empty = not end

    def append(self, step: StepOutputs, communicated: bool) -> None:
        """Raises the error of the step before, if that could not be written."""
        self._writer.start(self._write, (*step, communicated))

    def wait(self) -> None:
        self._writer.wait()

    def drop_from(self, batch_idx: int) -> None:
        self.wait()
        records = read_records(self._file)
        next(records, None)
        self._file.truncate(max((end for step, end in records if step[0] < batch_idx), default=0))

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
        if remove:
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
        self, selection: Selection, format: Format, journal: Journal, loaders: int
    ) -> None:
        super().__init__(selection, format, journal.folder, loaders)
        self.communicates = False  # then all ranks must take the same steps
        self.earlier_keys: set[tuple[str, ...]] = set()  # of the outputs of each earlier step
        self._journal = journal

    def replay(self) -> None:
        for step, communicated in self._journal.read():
            self.earlier_steps = step.batch_idx + 1
            self.communicates |= communicated
            if step.outputs is not None:
                self.earlier_keys.add(_keys_of(step.outputs))
            super()._keep_plain(step)

    def _keep_plain(self, step: StepOutputs) -> None:
        if self.earlier_keys and step.outputs is not None:
            if (keys := _keys_of(step.outputs)) not in self.earlier_keys:
                kept = shorten(list(min(self.earlier_keys)))
                raise self._journal.refusal(
                    f"they have the keys {kept}, but the step now returns {shorten(list(keys))}"
                )
            self.earlier_keys = set()  # later steps may vary, as in any run
        self._journal.append(step, self.communicates)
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
