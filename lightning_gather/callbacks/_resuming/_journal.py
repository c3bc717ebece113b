"""One rank's finished steps of one loader, in a file that outlives the run.

The first record describes the run, and each of the others is a step as it was returned. A second
run feeds them to its spool again, and so makes the file that the first run would have made.
"""

import contextlib
import errno
import pathlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from lightning_gather._errors import shorten
from lightning_gather.callbacks._collecting import Selection, StepOutputs
from lightning_gather.callbacks._files import (
    BackgroundSync,
    Format,
    Spool,
    append_record,
    naming_the_folder,
    read_records,
)

_SYNC_SECONDS = 2.0


class Journal:
    """A step outlives the process once it is appended, and the machine a few seconds later."""

    def __init__(self, path: pathlib.Path, run: dict[str, Any]) -> None:
        """``run`` holds all that must be as it was, by the words that an error uses for it."""
        self.folder, self._path, self._run = path.parent, path, run
        with naming_the_folder(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        self._sync, self._synced_at = BackgroundSync(self._file), time.monotonic()
        self._is_empty = True

    def read(self) -> Iterator[tuple[StepOutputs, bool]]:
        """Each step, and whether it communicated. Call this first: it drops a torn last record."""
        self._lock()
        records, end = read_records(self._file), 0
        run, _ = next(records, ({}, 0))
        for (*step, communicated), end in records:  # noqa: B007
            if differing := [name for name, value in self._run.items() if run.get(name) != value]:
                raise self.refusal(f"they come from a run with {' and '.join(differing)}")
            yield StepOutputs(*step), communicated
        self._file.truncate(end)
        self._is_empty = not end

    def append(self, step: StepOutputs, communicated: bool) -> None:
        with naming_the_folder(self.folder):
            if self._is_empty:
                append_record(self._file, self._run)
                self._is_empty = False
            append_record(self._file, (*step, communicated))
            if (now := time.monotonic()) - self._synced_at >= _SYNC_SECONDS:
                self._synced_at = now
                self._sync.start()

    def drop_from(self, batch_idx: int) -> None:
        records = read_records(self._file)
        next(records, None)
        self._file.truncate(max((end for step, end in records if step[0] < batch_idx), default=0))

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"Cannot resume from the kept rows: {reason}. To start anew, delete the folder "
            f"{self.folder} on every node."
        )

    def close(self, *, remove: bool) -> None:
        self._sync.close()
        with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
            if not remove:
                self._sync.finish()
        with contextlib.suppress(OSError):
            self._file.close()
        if remove:
            self._path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # the last rank on this disk succeeds
                self.folder.rmdir()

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

    def _flush(self) -> None:
        try:
            super()._flush()
        except (TypeError, ValueError):  # kept, the step would fail the mended script too
            self._journal.drop_from(self._first_refused().batch_idx)
            raise


def _keys_of(outputs: Any) -> tuple[str, ...]:
    if isinstance(outputs, dict):
        return tuple(sorted(outputs))
    return ()
