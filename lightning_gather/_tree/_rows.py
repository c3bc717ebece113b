"""Row-wise work on gathered data: counting and selecting."""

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
