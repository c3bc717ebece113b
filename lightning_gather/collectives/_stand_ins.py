"""What a rank passes to a collective in a stand-in step, whose batch must count for nothing."""

from typing import Any

import numpy as np
from torch import Tensor

from lightning_gather._tree import Rows, map_columns, map_tensors


def without_rows(data: Any, root: str, dim: int = 0, concat: bool = True) -> Any:
    """``data`` as a rank with no samples would pass it.

    Where the result has an entry for each rank, a value that has no rows must stay.
    """

    def empty(_: str, column: Any) -> Any:
        if isinstance(column, list | tuple):
            return Rows() if isinstance(column, Rows) else column[:0]
        if isinstance(column, Tensor | np.ndarray) and column.ndim:
            along = dim % column.ndim if concat else 0
            return column[(slice(None),) * along + (slice(0),)]
        return None if concat else column

    return map_columns(empty, data, root)


def graph_links(data: Any, root: str) -> tuple[Tensor, ...]:
    """An empty view of each tensor in ``data`` that needs a gradient.

    Through these the tensors get zeros, so that DDP sees all parameters take part.
    """
    tensors: list[Tensor] = []
    map_tensors(tensors.append, data, root)
    return tuple(tensor[None][:0] for tensor in tensors if tensor.requires_grad)
