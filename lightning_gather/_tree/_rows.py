"""Row-wise work on gathered data: counting, selecting, and ordering by id."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.intp]


def num_rows(column: Any) -> int | None:
    """None for a value that has no rows, such as a number or a string."""
    if isinstance(column, Tensor | np.ndarray):
        return len(column) if column.ndim else None
    return len(column) if isinstance(column, list | tuple) else None


def take_rows(column: Any, rows: Indices) -> Any:
    if isinstance(column, np.ndarray):
        return column[rows]
    if not isinstance(column, Tensor):
        return type(column)(column[row] for row in rows.tolist())
    return column[torch.from_numpy(rows).to(column.device)]


def first_of_each_id(ids: Any, name: str) -> Indices:
    """The row at which each id first stands, sorted by id."""
    if isinstance(ids, Tensor):
        ids = ids.cpu().numpy() if ids.dtype != torch.bfloat16 else ids.float().cpu().numpy()
    elif isinstance(ids, list | tuple):
        # As objects, since numpy would round large integers and cut the end off strings.
        ids = np.fromiter(ids, dtype=object, count=len(ids))
    if not isinstance(ids, np.ndarray) or ids.ndim != 1:
        found = f"shape {ids.shape}" if isinstance(ids, np.ndarray) else f"a {type(ids).__name__}"
        raise ValueError(f"{name} must hold one number or string for each row, but got {found}.")
    try:
        return np.unique(ids, return_index=True)[1]
    except TypeError as error:
        raise TypeError(f"{name} must hold ids of one sortable type: {error}.") from None
