"""Files behind an fsspec URL, which appear only once they are whole."""

import abc
import contextlib
import pathlib
import posixpath
import tempfile
from typing import Any

import fsspec

from lightning_gather.callbacks._files._atomic import Target, hidden_name

_COPIED_BYTES = 2**23
# S3 takes 10,000 parts. Parts that grow with the file reach its limit of 5 TB within that.
_PARTS_PER_LENGTH = 2000


def open_upload(url: str, tag: str | None, must_seek: bool, folder: pathlib.Path | None) -> Target:
    """A file that must be able to seek is staged in ``folder``."""
    system, path = fsspec.core.url_to_fs(url)
    with contextlib.suppress(PermissionError):  # a role may write without the right to list
        if system.isdir(path):
            raise ValueError(f"path must name a file, but {url} is a folder or a device.")
    # Many other file systems take `autocommit=False`, and then ignore it.
    is_s3 = any(cls.__name__ == "S3FileSystem" for cls in type(system).__mro__)
    with contextlib.ExitStack() as on_failure:
        upload = _DeferredUpload(system, path) if is_s3 else _MovedUpload(system, path, tag)
        on_failure.enter_context(upload)
        if must_seek:
            upload.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        on_failure.pop_all()
    return upload


class _Upload(Target):
    def __init__(self, system: Any, path: str, remote: Any) -> None:
        self._system, self._path = system, path
        self.file = self._remote = remote

    def start_syncing(self) -> None:
        """fsspec sends each block as it fills."""

    def finish(self) -> None:
        if self.file is not self._remote:
            self.file.seek(0)
            while block := self.file.read(_COPIED_BYTES):
                self._remote.write(block)
                self.start_syncing()
        self._remote.close()

    def release(self) -> None:
        if self.file is not self._remote:
            with contextlib.suppress(OSError):
                self.file.close()
        if not self.is_kept:
            with contextlib.suppress(Exception):  # the first error says more
                self._discard()

    @abc.abstractmethod
    def _discard(self) -> None: ...


class _DeferredUpload(_Upload):
    """A multipart upload straight to the final key. It needs no right but that to write."""

    def __init__(self, system: Any, path: str) -> None:
        super().__init__(system, path, system.open(path, "wb", autocommit=False))
        system.transaction.files.remove(self._remote)  # or a user's transaction would commit it

    def start_syncing(self) -> None:
        if not getattr(self._system, "fixed_upload_size", False):
            remote = self._remote
            remote.blocksize = max(remote.blocksize, remote.tell() // _PARTS_PER_LENGTH)

    def rehearse(self) -> None:
        self.file.write(b"\0")
        self.finish()

    def commit(self) -> None:
        self._remote.commit()
        self._system.invalidate_cache(self._path)

    def how_to_recover(self) -> str:
        return (
            f"All parts of s3://{self._path} are kept in the multipart upload "
            f"{self._remote.mpu['UploadId']}, but it could not be completed. Complete it with "
            "`aws s3api list-parts` and `complete-multipart-upload`."
        )

    def _discard(self) -> None:
        self._remote.closed = True  # closing it would send the buffer first
        self._remote.discard()


class _MovedUpload(_Upload):
    """An upload under a hidden name, and then a move."""

    def __init__(self, system: Any, path: str, tag: str | None) -> None:
        parent, name = posixpath.split(path)
        bucket = parent.partition("/")[0]  # empty where paths start at a root
        if not bucket or system.exists(bucket):  # `makedirs` would create a missing one
            system.makedirs(parent, exist_ok=True)
        self._partial = posixpath.join(parent, hidden_name(name, tag))
        super().__init__(system, path, system.open(self._partial, "wb"))

    def rehearse(self) -> None:
        """A move may be a copy and a delete, and need the rights for both."""
        self.file.write(b"\0")
        self.finish()
        moved = f"{self._partial}.moved"
        try:
            self._system.mv(self._partial, moved)
        finally:
            with contextlib.suppress(OSError):
                self._system.rm(moved)

    def commit(self) -> None:
        self._system.mv(self._partial, self._path)

    def how_to_recover(self) -> str:
        kept, final = map(self._system.unstrip_protocol, (self._partial, self._path))
        return f"The whole file is kept as {kept}, but could not be moved to {final}."

    def _discard(self) -> None:
        with contextlib.suppress(Exception):
            self._remote.close()
        self._system.rm(self._partial)
