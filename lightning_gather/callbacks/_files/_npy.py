"""One array in numpy's own file format."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lightning_gather._errors import shorten
from lightning_gather._tree import Indices, Rows

Array = NDArray[Any]


class Npy:
    def encode(self, columns: dict[str, Any]) -> Array:
        if len(columns) != 1:
            raise ValueError(
                f"A .npy file holds one array, but the step returned {shorten(list(columns))}. "
                "Choose one with keys=, or write a .parquet file."
            )
        ((name, column),) = columns.items()
        if isinstance(column, np.ndarray) and not column.dtype.hasobject:
            return column
        if not isinstance(column, Rows):
            values = np.array(column, dtype=object)
            array = np.array(values.tolist())
            # numpy would turn numbers into text, to put them beside strings.
            is_mixed = array.dtype.kind in "SU" and not all(
                isinstance(value, str | bytes) for value in values.flat
            )
            if not (is_mixed or array.dtype.hasobject):
                return array
        raise TypeError(
            f"A .npy file holds either numbers or strings, in one shape, but {name} is a Rows or "
            "holds other values. Write a .parquet file."
        )

    def widen(self, empty: Array | None, table: Array) -> Array:
        dtype = table.dtype
        if empty is not None:
            is_text = empty.dtype.kind == dtype.kind and dtype.kind in "SU"
            if empty.shape[1:] != table.shape[1:] or not (is_text or empty.dtype == dtype):
                raise ValueError(
                    "All rows of a .npy file must be alike, but some are "
                    f"{empty.dtype} of shape {empty.shape[1:]} and others {dtype} of shape "
                    f"{table.shape[1:]}. Make them so, or write a .parquet file."
                )
            dtype = np.promote_types(empty.dtype, dtype)
        return np.empty((0, *table.shape[1:]), dtype)

    def concat(self, tables: Sequence[Array]) -> Array:
        return np.concatenate(tables)

    def take(self, table: Array, rows: Indices) -> Array:
        return table[rows]

    def dump(self, table: Array) -> Array:
        return table

    def load(self, dumped: Array) -> Array:
        return dumped

    @contextlib.contextmanager
    def writing(self, file: IO[bytes], empty: Array) -> Iterator[Callable[[Array], None]]:
        rows = 0

        def write(table: Array) -> None:
            nonlocal rows
            file.write(np.ascontiguousarray(table, empty.dtype).reshape(-1).view(np.uint8).data)
            rows += len(table)

        header = np.lib.format.header_data_from_array_1_0(empty)
        np.lib.format.write_array_header_1_0(file, header)
        yield write
        file.seek(0)  # numpy leaves room in a header for any number of rows
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *empty.shape[1:])})
