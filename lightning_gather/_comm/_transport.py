"""Moves and sums tensors whose sizes the ranks have already agreed on."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gather._comm import _fused, _pairwise
from lightning_gather._comm._channels import Channel, PendingSum, ReduceOp, Topology
from lightning_gather._tree import as_bytes, count_bytes, fuse, in_chunks, unfuse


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

    def all_gather_flat(self, channel: Channel, flat: Tensor) -> Tensor: ...

    def reduce_scatter(
        self, channel: Channel, flat: Tensor, sizes: Sequence[int], async_op: bool
    ) -> PendingSum: ...

    def all_reduce(self, channel: Channel, flat: Tensor, op: ReduceOp) -> Tensor: ...


def _algorithms(channel: Channel) -> _Algorithms:
    return _pairwise if channel.pairwise else _fused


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
    if chunk_bytes is None:
        if any(sinks):
            _exchange_staged(channel, sources, sinks, dst, False)
        return
    for source_chunk, *sink_chunks in in_chunks((sources, *sinks), chunk_bytes // len(sinks)):
        _exchange_staged(channel, source_chunk, sink_chunks, dst, True)


def _exchange_staged(
    channel: Channel,
    sources: Sequence[Tensor],
    sinks: Sequence[Sequence[Tensor]],
    dst: int | None,
    is_chunk: bool,
) -> None:
    """What lies on another device crosses in one copy each way, since each copy is a host wait."""
    device = channel.device
    sources, sinks = list(sources), [list(each) for each in sinks]
    for other, places in _elsewhere(device, [sources]).items():
        tensors = [own[index] for own, index in places]
        _replace(places, channel.stage(fuse(tensors, other)))
    staged = []
    for other, places in _elsewhere(device, sinks if dst in (None, channel.rank) else []).items():
        tensors = [own[index] for own, index in places]
        buffer = torch.empty(count_bytes(tensors), dtype=torch.uint8, device=device)
        _replace(places, buffer)
        staged.append((buffer, other, tensors))
    _algorithms(channel).exchange_blocks(channel, sources, sinks, dst, is_chunk)
    for buffer, other, tensors in staged:
        unfuse(buffer.to(other), tensors)


_Places = list[tuple[list[Tensor], int]]


def _elsewhere(device: torch.device, lists: Sequence[list[Tensor]]) -> dict[torch.device, _Places]:
    found: dict[torch.device, _Places] = {}
    for own in lists:
        for index, tensor in enumerate(own):
            if tensor.device != device:
                found.setdefault(tensor.device, []).append((own, index))
    return found


def _replace(places: _Places, buffer: Tensor) -> None:
    pieces = buffer.split_with_sizes([own[index].nbytes for own, index in places])
    for (own, index), piece in zip(places, pieces, strict=True):
        own[index] = piece


def all_gather_flat(comm: Topology, flat: Tensor) -> Tensor:
    """Each rank's ``flat``, which has one size on all, as a row."""
    if comm.size == 1:
        return flat[None]
    channel = comm.channel_for(flat.device.type)
    staged = channel.stage(flat).contiguous()
    return _algorithms(channel).all_gather_flat(channel, staged).to(flat.device)


def all_to_all(
    comm: Topology, rows: Tensor, send_sizes: Sequence[int], recv_sizes: Sequence[int]
) -> Tensor:
    """Send each rank its stretch of ``rows``, and return those that came, in rank order."""
    if comm.size == 1:
        return rows
    channel, shape = comm.channel_for(rows.device.type), (sum(recv_sizes), *rows.shape[1:])
    received = rows.new_empty(shape, device=channel.device)
    row_bytes = math.prod(shape[1:]) * rows.itemsize
    expected, sent = ([size * row_bytes for size in each] for each in (recv_sizes, send_sizes))
    own = as_bytes(channel.stage(rows.detach()))
    dist.all_to_all_single(as_bytes(received), own, expected, sent, channel.group)
    return received.to(rows.device)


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
    staged, device = channel.stage(flat).contiguous(), flat.device
    pending = _algorithms(channel).reduce_scatter(channel, staged, sizes, async_op)
    return pending.then(lambda total: total.to(device))


def all_reduce(comm: Topology, flat: Tensor, op: ReduceOp = "sum") -> Tensor:
    """``flat`` reduced over the ranks. All get the same bits."""
    if comm.size == 1:
        return flat
    channel = comm.channel_for(flat.device.type)
    staged = channel.stage(flat).contiguous()
    return _algorithms(channel).all_reduce(channel, staged, op).to(flat.device)
