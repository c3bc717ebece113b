"""Where a prediction file goes: a local path or an fsspec URL, whose suffix names the format."""

import contextlib
import dataclasses
import os
import pathlib
import re
from collections.abc import Iterator

import fsspec

from lightning_gather.callbacks._files._atomic import AtomicFile, Target
from lightning_gather.callbacks._files._formats import Format
from lightning_gather.callbacks._files._npy import Npy
from lightning_gather.callbacks._files._uploads import open_upload


@dataclasses.dataclass(frozen=True)
class Destination:
    path: pathlib.Path | str  # a string is a URL

    @staticmethod
    def parse(path: str | os.PathLike[str]) -> "Destination":
        text = str(path) if "://" in str(path) else os.fspath(path)
        if os.path.splitext(text)[1].lower() not in (".parquet", ".npy"):
            raise ValueError(f"path must end in .parquet or .npy, but got {text!r}.")
        if text.startswith(("file://", "local://")):
            text = fsspec.core.strip_protocol(text)
        if "://" not in text:
            return Destination(local_path("path", text, "Pass the URL as a string."))
        if re.search(r"[*?\[]", text):
            raise ValueError(f"fsspec would take *, ? or [ in {text!r} for a pattern. Rename it.")
        return Destination(text)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def folder(self) -> pathlib.Path | None:
        """None for a URL."""
        return self.path.parent if isinstance(self.path, pathlib.Path) else None

    def of_loaders(self, loaders: int) -> list["Destination"]:
        if loaders == 1:
            return [self]
        stem, suffix = os.path.splitext(self.path)
        paths = (type(self.path)(f"{stem}_{index}{suffix}") for index in range(loaders))
        return list(map(Destination, paths))

    def new_format(self) -> Format:
        if str(self).lower().endswith(".npy"):
            return Npy()
        try:
            from lightning_gather.callbacks._files._parquet import Parquet
        except ImportError as error:
            raise ImportError(
                f'A .parquet file needs pyarrow: pip install "lightning-gather[parquet]". {error}'
            ) from error
        return Parquet()

    def open(
        self, tag: str | None = None, must_seek: bool = False, scratch: pathlib.Path | None = None
    ) -> Target:
        with self._naming_it():
            if isinstance(self.path, pathlib.Path):
                return AtomicFile(self.path, tag)
            return open_upload(self.path, tag, must_seek, scratch)

    def check(self) -> None:
        """Raise unless a file can be written there."""
        with self.open() as target, self._naming_it():
            target.rehearse()

    @contextlib.contextmanager
    def _naming_it(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            text = f"Cannot write {self}: {error.strerror or error}."
            raise (OSError(error.errno, text) if error.errno else OSError(text)) from error


def local_path(name: str, path: str | os.PathLike[str], cure: str) -> pathlib.Path:
    """``pathlib.Path("s3://bucket")`` drops a slash, and would make a folder named ``s3:``."""
    local = pathlib.Path(path).expanduser()
    for part in local.parts:
        if part.endswith(":") and part[:-1].rpartition("::")[2] in fsspec.available_protocols():
            raise ValueError(f"{name} is the local path {str(local)!r}, made from a URL. {cure}")
    return local
