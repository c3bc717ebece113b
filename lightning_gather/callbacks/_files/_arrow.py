"""Plain columns as Arrow arrays, and those in a wider type, with every value kept as it is."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_gather._tree import Indices, Rows
from lightning_gather.callbacks._files._columns import take_from_parts
from lightning_gather.callbacks._files._types import (
    Array,
    ColumnType,
    dtype_of,
    find_missing,
    read_array,
    read_values,
)

Encoded = tuple[pa.Array, ColumnType]
_TEXT = {"str": pa.string(), "bytes": pa.binary()}


def encode(column: Any) -> Encoded:
    """An array of shape (n, a, b) becomes n lists of a lists of b values, each of a fixed size."""
    if not isinstance(column, np.ndarray):
        return _ragged(list(column))
    if 0 in column.shape[1:]:  # a list of fixed size cannot be empty
        return _ragged(list(column))
    values, kind = _flat(column.reshape(-1))
    for size in reversed(column.shape[1:]):
        values, kind = pa.FixedSizeListArray.from_arrays(values, size), kind.list_of(kind, size)
    return values, kind


def arrow_type(column: ColumnType, in_file: bool = False) -> pa.DataType:
    """Raise ``TypeError`` if there is none. In a file, a struct with no fields is null."""
    if (kind := column.kind) == "list":
        return pa.list_(arrow_type(column.fields[""], in_file), column.width or -1)
    if kind == "struct" and (column.fields or not in_file):
        return pa.struct({name: arrow_type(each, in_file) for name, each in column.fields.items()})
    if kind in (None, "struct"):
        return pa.null()
    if kind in _TEXT:
        return _TEXT[kind]
    if dtype_of(kind).kind == "c":
        raise TypeError("it is complex")
    # Many readers of Parquet lack float16.
    return pa.float32() if kind == "<f2" else pa.from_numpy_dtype(dtype_of(kind))


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    """``target`` is the Arrow type of a ``ColumnType`` that includes the array's."""
    if array.type == target:
        return array
    is_number = pa.types.is_floating(target) or pa.types.is_integer(target)
    is_all_nan = pa.types.is_floating(array.type) and not is_number
    if is_all_nan or pa.null() in (array.type, target):
        return pa.nulls(len(array), target)
    if not target.num_fields:
        return array.cast(target)
    missing = array.is_null() if array.null_count else None
    if pa.types.is_struct(target):
        own = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        fields = [cast(own.get(each.name, pa.nulls(len(array))), each.type) for each in target]
        return pa.StructArray.from_arrays(fields, fields=list(target), mask=missing)
    values = cast(array.flatten(), target.value_type)
    if pa.types.is_fixed_size_list(target):
        return pa.FixedSizeListArray.from_arrays(values, target.list_size)
    if pa.types.is_fixed_size_list(array.type):
        return _lists([array.type.list_size] * len(array), values)
    return _lists(array.value_lengths().fill_null(0).to_numpy(), values, missing)


def take(column: pa.ChunkedArray, rows: Indices) -> pa.Array | pa.ChunkedArray:
    """Arrow would copy an embedding one number at a time, where numpy copies it whole."""
    parts, shape = column.chunks, []
    while pa.types.is_fixed_size_list(parts[0].type):  # these are never missing
        shape.append(parts[0].type.list_size)
        parts = [part.flatten() for part in parts]
    is_number = pa.types.is_floating(parts[0].type) or pa.types.is_integer(parts[0].type)
    if not is_number or any(part.null_count for part in parts):
        return column.take(rows)
    arrays = [part.to_numpy().reshape(-1, *shape) for part in parts]
    values = pa.array(take_from_parts(arrays, rows, arrays[0].dtype).reshape(-1))
    for size in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def _ragged(items: list[Any]) -> Encoded:
    """Items of any sizes: arrays and lists become lists, and dicts become structs."""
    if np.ndarray in set(map(type, items)):
        items = [_unwrap(item) for item in items]
    items, types = find_missing(items)
    present = [item for item in items if item is not None] if type(None) in types else items
    types.discard(type(None))
    if types == {np.ndarray}:
        values, kind = _arrays(present)
    elif types and types <= {list, tuple, Rows, np.ndarray}:
        values, kind = _ragged(list(itertools.chain.from_iterable(present)))
        values, kind = _lists(list(map(len, present)), values), kind.list_of(kind)
    elif types == {dict}:
        values, kind = _structs(present)
    else:
        flat, kind = read_values(present, types)
        values = _to_arrow(flat, kind)
    if len(present) < len(items):
        is_missing = np.array([item is None for item in items])
        values = values.take(pa.array(np.cumsum(~is_missing) - 1, mask=is_missing))
    return values, kind


def _unwrap(item: Any) -> Any:
    if not isinstance(item, np.ndarray) or item.ndim:
        return item
    return item.item() if item.dtype.kind in "SU" else item[()]


def _structs(rows: list[dict[str, Any]]) -> Encoded:
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    if not names:
        return pa.array(rows, pa.struct([])), ColumnType(("struct",))
    arrays, types = zip(*(_ragged([row.get(name) for row in rows]) for name in names), strict=True)
    fields = dict(zip(names, types, strict=True))
    return pa.StructArray.from_arrays(arrays, names), ColumnType(("struct",), fields=fields)


def _arrays(arrays: list[Array]) -> Encoded:
    shaped = [array for array in arrays if array.shape != (0,)]  # torch.empty(0) fits any type
    if not shaped:
        return _lists([0] * len(arrays), pa.nulls(0)), ColumnType.list_of(ColumnType())
    ndim = shaped[0].ndim
    if any(array.ndim != ndim for array in shaped):
        raise ValueError("its items differ in their number of dimensions")
    stretches = itertools.groupby(shaped, lambda array: array.dtype)
    parts = [_flat(np.concatenate([each.ravel() for each in alike])) for _, alike in stretches]
    kind = parts[0][1]
    for _, other in parts[1:]:
        kind = kind.merge(other)
    values = pa.concat_arrays([cast(part, arrow_type(kind)) for part, _ in parts])
    shapes = np.array([(0,) * ndim if array.shape == (0,) else array.shape for array in arrays])
    for dim in reversed(range(ndim)):
        values = _lists(shapes[:, dim].repeat(shapes[:, :dim].prod(1)), values)
        kind = kind.list_of(kind)
    return values, kind


def _lists(lengths: Any, values: pa.Array, missing: pa.Array | None = None) -> pa.Array:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=missing)


def _flat(array: Array) -> Encoded:
    if array.dtype.hasobject:
        return _ragged(array.tolist())
    array, kind = read_array(array)
    return _to_arrow(array, kind), kind


def _to_arrow(array: Array, kind: ColumnType) -> pa.Array:
    if (target := arrow_type(kind)) == pa.null():
        return pa.nulls(len(array))
    return pa.array(array.astype(np.float32) if array.dtype == np.float16 else array, target)
