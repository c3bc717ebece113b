"""A file that takes its final name only once it is whole."""

import contextlib
import os
import pathlib
import secrets
import shutil


class AtomicFile:
    """Leaving its context without ``commit`` leaves no trace, and an earlier file as it was."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path = path.resolve()  # a link keeps pointing at the file
        if path.exists() and not path.is_file():
            raise ValueError(f"path must name a file, but {path} is a folder or a device.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
        self.file = self._partial.open("xb")
        with contextlib.suppress(OSError):  # there may be no earlier file, or no modes
            shutil.copymode(path, self._partial)

    def __enter__(self) -> "AtomicFile":
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
            self.file.close()
        self._partial.unlink(missing_ok=True)

    def finish(self) -> None:
        """Some file systems report a full disk only here."""
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()

    def commit(self) -> None:
        self._partial.replace(self._path)
