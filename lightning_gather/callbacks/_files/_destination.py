"""Where a prediction file goes: a local path or an fsspec URL, whose suffix names the format."""

import dataclasses
import os
import pathlib
import re

import fsspec

from lightning_gather.callbacks._files._atomic import AtomicFile, AtomicUpload, Target
from lightning_gather.callbacks._files._formats import Format
from lightning_gather.callbacks._files._npy import Npy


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
            return Destination(pathlib.Path(text).expanduser())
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
        try:
            if isinstance(self.path, pathlib.Path):
                return AtomicFile(self.path, tag)
            return AtomicUpload(self.path, tag, must_seek, scratch)
        except OSError as error:
            raise OSError(
                error.errno, f"Cannot write {self}: {error.strerror or error}."
            ) from error

    def check(self) -> None:
        """Raise unless a file can be written there. A store may say so only when it is closed."""
        with self.open() as target:
            if self.folder is None:
                target.finish()
