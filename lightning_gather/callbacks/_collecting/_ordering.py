"""One process's order: by position or by id, with each sample once."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_gather._tree import PLAIN_TYPES, Indices, first_of_each_id

PADDING = np.iinfo(np.int64).max  # as a position, it loses to any real row of the same id

UNKNOWN_ORDER = (
    "the loader's order cannot be known, so the outputs are in rank order and may hold repeated "
    "samples. Return an id for each sample and pass id_key"
)
_NUMPY_FLOATS = torch.float16, torch.float32, torch.float64


def in_order(keys: NDArray[Any], positions: NDArray[np.int64]) -> Indices:
    """The row of each key that one process would have met first, sorted by key."""
    by_position = np.argsort(positions, kind="stable")
    return by_position[first_of_each_id(keys[by_position], "id_key")]


def copy_ids(ids: Any, name: str) -> NDArray[Any]:
    """One step's ids as an array of their own, once they are known to be fit for sorting."""
    if isinstance(ids, Tensor | np.ndarray):
        ids = to_numpy(ids).copy()
        if ids.ndim == 1 and ids.dtype.kind in "iu":
            return ids
    elif isinstance(ids, list | tuple):
        if not all(isinstance(item, PLAIN_TYPES) for item in ids):
            raise TypeError(f"{name} must be a tensor, an array, or a list of numbers or strings.")
        ids = np.fromiter(ids, dtype=object, count=len(ids))  # numpy would round large integers
    first_of_each_id(ids, name)
    if (ids != ids).any() or (ids.dtype.hasobject and None in ids.tolist()):
        raise ValueError(f"{name} holds NaN or None, which cannot tell samples apart.")
    return ids


def to_numpy(value: Any) -> NDArray[Any]:
    """Floats that numpy lacks, such as bfloat16, become float32, which holds them exactly."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if value.is_floating_point() and value.dtype not in _NUMPY_FLOATS:
        value = value.float()
    return value.numpy(force=True)
