"""Plain values in a file, one after another, each with its length and checksum."""

import contextlib
import io
import pathlib
import pickle
import struct
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

_HEADER = struct.Struct("<QI")
_NUMPY_NAMES = "_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar"
_ALLOWED = {("builtins", "complex"), ("lightning_gather", "Rows")} | {
    (module, name)
    for core in ("numpy.core", "numpy._core")
    for module in ("numpy", f"{core}.numeric", f"{core}.multiarray")
    for name in _NUMPY_NAMES
}


def append_record(file: IO[bytes], value: Any) -> None:
    """Once this returns, the record outlives the process."""
    content = pickle.dumps(value, 5)
    file.write(_HEADER.pack(len(content), zlib.crc32(content)))
    file.write(content)
    file.flush()


def read_records(file: IO[bytes]) -> Iterator[tuple[Any, int]]:
    """Each value and the offset of its end, up to the first record that is not whole."""
    offset, size = 0, file.seek(0, io.SEEK_END)
    while offset + _HEADER.size <= size:
        file.seek(offset)
        length, checksum = _HEADER.unpack(file.read(_HEADER.size))
        offset += _HEADER.size + length
        if not length or offset > size or zlib.crc32(content := file.read(length)) != checksum:
            return
        yield _PlainUnpickler(io.BytesIO(content)).load(), offset


class _PlainUnpickler(pickle.Unpickler):
    """A file that outlives its run may have been changed, so it cannot name other code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise ValueError(f"A kept record names {module}.{name}, which is no plain value.")
        return super().find_class(module, name)


def scratch_file(folder: pathlib.Path | None) -> IO[bytes]:
    """A file with no name, which the system removes even after a crash."""
    with naming_the_folder(folder):
        return tempfile.TemporaryFile(dir=folder)


@contextlib.contextmanager
def naming_the_folder(folder: pathlib.Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot keep predictions in {folder or tempfile.gettempdir()}: {error.strerror}. "
            "Choose another folder with scratch_dir=, or make room.",
        ) from error
