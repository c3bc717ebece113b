"""What the metrics that search embeddings share: their shards, their mean over queries, a plot."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather._precision import accumulation_dtype
from lightning_gather._search import SearchResult, Shard, check_widths, describe_shards
from lightning_gather._similarity import Tokens, to_device
from lightning_gather.metrics._gather_metric import GatherMetric
from lightning_gather.metrics._sync import NoDataError, call_name, fetched_alone


def without_gaps(embeddings: Tensor) -> Tensor:
    """A copy of a view such as ``states[:, 0]``, which would keep every token's state alive."""
    has_gaps = embeddings.ndim == 2 and embeddings.stride(0) > embeddings.shape[1]
    return embeddings.clone(memory_format=torch.contiguous_format) if has_gaps else embeddings


def to_store(side: Tensor | Tokens) -> Tensor | dict[str, Tensor]:
    """Texts are stored as plain data, which a checkpoint and a gather can hold."""
    if isinstance(side, Tensor):
        return without_gaps(side)
    real = side.take(torch.arange(len(side), device="cpu"))
    return {"tokens": real.values, "lengths": to_device(real.lengths, real.device)}


def _own_chunks(state: Any, rank: int, ranks: int) -> list[Any]:
    """A state's items, or this rank's share of a state that has been joined."""
    items = state if isinstance(state, list) else [state]
    chunks = [Tokens(x["tokens"], x["lengths"]) if isinstance(x, dict) else x for x in items]
    if isinstance(state, dict):
        return [
            chunks[0].take(torch.arange(len(chunks[0]), device="cpu").tensor_split(ranks)[rank])
        ]
    return [state.tensor_split(ranks)[rank]] if isinstance(state, Tensor) else chunks


class SearchMetric(GatherMetric):
    """A mean over queries that each search a corpus. The embeddings stay on their ranks.

    A subclass names their states as ``embeddings=`` beside its bases. A class below that one gets
    them whole if it has a ``compute`` of its own, which may read them.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init_subclass__(cls, embeddings: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if "compute" in vars(base))
        cls._sharded_state_names = embeddings or vars(owner).get("_sharded_state_names", ())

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

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        synced = super()._wrap_compute(compute)

        @functools.wraps(compute)
        def compute_on_shards(*args: Any, **kwargs: Any) -> Any:
            with fetched_alone(self):
                return synced(*args, **kwargs)

        return compute_on_shards if self._sharded_state_names else synced

    def _describe_shards(self, call: str, *names: str) -> tuple[list[Shard], torch.device]:
        """The states of these names, and the device to search them on."""
        comm = self._synced_comm
        chunks = {name: _own_chunks(getattr(self, name), comm.rank, comm.size) for name in names}
        return describe_shards(comm, call, chunks, self.device)

    def _check_sides(self, sides: dict[str, Shard]) -> None:
        """Raise unless the queries and the corpus have rows, of one width."""
        call = call_name(self)
        empty = [name for name, side in sides.items() if not len(side)]
        if len(empty) == len(sides):
            raise NoDataError(f"{call}: there is no data, as every update had zero rows.")
        if empty:
            raise NoDataError(
                f"{call}: there are no {empty[0]}. For a batch that cannot be scored alone, "
                "call update and not the metric itself."
            )
        check_widths(call, sides)

    def _mean_over_queries(
        self,
        call: str,
        sides: tuple[Shard, Shard],
        blocks: Iterable[SearchResult],
        total_of: Callable[[SearchResult], Tensor],
        size: int,
    ) -> Tensor:
        """The means of ``size`` measures, given their float64 sums over a block of queries."""
        comm, (queries, documents) = self._synced_comm, sides
        total = torch.zeros(1, size, dtype=torch.float64, device="cpu")
        if queries.spoiled_ranks or documents.spoiled_ranks:
            total.fill_(math.nan)
        else:
            for block in blocks:
                with comm.preparing(call):
                    total += total_of(block)
            total = comm.all_gather(call, total)
        dtype = accumulation_dtype(queries.dtype, documents.dtype)
        return (total.sum(0) / len(queries)).to(dtype).to(queries.device)
