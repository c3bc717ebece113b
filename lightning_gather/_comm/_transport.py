"""Moves and sums tensors whose sizes the ranks have already agreed on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from lightning_gather._comm import _fused, _pairwise
from lightning_gather._comm._channels import Channel, PendingSum, ReduceOp, Topology
from lightning_gather._tree import in_chunks


class _Algorithms(Protocol):
    """What the functions of these names below need of a backend, on the channel's device."""

    def gather_headers(self, channel: Channel, own: bytearray) -> bytes: ...

    def exchange_blocks(
        self,
        channel: Channel,
        sources: Sequence[Tensor],
        sinks: Sequence[Sequence[Tensor]],
        dst: int | None,
        is_chunk: bool,
    ) -> None: ...

    def reduce_scatter(
        self, channel: Channel, flat: Tensor, sizes: Sequence[int], async_op: bool
    ) -> PendingSum: ...

    def all_reduce(self, channel: Channel, flat: Tensor, op: ReduceOp) -> Tensor: ...


def _algorithms(channel: Channel) -> _Algorithms:
    return _pairwise if channel.pairwise else _fused


@contextlib.contextmanager
def communicating(call: str) -> Iterator[None]:
    """Name the call in a failure of the backend."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RuntimeError(
            f"{call}: the exchange with the other ranks failed. A rank has died, or did not make "
            f"this call within the group's timeout. The backend said: {error}"
        ) from error


def gather_headers(channel: Channel, own: bytearray) -> bytes:
    """Every rank's ``own``, which has one size on all, end to end."""
    return _algorithms(channel).gather_headers(channel, own)


def exchange_blocks(
    channel: Channel,
    sources: Sequence[Tensor],
    sinks: Sequence[Sequence[Tensor]],
    dst: int | None = None,
    chunk_bytes: int | None = None,
) -> None:
    """Fill ``sinks[rank]`` from each rank's ``sources``, this rank's too.

    With ``dst`` only that member receives. The others read just the sizes of their sinks.
    """
    exchange = _algorithms(channel).exchange_blocks
    if chunk_bytes is None:
        if any(sinks):
            exchange(channel, sources, sinks, dst, False)
        return
    for source_chunk, *sink_chunks in in_chunks((sources, *sinks), chunk_bytes // len(sinks)):
        exchange(channel, source_chunk, sink_chunks, dst, True)


def reduce_scatter(
    comm: Topology, flat: Tensor, sizes: Sequence[int], async_op: bool = False
) -> PendingSum:
    """Sum ``flat`` over the ranks, and give each its own stretch, of ``sizes[rank]`` elements."""
    if comm.size == 1 or not any(sizes):
        return PendingSum(None, lambda: flat)
    if flat.is_complex():  # NCCL sums only real numbers
        reals = torch.view_as_real(flat.resolve_conj()).reshape(-1)
        pending = reduce_scatter(comm, reals, [2 * size for size in sizes], async_op)
        return pending.then(lambda total: torch.complex(total[0::2], total[1::2]))
    channel = comm.channel_for(flat.device.type)
    staged, device = flat.to(channel.device).contiguous(), flat.device
    pending = _algorithms(channel).reduce_scatter(channel, staged, sizes, async_op)
    return pending.then(lambda total: total.to(device))


def all_reduce(comm: Topology, flat: Tensor, op: ReduceOp = "sum") -> Tensor:
    """``flat`` reduced over the ranks. All get the same bits."""
    if comm.size == 1:
        return flat
    channel = comm.channel_for(flat.device.type)
    staged = flat.to(channel.device).contiguous()
    return _algorithms(channel).all_reduce(channel, staged, op).to(flat.device)
