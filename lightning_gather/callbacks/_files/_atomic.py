"""Files that take their final names only once they are whole, on a disk or behind a URL.

Leaving one's context without ``commit`` leaves no trace, and an earlier file as it was.
"""

import contextlib
import os
import pathlib
import posixpath
import secrets
import shutil
import tempfile
import zlib
from typing import IO, TypeAlias

import fsspec

from lightning_gather.callbacks._files._worker import Worker

_COPIED_BYTES = 2**23


class AtomicFile:
    """``tag`` tells its hidden name from those of other runs. One with the same tag is replaced."""

    def __init__(self, path: pathlib.Path, tag: str | None = None) -> None:
        self._path = path = path.resolve()  # a link keeps pointing at the file
        if path.exists() and not path.is_file():
            raise ValueError(f"path must name a file, but {path} is a folder or a device.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._partial = path.with_name(_hidden_name(path.name, tag))
        self._partial.unlink(missing_ok=True)
        self.file: IO[bytes] = self._partial.open("xb")
        self._sync = Worker()
        with contextlib.suppress(OSError):  # there may be no earlier file, or no modes
            shutil.copymode(path, self._partial)

    def __enter__(self) -> "AtomicFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._sync.close()
        with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
            self.file.close()
        self._partial.unlink(missing_ok=True)

    def start_syncing(self) -> None:
        if not self._sync.is_busy:
            self._sync.start(os.fsync, self.file.fileno())

    def finish(self) -> None:
        """Some file systems report a full disk only here."""
        self.file.flush()
        os.fsync(self.file.fileno())
        self._sync.wait()
        self.file.close()

    def commit(self) -> None:
        os.replace(self._partial, self._path)


class AtomicUpload:
    """The same for an fsspec URL. A file that must be able to seek is staged in ``folder``."""

    def __init__(
        self, url: str, tag: str | None, must_seek: bool, folder: pathlib.Path | None
    ) -> None:
        self._system, self._path = fsspec.core.url_to_fs(url)
        if self._system.isdir(self._path):
            raise ValueError(f"path must name a file, but {url} is a folder or a device.")
        parent, name = posixpath.split(self._path)
        self._system.makedirs(parent, exist_ok=True)
        self._partial = posixpath.join(parent, _hidden_name(name, tag))
        self._upload = self._system.open(self._partial, "wb")
        self.file: IO[bytes] = tempfile.TemporaryFile(dir=folder) if must_seek else self._upload  # noqa: SIM115

    def __enter__(self) -> "AtomicUpload":
        return self

    def __exit__(self, *exception: object) -> None:
        for file in self.file, self._upload:
            with contextlib.suppress(Exception):  # the first error says more
                file.close()
        with contextlib.suppress(OSError):  # after a commit there is none
            self._system.rm(self._partial)

    def start_syncing(self) -> None:
        """fsspec sends each block as it fills."""

    def finish(self) -> None:
        if self.file is not self._upload:
            self.file.seek(0)
            shutil.copyfileobj(self.file, self._upload, _COPIED_BYTES)
        self._upload.close()

    def commit(self) -> None:
        self._system.mv(self._partial, self._path)


Target: TypeAlias = AtomicFile | AtomicUpload


def _hidden_name(name: str, tag: str | None) -> str:
    # Long names may differ only in what is cut off, as those of several loaders do.
    mark = f"{zlib.crc32(os.fsencode(name)):08x}.{tag}" if tag else secrets.token_hex(4)
    return f".{name[:50]}.{mark}.partial"
