"""What the metrics that search embeddings share: their checks, their share of work, their plot."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gather._precision import accumulation_dtype
from lightning_gather.metrics._gather_metric import GatherMetric
from lightning_gather.metrics._sync import NoDataError, call_name

# Bounds the memory for the best k of each query. Each block normalises the corpus anew.
_BLOCK_QUERIES = 8192


class SearchMetric(GatherMetric):
    """A mean over queries that each search a corpus. Every rank scores its share of them."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(self, **kwargs: Any) -> None:
        if kwargs.get("id_state") is not None:
            raise ValueError(f"{type(self).__name__} takes no id_state: its states differ in rows.")
        super().__init__(**kwargs)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a result, or a list of them over steps, as torchmetrics does.

        Args:
            val: What ``compute`` or ``forward`` gave. By default this calls ``compute``, and so
                every rank must call it.
            ax: A matplotlib axis to draw on.

        Returns:
            The figure and the axis.
        """
        return self._plot(val, ax)

    def _check_sides(self, **sides: Any) -> None:
        """Raise unless the joined queries and corpus have rows, of one width."""
        call = call_name(self)
        empty = [name for name, side in sides.items() if not len(side)]
        if len(empty) == len(sides):
            raise NoDataError(f"{call}: there is no data, as every update had zero rows.")
        if empty:
            raise NoDataError(
                f"{call}: there are no {empty[0]}. For a batch that cannot be scored alone, "
                "call update and not the metric itself."
            )
        if len({side.shape[1] for side in sides.values()}) > 1:
            widths = " but ".join(f"{name} have width {x.shape[1]}" for name, x in sides.items())
            raise ValueError(f"{call}: {widths}.")

    def _mean_over_queries(
        self,
        settings: str,
        queries: Tensor,
        corpus: Tensor,
        measures: int,
        total_of: Callable[[slice], Tensor],
    ) -> Tensor:
        """The mean of each measure, given their float64 sums over any stretch of the queries."""
        comm = self._synced_comm
        first, last = (len(queries) * rank // comm.size for rank in (comm.rank, comm.rank + 1))

        def own_total() -> Tensor:
            total = torch.zeros(1, measures, dtype=torch.float64, device="cpu")
            # Unlike `isfinite` on the whole, the extremes take no memory.
            if not all(x.isfinite() for side in (queries, corpus) for x in side.aminmax()):
                return total.fill_(math.nan)
            for start in range(first, last, _BLOCK_QUERIES):
                total += total_of(slice(start, min(start + _BLOCK_QUERIES, last)))
            return total

        call = f"{call_name(self)}({settings})"
        with comm.preparing(call):
            total = own_total()
        totals = comm.all_gather(call, total)
        dtype = accumulation_dtype(queries.dtype, corpus.dtype)
        return (totals.sum(0) / len(queries)).to(dtype).to(queries.device)


def check_embeddings(embeddings: Any, name: str) -> None:
    if not isinstance(embeddings, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got a {type(embeddings).__name__}.")
    if embeddings.is_complex():
        raise TypeError(f"{name} must be real, but got {embeddings.dtype}.")
    if embeddings.shape != (0,) and (embeddings.ndim != 2 or not embeddings.shape[1]):
        raise ValueError(
            f"{name} must have the shape (rows, width), but got {tuple(embeddings.shape)}."
        )


def is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0
