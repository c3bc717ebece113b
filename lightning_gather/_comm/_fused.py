"""NCCL's algorithms: collectives over one fused buffer. They run on every other backend too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gather._comm._channels import Channel, PendingSum, ReduceOp
from lightning_gather._tree import (
    ALIGNMENT,
    as_one,
    count_bytes,
    fuse,
    is_flat,
    unfuse,
    wrap_bytes,
)

# About what a link carries in the time that one more collective takes to start.
_FREE_PADDING_BYTES = 2**20


def gather_headers(channel: Channel, own: bytearray) -> bytes:
    return all_gather_flat(channel, channel.stage(wrap_bytes(own))).cpu().numpy().tobytes()


def exchange_blocks(
    channel: Channel,
    sources: Sequence[Tensor],
    sinks: Sequence[Sequence[Tensor]],
    dst: int | None,
    is_chunk: bool,
) -> None:
    sizes = [count_bytes(each) for each in sinks]
    if dst is not None:
        own, is_small = (
            fuse(sources, channel.device),
            max(sizes) * len(sizes) <= _FREE_PADDING_BYTES,
        )
        (_gather_to_one if is_small else _send_to_one)(channel, own, sinks, sizes, dst)
    elif _are_whole_rows(sizes) and (result := _adjoining(sinks)) is not None:
        _all_gather(result, fuse(sources, channel.device), group=channel.group)
    elif _is_worth_padding(sizes):
        _gather_padded(channel, sources, sinks, sizes)
    else:
        _broadcast_in_turn(channel, fuse(sources, channel.device), sinks, sizes)


def reduce_scatter(
    channel: Channel, flat: Tensor, sizes: Sequence[int], async_op: bool
) -> PendingSum:
    own, width = sizes[channel.rank], max(sizes)
    if not _is_worth_padding([size * flat.itemsize for size in sizes]):
        start, whole = sum(sizes[: channel.rank]), flat.clone()
        work = dist.all_reduce(whole, dist.ReduceOp.SUM, channel.group, async_op)
        return PendingSum(work, lambda: whole[start : start + own].clone())
    if min(sizes) < width:
        gaps = [width - size for size in sizes]
        padding = flat.new_zeros(sum(gaps)).split_with_sizes(gaps)
        stretches = zip(flat.split_with_sizes(list(sizes)), padding, strict=True)
        flat = torch.cat([piece for pair in stretches for piece in pair])
    total = flat.new_empty(width)
    work = _reduce_scatter(total, flat, group=channel.group, async_op=async_op)
    return PendingSum(work, lambda: total[:own])


def all_reduce(channel: Channel, flat: Tensor, op: ReduceOp) -> Tensor:
    total = flat.clone()
    dist.all_reduce(total, getattr(dist.ReduceOp, op.upper()), channel.group)
    return total


def _is_worth_padding(sizes: Sequence[int]) -> bool:
    """Whether padding to the largest rank at most doubles the bytes, or is small in any case."""
    senders = len(sizes) - sizes.count(0)
    return max(sizes) * len(sizes) <= 2 * sum(sizes) + senders * _FREE_PADDING_BYTES


def _are_whole_rows(sizes: list[int]) -> bool:
    """Whether a padded gather would add no padding."""
    return min(sizes) == max(sizes) and sizes[0] % ALIGNMENT == 0


def _adjoining(sinks: Sequence[Sequence[Tensor]]) -> Tensor | None:
    """The sinks as one tensor that the backend can write into.

    Ranks may differ in this, since they make the same collective either way.
    """
    return as_one([sink for each in sinks for sink in each])


def all_gather_flat(channel: Channel, flat: Tensor) -> Tensor:
    gathered = flat.new_empty(len(channel.ranks) * len(flat))
    _all_gather(gathered, flat, group=channel.group)
    return gathered.view(len(channel.ranks), len(flat))


def _gather_padded(
    channel: Channel, sources: Sequence[Tensor], sinks: Sequence[Sequence[Tensor]], sizes: list[int]
) -> None:
    width = -(-max(sizes) // ALIGNMENT) * ALIGNMENT  # NCCL is slower on unaligned rows
    if gap := width - sizes[channel.rank]:
        sources = [*sources, torch.empty(gap, dtype=torch.uint8, device=channel.device)]
    own = fuse(sources, channel.device)
    _unfuse_rows(all_gather_flat(channel, own).view(-1), sinks, sizes)


def _unfuse_rows(padded: Tensor, sinks: Sequence[Sequence[Tensor]], sizes: list[int]) -> None:
    """Deal out one row of ``padded`` for each rank, less the padding at its end."""
    gaps = [len(padded) // len(sizes) - size for size in sizes]
    rows = zip(sinks, padded.new_empty(sum(gaps)).split_with_sizes(gaps), strict=True)
    unfuse(padded, [sink for each, discard in rows for sink in (*each, discard) if sink.nbytes])


def _broadcast_in_turn(
    channel: Channel, own: Tensor, sinks: Sequence[Sequence[Tensor]], sizes: list[int]
) -> None:
    for rank, (each, size) in enumerate(zip(sinks, sizes, strict=True)):
        if size:
            is_direct = rank != channel.rank and is_flat(each)
            buffer = own if rank == channel.rank else each[0] if is_direct else own.new_empty(size)
            dist.broadcast(buffer, channel.ranks[rank], channel.group)
            if not is_direct:
                unfuse(buffer, each)


def _gather_to_one(
    channel: Channel, own: Tensor, sinks: Sequence[Sequence[Tensor]], sizes: list[int], dst: int
) -> None:
    """Little data: one padded gather costs the host less than a message for each rank."""
    width = max(sizes)
    rows = own.new_empty(len(sizes), width) if dst == channel.rank else None
    padded = torch.nn.functional.pad(own, (0, width - len(own)))
    dist.gather(padded, None if rows is None else list(rows), channel.ranks[dst], channel.group)
    if rows is not None:
        _unfuse_rows(rows.view(-1), sinks, sizes)


def _send_to_one(
    channel: Channel, own: Tensor, sinks: Sequence[Sequence[Tensor]], sizes: list[int], dst: int
) -> None:
    """Not an all-to-all, for which NCCL would connect every pair of ranks.

    An empty rank sends one byte, because all must take part if this is the group's first call.
    """
    if dst != channel.rank:
        message = own if len(own) else own.new_zeros(1)
        _run([dist.P2POp(dist.isend, message, channel.ranks[dst], channel.group)])
        return
    buffers = {
        rank: each[0] if is_flat(each) else own.new_empty(max(size, 1))
        for rank, (each, size) in enumerate(zip(sinks, sizes, strict=True))
        if rank != dst
    }
    group, ranks = channel.group, channel.ranks
    _run([dist.P2POp(dist.irecv, buffer, ranks[rank], group) for rank, buffer in buffers.items()])
    for rank, each in enumerate(sinks):
        if each and (rank == dst or not is_flat(each)):
            unfuse(buffers.get(rank, own), each)


def _run(messages: "list[dist.P2POp]") -> None:
    for work in dist.batch_isend_irecv(messages):
        work.wait()


def _renamed(name: str, older_name: str) -> Callable[..., Any]:
    """torch 2.13 renamed two collectives, and warns on their older names."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return (getattr(dist, name, None) or getattr(dist, older_name))(*args, **kwargs)

    return call


_all_gather = _renamed("all_gather_single", "all_gather_into_tensor")
_reduce_scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
