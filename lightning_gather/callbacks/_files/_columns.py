"""A step's outputs as the columns of a table, whatever the file's format."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_gather._errors import shorten
from lightning_gather._tree import Indices, Rows, flatten_node, num_rows
from lightning_gather.callbacks._collecting import plain_value

Columns: TypeAlias = dict[str, Any]  # arrays and lists, of one length
OBJECT_BYTES = 2**8  # what an array or a container weighs beside its values
_UNNAMED = "prediction"
_BUILT_IN = frozenset({str, bytes, bool, int, float, complex, type(None)})
_NUMPY_FLOATS = torch.float16, torch.float32, torch.float64


def to_plain(value: Any) -> Any:
    """With no class but numpy's, the built-in ones and ``Rows``, and with strings for keys.

    Floats that numpy lacks, such as bfloat16, become float32, which holds them exactly.
    """
    if isinstance(value, Tensor):
        is_foreign = value.dtype not in _NUMPY_FLOATS and value.is_floating_point()
        return (value.float() if is_foreign else value).numpy(force=True)
    if type(value) in _BUILT_IN or isinstance(value, np.number | np.bool_):
        return value
    if isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            return np.asarray(value)
        plain = np.fromiter(map(to_plain, value.ravel().tolist()), object, value.size)
        return plain.reshape(value.shape)
    if type(value) in (list, tuple) and _BUILT_IN.issuperset(map(type, value)):
        return value
    branch = flatten_node(value)
    if branch is not None and branch.keys is not None:
        names = [str(plain_value(key)) for key in branch.keys]
        if len(set(names)) < len(names):
            raise ValueError(f"The keys {list(branch.keys)} would not all differ as names.")
        return dict(zip(names, map(to_plain, branch.children), strict=True))
    for container in Rows, list, tuple:
        if isinstance(value, container):
            return container(map(to_plain, value))
    return plain_value(value)


def named_columns(outputs: Any, ids: NDArray[Any] | None) -> tuple[Columns, int]:
    """The columns of plain outputs, and their rows. A value with no rows stands in each row."""
    columns: Columns = {}
    sizes = {} if ids is None else {"id_key's column": len(ids)}
    for name, column in _flatten(outputs, None):
        if name in columns:
            raise ValueError(f"Two outputs would both be the column {name!r}. Rename one.")
        columns[name] = column
        if (size := num_rows(column)) is not None:
            sizes[name] = size
    if len(set(sizes.values())) > 1:
        found = ", ".join(shorten([f"{size} in {name}" for name, size in sizes.items()]))
        raise ValueError(
            f"A step's outputs must have equal numbers of rows, but there are {found}. Return one "
            "row for each sample (a Rows, if sizes differ), or leave some out with keys=."
        )
    rows = next(iter(sizes.values()), 1)
    for name in columns.keys() - sizes.keys():
        value = columns[name]
        columns[name] = value.repeat(rows) if isinstance(value, np.ndarray) else [value] * rows
    return columns, rows


def join_alike(steps: Sequence[Columns]) -> Iterator[Columns]:
    """Join each stretch of steps whose columns agree in their names, dtypes and shapes."""
    for _, stretch in itertools.groupby(steps, _form):
        alike = list(stretch)
        yield {name: _join([step[name] for step in alike]) for name in alike[0]}


def take_from_parts(parts: Sequence[NDArray[Any]], rows: Indices, dtype: Any) -> NDArray[Any]:
    """``np.concatenate(parts)[rows]`` with one copy, for ``rows`` that names none twice."""
    ends = list(itertools.accumulate(map(len, parts)))
    places = np.full(ends[-1], len(rows))  # the rows that are left out go to a spare one
    places[rows] = np.arange(len(rows))
    taken = np.empty((len(rows) + 1, *parts[0].shape[1:]), dtype)
    for part, end in zip(parts, ends, strict=True):
        taken[places[end - len(part) : end]] = part
    return taken[:-1]


def weigh(value: Any) -> int:
    """About the memory that a plain value takes, in bytes."""
    if isinstance(value, np.ndarray):
        return weigh(value.ravel().tolist()) if value.dtype.hasobject else value.nbytes
    if isinstance(value, dict):
        return sum(map(weigh, value.values())) + OBJECT_BYTES * len(value)
    if not isinstance(value, list | tuple):
        return sys.getsizeof(value)
    if (types := set(map(type, value))) <= {int, float}:
        return 32 * len(value)
    if types <= _BUILT_IN:
        return sum(map(sys.getsizeof, value))
    return sum(map(weigh, value)) + OBJECT_BYTES * len(value)


def _flatten(value: Any, name: str | None) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _flatten(child, key if name is None else f"{name}.{key}")
    elif name is None:
        yield from _flatten(value, _UNNAMED)
    elif isinstance(value, list | tuple) and not isinstance(value, Rows) and flatten_node(value):
        for index, child in enumerate(value):
            yield from _flatten(child, f"{name}.{index}")
    elif value is not None:
        yield name, value


def _form(columns: Columns) -> list[tuple[Any, ...]]:
    return [
        (name, column.dtype, column.shape[1:]) if isinstance(column, np.ndarray) else (name,)
        for name, column in columns.items()
    ]


def _join(parts: list[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts) if len(parts) > 1 else parts[0]
    return list(itertools.chain.from_iterable(parts))
