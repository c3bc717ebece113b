"""One process's order: by position or by id, with each sample once."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_gather._tree import Indices, copy_ids, first_of_each_id

PADDING = np.iinfo(np.int64).max  # as a position, it loses to any real row of the same id

UNKNOWN_ORDER = (
    "the loader's order cannot be known, so the outputs are in rank order and may hold repeated "
    "samples. Return an id for each sample and pass id_key"
)
_TEXT_TYPES = "str", "bytes"
_BUILT_IN: tuple[Any, ...] = bool, int, float, complex, bytes


def in_order(keys: NDArray[Any], positions: NDArray[np.int64]) -> Indices:
    """The row of each key that one process would have met first, sorted by key."""
    by_position = np.argsort(positions, kind="stable")
    return by_position[first_of_each_id(keys[by_position], "id_key")]


def read_ids(ids: Any, name: str) -> NDArray[Any]:
    """One step's ids. Text is held as objects, so that one long id does not widen all others."""
    array = copy_ids(ids, name)
    if array.dtype.kind not in "OSUT":
        return array
    return np.fromiter(map(plain_value, array.tolist()), object, len(array))


def plain_value(value: Any) -> Any:
    """The built-in value behind a numpy number, or behind a subclass such as an enum."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.number | np.bool_):
        return value.item()
    return next((kind(value) for kind in _BUILT_IN if isinstance(value, kind)), value)


def id_type(ids: NDArray[Any]) -> str | None:
    """``"str"``, ``"bytes"`` or the name of a dtype. None for no ids."""
    if not len(ids):
        return None
    return type(ids[0]).__name__ if type(ids[0]) in (str, bytes) else ids.dtype.name


def common_id_type(types: Iterable[str | None]) -> str | None:
    """The type that holds the ids of all these exactly. Numpy would round int64 with uint64."""
    known = sorted(set(filter(None, types)))
    return functools.reduce(_widen, known) if known else None


def as_id_type(ids: NDArray[Any], kind: str | None) -> NDArray[Any]:
    return ids if kind is None or kind in _TEXT_TYPES else ids.astype(kind, copy=False)


def _widen(first: str, second: str) -> str:
    if first in _TEXT_TYPES or second in _TEXT_TYPES:
        raise TypeError(
            f"id_key must hold ids of one sortable type, but some are {first} and others {second}."
        )
    return (
        np.promote_types(first, second).name
        if np.dtype(first).kind == np.dtype(second).kind
        else "object"
    )
