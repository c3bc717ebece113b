"""A step's outputs as the columns of a table, whatever the file's format."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_gather._errors import shorten
from lightning_gather._tree import Rows, check_depth, flatten_node, num_rows, tree_map
from lightning_gather.callbacks._collecting._ordering import to_numpy

Columns: TypeAlias = dict[str, Any]  # arrays, lists of plain values and Rows, of one length
_UNNAMED = "prediction"
OBJECT_BYTES = 2**8  # what a tensor or an array weighs beside its values


def named_columns(outputs: Any, ids: NDArray[Any] | None) -> tuple[Columns, int]:
    """The columns and their number of rows. A value with no rows stands in each row."""
    columns: Columns = {}
    sizes = {} if ids is None else {"id_key's column": len(ids)}
    for name, column in _flatten(outputs, []):
        if name in columns:
            raise ValueError(f"Two outputs would both be the column {name!r}. Rename one.")
        is_rows = isinstance(column, Rows)
        columns[name] = tree_map(_convert, column, name) if is_rows else _convert(column)
        if (size := num_rows(columns[name])) is not None:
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


def first_rows(columns: Columns, rows: int) -> Columns:
    return {
        name: Rows(column[:rows]) if isinstance(column, Rows) else column[:rows]
        for name, column in columns.items()
    }


def join_alike(steps: Sequence[Columns]) -> Iterator[Columns]:
    """Join each stretch of steps whose columns agree in their names, types and shapes."""
    for _, stretch in itertools.groupby(steps, _layout):
        alike = list(stretch)
        yield {name: _join([step[name] for step in alike]) for name in alike[0]}


def weigh(value: Any) -> int:
    """About the memory that it takes, in bytes."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, np.ndarray):
        return weigh(value.tolist()) if value.dtype.hasobject else value.nbytes
    if type(value) is dict:
        return sum(map(weigh, value.values())) + OBJECT_BYTES * len(value)
    if (branch := flatten_node(value)) is not None:
        return sum(map(weigh, branch.children)) + OBJECT_BYTES * len(branch.children)
    return sum(map(sys.getsizeof, value)) if isinstance(value, list) else sys.getsizeof(value)


def _flatten(value: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
    branch = None if isinstance(value, Rows) else flatten_node(value)
    if not names and (branch is None or branch.keys is None):
        names = [_UNNAMED]
    if branch is not None:
        check_depth(len(names), ".".join(names))
        keys = range(len(branch.children)) if branch.keys is None else branch.keys
        for key, child in zip(keys, branch.children, strict=True):
            yield from _flatten(child, [*names, str(key)])
    elif value is not None:
        yield ".".join(names), value


def _convert(leaf: Any) -> Any:
    if isinstance(leaf, Tensor | np.ndarray):
        return to_numpy(leaf)
    return list(leaf) if isinstance(leaf, tuple) else leaf


def _layout(columns: Columns) -> list[tuple[Any, ...]]:
    return [
        (name, column.dtype.str, column.shape[1:])
        if isinstance(column, np.ndarray)
        else (name, type(column), type(column[0]))
        for name, column in columns.items()
    ]


def _join(parts: list[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts) if len(parts) > 1 else parts[0]
    return type(parts[0])(itertools.chain.from_iterable(parts))
