"""The object through which every part communicates."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gather._comm import _sums, _transport
from lightning_gather._comm._channels import ReduceOp, Topology
from lightning_gather._comm._failures import communicating
from lightning_gather._comm._gather import gather_tree
from lightning_gather._comm._handshake import exchange_metadata
from lightning_gather._comm._planning import GatherOptions
from lightning_gather._comm._reductions import mean_of_rows, reduce_tree


@dataclass(frozen=True)
class CommContext(Topology):
    """A set of ranks and their collectives. Every one of the ranks must make each call.

    A method that takes ``call`` is checked: it begins with one exchange of headers, and all ranks
    raise if they are in different calls. ``call`` is a name, followed in brackets by the options
    that must agree. The other methods rely on sizes that an earlier call has settled.
    """

    def handshake(
        self, call: str, metadata: Any = None, failure: Exception | None = None
    ) -> list[Any]:
        """Each rank's ``metadata``, which is any JSON. All ranks raise if one has a ``failure``."""
        by_rank = exchange_metadata(self, call, json.dumps(metadata).encode(), failure=failure)
        return json.loads(b"[" + b",".join(by_rank.metadata) + b"]")

    @contextlib.contextmanager
    def raise_together(self, call: str) -> Iterator[None]:
        """Raise on every rank if the block raises on any. The block must not communicate."""
        with self.preparing(call):
            yield
        self.handshake(call)

    def preparing(self, call: str) -> contextlib.AbstractContextManager[None]:
        """Around the local work before a checked call: a failure goes out in place of that call.

        So all ranks raise it, at no cost while nothing fails. The block must not communicate.
        """
        return _Preparing(self, call)

    def all_gather(self, call: str, data: Any, **options: Any) -> Any:
        """Nested ``data`` of all ranks, in rank order. ``GatherOptions`` lists the options."""
        return gather_tree(self, call, data, GatherOptions(**options))

    def gather(self, call: str, data: Any, *, dst: int, **options: Any) -> Any:
        """As ``all_gather``, on the global rank ``dst`` alone. The others get None."""
        return gather_tree(self, call, data, GatherOptions(dst=dst, **options))

    def reduce_tree(self, call: str, data: Any, op: ReduceOp = "sum", **options: Any) -> Any:
        """Nested ``data`` reduced element by element. A rank that lacks a leaf adds nothing."""
        return reduce_tree(self, call, data, op, GatherOptions(**options))

    def mean_of_rows(
        self, call: str, rows: Tensor | None, weights: Tensor | None = None, **options: Any
    ) -> Tensor:
        """The mean along dim 0 of all ranks' ``rows``, or 0 if there are none."""
        return mean_of_rows(self, call, rows, weights, GatherOptions(**options))

    def all_gather_flat(self, flat: Tensor) -> Tensor:
        """Each rank's ``flat``, which has one size on all, as a row of a matrix."""
        with communicating(self, "all_gather"):
            return _transport.all_gather_flat(self, flat)

    def all_to_all(
        self, rows: Tensor, send_sizes: Sequence[int], recv_sizes: Sequence[int]
    ) -> Tensor:
        """Send each rank its stretch of ``rows``, and return those that came, in rank order."""
        with communicating(self, "all_to_all"):
            return _transport.all_to_all(self, rows, send_sizes, recv_sizes)

    def all_reduce(self, flat: Tensor, op: ReduceOp = "sum") -> Tensor:
        """``flat`` reduced over the ranks. All get the same bits, and one rank its own tensor."""
        with communicating(self, "all_reduce"):
            return _transport.all_reduce(self, flat, op)

    def reduce_scatter(self, flat: Tensor, sizes: Sequence[int], *, async_op: bool = False) -> Any:
        """Sum ``flat`` over the ranks, and give each its own stretch, of ``sizes[rank]`` elements.

        With ``async_op`` the result comes from ``.wait()``, and ``flat`` must not change till then.
        """
        with communicating(self, "reduce_scatter"):
            pending = _transport.reduce_scatter(self, flat, sizes, async_op)
            return pending if async_op else pending.wait()

    def reduce_scatter_with_totals(
        self, flat: Tensor, sizes: Sequence[int], totals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """``reduce_scatter(flat)`` and ``all_reduce(totals)``, in one exchange if small."""
        with communicating(self, "reduce_scatter"):
            return _sums.reduce_scatter_with_totals(self, flat, sizes, totals)


class _Preparing:
    """A class, since a generator would cost a twentieth of a small gather."""

    def __init__(self, comm: CommContext, call: str) -> None:
        self._comm, self._call = comm, call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and self._comm.size > 1:
            self._comm.handshake(self._call, failure=error)
