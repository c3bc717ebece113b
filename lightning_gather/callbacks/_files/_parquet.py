"""A column for each output in a Parquet file. Only this module and ``_arrow`` import pyarrow."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lightning_gather._tree import Indices
from lightning_gather.callbacks._files._arrow import arrow_type, cast, encode, take
from lightning_gather.callbacks._files._columns import Columns
from lightning_gather.callbacks._files._formats import Format
from lightning_gather.callbacks._files._types import ColumnType

_ROW_GROUP_BYTES = 2**22  # small, so that one is written while the next is fetched
# Some readers number the groups in 16 bits, and all must read a footer that grows with them.
_MOST_ROW_GROUPS = 2**13
_VALUES_AT_ONCE = 2**16  # a quarter faster than pyarrow's 1,024


class Parquet(Format):
    _schema: pa.Schema  # of the type

    def encode(self, columns: Columns) -> pa.Table:
        arrays, types = {}, {}
        for name, column in columns.items():
            with _naming(name):
                arrays[name], types[name] = encode(column)
        self.widen(ColumnType(("struct",), fields=types))
        return pa.Table.from_arrays(list(arrays.values()), list(arrays))

    def _check(self, row_type: ColumnType) -> None:
        self._schema = _schema_of(row_type)

    def concat(self, tables: Sequence[pa.Table]) -> pa.Table:
        return pa.concat_tables([_cast(table, self._schema) for table in tables])

    def take(self, tables: Sequence[pa.Table], rows: Indices) -> pa.Table:
        columns = [take(column, rows) for column in self.concat(tables).columns]
        return pa.Table.from_arrays(columns, schema=self._schema)

    def weigh(self, table: pa.Table) -> int:
        return table.nbytes

    def dump(self, table: pa.Table) -> NDArray[np.uint8]:
        def write_to(sink: pa.NativeFile) -> None:
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table)

        write_to(counter := pa.MockOutputStream())  # a buffer that grows would be copied again
        dumped = np.empty(counter.size(), np.uint8)
        write_to(pa.FixedSizeBufferWriter(pa.py_buffer(dumped)))
        return dumped

    def load(self, dumped: NDArray[np.uint8]) -> pa.Table:
        return pa.ipc.open_stream(pa.py_buffer(dumped)).read_all()

    @contextlib.contextmanager
    def writing(self, file: IO[bytes], rows: int) -> Iterator[Callable[[pa.Table], None]]:
        assert self.type is not None
        schema = _schema_of(self.type, in_file=True)
        # Packing floats gains next to nothing, and makes the write eight times as slow.
        packed = [
            path
            for field in schema
            for path, kind in _leaves(field.name, field.type)
            if not pa.types.is_floating(kind)
        ]
        writer = pq.ParquetWriter(
            file,
            schema,
            compression=dict.fromkeys(packed, "snappy"),
            use_dictionary=packed,
            write_statistics=schema.names,  # of the columns that are not nested
            write_batch_size=_VALUES_AT_ONCE,
        )
        group: list[pa.Table] = []
        group_bytes = group_rows = 0

        def flush() -> None:
            nonlocal group_bytes, group_rows
            if group_rows:
                writer.write_table(pa.concat_tables(group), row_group_size=group_rows)
            group.clear()
            group_bytes = group_rows = 0

        def write(table: pa.Table) -> None:
            nonlocal group_bytes, group_rows
            group.append(_cast(table, schema))
            group_bytes, group_rows = group_bytes + table.nbytes, group_rows + len(table)
            if group_bytes >= _ROW_GROUP_BYTES and group_rows * _MOST_ROW_GROUPS >= rows:
                flush()

        try:
            yield write
            flush()
            writer.close()
        finally:
            with contextlib.suppress(OSError, pa.ArrowException):  # the first error says more
                writer.close()


@contextlib.contextmanager
def _naming(column: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise TypeError(
            f"Parquet cannot hold the column {column!r}: {error}. A column must keep its type from "
            "row to row: convert it to real numbers or strings, or leave it out with keys=."
        ) from error


def _schema_of(row_type: ColumnType, in_file: bool = False) -> pa.Schema:
    types = {}
    for name, column in row_type.fields.items():
        with _naming(name):
            types[name] = arrow_type(column, in_file)
    return pa.schema(types)


def _cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    columns = [
        pa.chunked_array([cast(part, field.type) for part in table[field.name].chunks], field.type)
        if field.name in table.schema.names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _leaves(path: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """The physical columns behind a field, by the names that Parquet's options take."""
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(f"{path}.{field.name}", field.type)
    elif kind.num_fields:  # a list of any kind
        yield from _leaves(f"{path}.list.element", kind.value_type)
    else:
        yield path, kind
