"""Files that take their final names only once they are whole.

Leaving one's context without ``commit_all`` leaves no trace, and an earlier file as it was.
"""

import abc
import contextlib
import os
import pathlib
import secrets
import shutil
import zlib
from collections.abc import Sequence
from typing import IO

from lightning_gather.callbacks._files._worker import Worker


class Target(abc.ABC):
    """Write to ``file``, call ``finish``, and then pass it to ``commit_all``."""

    file: IO[bytes]
    is_kept = False  # whether it is a result that must outlive the context, committed or not

    def __enter__(self) -> "Target":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @abc.abstractmethod
    def start_syncing(self) -> None:
        """Call this now and then, between writes."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Make all bytes durable. Some file systems report a full disk only here."""

    @abc.abstractmethod
    def commit(self) -> None:
        """Give the file its name."""

    @abc.abstractmethod
    def release(self) -> None:
        """Close everything, and remove what is not kept. This raises nothing."""

    @abc.abstractmethod
    def how_to_recover(self) -> str:
        """Where the bytes are after a failed commit."""

    def rehearse(self) -> None:  # noqa: B027
        """Raise if a commit would fail, as far as that can be known without leaving a trace."""


def commit_all(targets: Sequence[Target]) -> None:
    """A finished file may be the only copy of a result, so no failure here removes one."""
    for target in targets:
        target.is_kept = True
    failures = []
    for target in targets:
        try:
            target.commit()
        except Exception as error:
            failures.append((error, f"{target.how_to_recover()} The cause: {error}"))
    if failures:
        raise OSError(" ".join(text for _, text in failures)) from failures[0][0]


class AtomicFile(Target):
    """``tag`` tells its hidden name from those of other runs. One with the same tag is replaced."""

    def __init__(self, path: pathlib.Path, tag: str | None = None) -> None:
        self._path = path = path.resolve()  # a link keeps pointing at the file
        if path.exists() and not path.is_file():
            raise ValueError(f"path must name a file, but {path} is a folder or a device.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._partial = path.with_name(hidden_name(path.name, tag))
        self._partial.unlink(missing_ok=True)
        self.file = self._partial.open("xb")
        self._sync = Worker()
        with contextlib.suppress(OSError):  # there may be no earlier file, or no modes
            shutil.copymode(path, self._partial)

    def start_syncing(self) -> None:
        if not self._sync.is_busy:
            self._sync.start(os.fsync, self.file.fileno())

    def finish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self._sync.wait()
        self.file.close()

    def commit(self) -> None:
        os.replace(self._partial, self._path)

    def release(self) -> None:
        self._sync.close()
        with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
            self.file.close()
        if not self.is_kept:
            with contextlib.suppress(OSError):
                self._partial.unlink()

    def how_to_recover(self) -> str:
        return f"The whole file is kept as {self._partial}, but could not be moved to {self._path}."


def hidden_name(name: str, tag: str | None) -> str:
    # Long names may differ only in what is cut off, as those of several loaders do.
    mark = f"{zlib.crc32(os.fsencode(name)):08x}.{tag}" if tag else secrets.token_hex(4)
    return f".{name[:50]}.{mark}.partial"
