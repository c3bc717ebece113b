"""One array in numpy's own file format.

Text is held as objects, and gets its fixed width only on the way into the file, a piece at a time.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from lightning_gather._errors import shorten
from lightning_gather._tree import Indices, Rows
from lightning_gather.callbacks._files._columns import Columns, take_from_parts, weigh
from lightning_gather.callbacks._files._formats import Format
from lightning_gather.callbacks._files._types import (
    Array,
    ColumnType,
    dtype_of,
    name_of,
    read_array,
    read_values,
)

_PIECE_BYTES = 2**23
# Which of these a list of Python numbers becomes depends on what else is in its batch.
_PYTHON_NUMBERS = {"<i8", "<u8", "<f8", "nan"}
_ONE_ARRAY = (
    "A .npy file holds either numbers or strings, in one shape, but {} is a Rows or holds other "
    "values, such as None, dicts or lists of different lengths. Stack it into one tensor, or "
    "write a .parquet file."
)


class Npy(Format):
    counts_rows_first = True

    def encode(self, columns: Columns) -> Array:
        if len(columns) != 1:
            raise ValueError(
                f"A .npy file holds one array, but the step returned {shorten(list(columns))}. "
                "Choose one with keys=, or write a .parquet file."
            )
        ((name, column),) = columns.items()
        if isinstance(column, np.ndarray) and not column.dtype.hasobject:
            (flat, values), shape = read_array(column.reshape(-1)), column.shape
        else:
            flat, values, shape = _read_nested(name, column)
        # The shape of a row is the name of the one field, so that a merge keeps each shape.
        self.widen(
            ColumnType(("struct",), fields={" ".join(map(str, ["rows", *shape[1:]])): values})
        )
        return flat.reshape(shape)

    def _check(self, row_type: ColumnType) -> None:
        found = [
            (kind, _shape(name)) for name, each in row_type.fields.items() for kind in each.kinds
        ]
        kinds = {kind for kind, _ in found}
        if len(row_type.fields) > 1 or (len(kinds) > 1 and not kinds <= _PYTHON_NUMBERS):
            described = " and others ".join(f"{name_of(k)} of shape {shape}" for k, shape in found)
            raise ValueError(
                f"All rows of a .npy file must be alike, but some are {described}. Make them so, "
                "or write a .parquet file."
            )
        try:
            _file_dtype(row_type)
        except TypeError as error:
            raise TypeError(f"A .npy file cannot hold the outputs' one column: {error}.") from None

    def concat(self, tables: Sequence[Array]) -> Array:
        dtype = self._held_dtype()
        if len(tables) == 1:
            return tables[0].astype(dtype, copy=False)
        return np.concatenate(tables, dtype=dtype, casting="unsafe")  # the type is known to fit

    def take(self, tables: Sequence[Array], rows: Indices) -> Array:
        return take_from_parts(tables, rows, self._held_dtype())

    def _held_dtype(self) -> np.dtype[Any]:
        dtype = _file_dtype(self.type)
        return np.dtype(object) if dtype.kind in "SU" else dtype

    def weigh(self, table: Array) -> int:
        return weigh(table)

    def dump(self, table: Array) -> Array:
        return table

    def load(self, dumped: Array) -> Array:
        return dumped

    @contextlib.contextmanager
    def writing(self, file: IO[bytes], rows: int) -> Iterator[Callable[[Array], None]]:
        assert self.type is not None
        dtype, (shape,) = _file_dtype(self.type), map(_shape, self.type.fields)
        header = np.lib.format.header_data_from_array_1_0(np.empty(0, dtype))
        piece = max(1, _PIECE_BYTES // max(1, dtype.itemsize * math.prod(shape)))
        written = 0

        def write(table: Array) -> None:
            nonlocal written
            for first in range(0, len(table), piece):
                fixed = np.ascontiguousarray(table[first : first + piece], dtype)
                file.write(fixed.reshape(-1).view(np.uint8).data)
            written += len(table)

        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *shape)})
        yield write
        if written != rows:
            file.seek(0)  # numpy leaves room in a header for any number of rows
            np.lib.format.write_array_header_1_0(file, header | {"shape": (written, *shape)})


def _read_nested(name: str, column: Any) -> tuple[Array, ColumnType, tuple[int, ...]]:
    """Lists within lists, or an array of objects: the values, their type, and the shape."""
    is_array = isinstance(column, np.ndarray)
    values, shape = (
        (column.ravel().tolist(), column.shape) if is_array else (column, (len(column),))
    )
    while (types := set(map(type, values))) and types <= {list, tuple, Rows}:
        if len(lengths := set(map(len, values))) > 1:
            break
        values, shape = list(itertools.chain.from_iterable(values)), (*shape, *lengths)
    if types == {np.ndarray} and not any(value.ndim for value in values):
        values = [value[()] for value in values]
        types = set(map(type, values))
    is_text = types in ({str}, {bytes})
    if not is_text and not all(
        issubclass(each, int | float | complex | np.generic) for each in types
    ):
        raise TypeError(_ONE_ARRAY.format(name))
    if is_text and any(value[-1:] in ("\0", b"\0") for value in values):
        raise ValueError(
            f"A value of {name} ends in NUL, which a .npy file would cut off. Write Parquet."
        )
    try:
        return (*read_values(values, types), shape)
    except TypeError as error:
        raise TypeError(f"A .npy file cannot hold {name}: {error}.") from None


def _shape(field: str) -> tuple[int, ...]:
    return tuple(map(int, field.split()[1:]))


def _file_dtype(row_type: ColumnType | None) -> np.dtype[Any]:
    assert row_type is not None
    (values,) = row_type.fields.values()
    if (kind := values.kind) in ("str", "bytes"):
        return np.dtype(f"{'U' if kind == 'str' else 'S'}{max(values.high, 1)}")
    return dtype_of(kind or "<f8")
