"""A column for each output in a Parquet file. Only this module imports pyarrow."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lightning_gather._tree import Indices, Rows, flatten_node

_ROW_GROUP_BYTES = 2**22  # small, so that one is written while the next is fetched
_REFUSALS = pa.ArrowException, OverflowError, TypeError, ValueError


class Parquet:
    def encode(self, columns: dict[str, Any]) -> pa.Table:
        arrays = []
        for name, column in columns.items():
            try:
                arrays.append(_ragged(column) if isinstance(column, Rows) else _regular(column))
            except _REFUSALS as error:
                raise TypeError(
                    f"Parquet cannot hold the column {name!r}: {error}. Convert it to real "
                    "numbers or strings of one type, or leave it out with keys=."
                ) from error
        return pa.Table.from_arrays(arrays, list(columns))

    def widen(self, empty: pa.Table | None, table: pa.Table) -> pa.Table:
        if empty is None:
            return table.schema.empty_table()
        if empty.schema == table.schema:
            return empty
        try:
            schemas = [empty.schema, table.schema]
            return pa.unify_schemas(schemas, promote_options="permissive").empty_table()
        except pa.ArrowException as error:
            raise TypeError(f"A column must keep its type from batch to batch. {error}.") from error

    def concat(self, tables: Sequence[pa.Table]) -> pa.Table:
        try:
            return pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowTypeError:  # pyarrow 14 cannot cast lists of a fixed size to other lists
            schemas = [table.schema for table in tables]
            schema = pa.unify_schemas(schemas, promote_options="permissive")
            return pa.concat_tables(
                table if table.schema == schema else pa.Table.from_pylist(table.to_pylist(), schema)
                for table in tables
            )

    def take(self, table: pa.Table, rows: Indices) -> pa.Table:
        return table.take(rows)

    def dump(self, table: pa.Table) -> NDArray[np.uint8]:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table.combine_chunks())
        return np.frombuffer(sink.getvalue(), np.uint8)

    def load(self, dumped: NDArray[np.uint8]) -> pa.Table:
        return pa.ipc.open_stream(pa.py_buffer(dumped)).read_all()

    @contextlib.contextmanager
    def writing(self, file: IO[bytes], empty: pa.Table) -> Iterator[Callable[[pa.Table], None]]:
        # Packing floats gains next to nothing, and makes the write eight times as slow.
        packed = [
            path
            for field in empty.schema
            for path, kind in _leaves(field.name, field.type)
            if not pa.types.is_floating(kind)
        ]
        writer = pq.ParquetWriter(
            file,
            empty.schema,
            compression=dict.fromkeys(packed, "snappy"),
            use_dictionary=packed,
            write_statistics=empty.schema.names,  # of the columns that are not nested
        )
        group: list[pa.Table] = []
        group_bytes = 0

        def flush() -> None:
            nonlocal group_bytes
            if group:
                writer.write_table(self.concat([empty, *group]))
            group.clear()
            group_bytes = 0

        def write(table: pa.Table) -> None:
            nonlocal group_bytes
            group.append(table)
            group_bytes += table.nbytes
            if group_bytes >= _ROW_GROUP_BYTES:
                flush()

        try:
            yield write
            flush()
            writer.close()
        finally:
            with contextlib.suppress(OSError, pa.ArrowException):  # the first error says more
                writer.close()


def _regular(column: Any) -> pa.Array:
    """An array of shape (n, a, b) becomes n lists of a lists of b values."""
    if not isinstance(column, np.ndarray):
        return pa.array(column)
    if 0 in column.shape[1:]:  # a list of fixed size cannot be empty
        return _ragged(list(column))
    values = _flat(column)
    for size in reversed(column.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def _ragged(items: Sequence[Any]) -> pa.Array:
    """Items of any sizes: arrays and lists become lists, and dicts become structs."""
    present = [item for item in items if item is not None]
    missing = pa.array([item is None for item in items]) if len(present) < len(items) else None
    if present and all(isinstance(item, np.ndarray) for item in present):
        values = _arrays(present)
        if missing is None:
            return values
        slots = np.cumsum([item is not None for item in items]) - 1
        return values.take(pa.array(slots, mask=missing.to_numpy(zero_copy_only=False)))
    branches = [flatten_node(item) for item in items]
    if present and sum(bool(branch and branch.keys) for branch in branches) == len(present):
        rows = [
            dict(zip(b.keys, b.children, strict=True)) if b and b.keys else {} for b in branches
        ]
        keys = list(dict.fromkeys(key for row in rows for key in row))
        fields = [_ragged([row.get(key) for row in rows]) for key in keys]
        return pa.StructArray.from_arrays(fields, list(map(str, keys)), mask=missing)
    if present and all(isinstance(item, list | tuple) for item in present):
        values = _ragged([value for item in present for value in item])
        return _lists([len(item or ()) for item in items], values, missing)
    return pa.array(items)


def _arrays(arrays: list[NDArray[Any]]) -> pa.Array:
    shaped = [array for array in arrays if array.shape != (0,)]  # torch.empty(0) fits any type
    if not shaped:
        return _lists([0] * len(arrays), pa.nulls(0))
    ndim = shaped[0].ndim
    if any(array.ndim != ndim for array in (shaped if ndim else arrays)):
        raise ValueError("its items differ in their number of dimensions")
    values = _flat(np.concatenate([array.ravel() for array in shaped]))
    shapes = np.array([(0,) * ndim if array.shape == (0,) else array.shape for array in arrays])
    for dim in reversed(range(ndim)):
        values = _lists(shapes[:, dim].repeat(shapes[:, :dim].prod(1)), values)
    return values


def _lists(lengths: Any, values: pa.Array, missing: pa.Array | None = None) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=missing)


def _flat(array: NDArray[Any]) -> pa.Array:
    if array.dtype == np.float16:  # many readers of Parquet lack it
        array = array.astype(np.float32)
    if array.dtype.kind == "c":
        raise TypeError("it is complex")
    return pa.array(array.ravel())


def _leaves(path: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """The physical columns behind a field, by the names that Parquet's options take."""
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(f"{path}.{field.name}", field.type)
    elif kind.num_fields:  # a list of any kind
        yield from _leaves(f"{path}.list.element", kind.value_type)
    else:
        yield path, kind
