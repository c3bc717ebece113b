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
    is_flat_on,
    unfuse,
    wrap_bytes,
)

# About what a link carries in the time that one more collective takes to start.
_FREE_PADDING_BYTES = 2**20


def gather_headers(channel: Channel, own: bytearray) -> bytes:
    return _gather_equal(channel, wrap_bytes(own).to(channel.device)).cpu().numpy().tobytes()


def exchange_blocks(
    channel: Channel,
    sources: Sequence[Tensor],
    sinks: Sequence[Sequence[Tensor]],
    dst: int | None,
    is_chunk: bool,
) -> None:
    own, sizes = fuse(sources, channel.device), [count_bytes(each) for each in sinks]
    if dst is not None:
        _send_to_one(channel, own, sinks, sizes, dst)
    elif _are_whole_rows(sizes) and (result := _adjoining(channel.device, sinks)) is not None:
        _all_gather(result, own, group=channel.group)
    elif _is_worth_padding(sizes):
        _gather_padded(channel, own, sinks, sizes)
    else:
        _broadcast_in_turn(channel, own, sinks, sizes)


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


def _adjoining(device: torch.device, sinks: Sequence[Sequence[Tensor]]) -> Tensor | None:
    """The sinks as one tensor that the backend can write into.

    Ranks may differ in this, since they make the same collective either way.
    """
    every_sink = [sink for each in sinks for sink in each]
    return as_one(every_sink) if every_sink[0].device == device else None


def _gather_equal(channel: Channel, flat: Tensor) -> Tensor:
    gathered = flat.new_empty(len(channel.ranks) * len(flat))
    _all_gather(gathered, flat, group=channel.group)
    return gathered


def _gather_padded(
    channel: Channel, own: Tensor, sinks: Sequence[Sequence[Tensor]], sizes: list[int]
) -> None:
    width = -(-max(sizes) // ALIGNMENT) * ALIGNMENT  # NCCL is slower on unaligned rows
    if len(own) < width:
        own = torch.nn.functional.pad(own, (0, width - len(own)))
    gaps = [width - size for size in sizes]
    discards = own.new_empty(sum(gaps)).split_with_sizes(gaps)
    rows = zip(sinks, discards, strict=True)
    every_sink = [sink for each, discard in rows for sink in (*each, discard) if sink.nbytes]
    unfuse(_gather_equal(channel, own), every_sink)


def _broadcast_in_turn(
    channel: Channel, own: Tensor, sinks: Sequence[Sequence[Tensor]], sizes: list[int]
) -> None:
    for rank, (each, size) in enumerate(zip(sinks, sizes, strict=True)):
        if size:
            is_direct = rank != channel.rank and is_flat_on(channel.device, each)
            buffer = own if rank == channel.rank else each[0] if is_direct else own.new_empty(size)
            dist.broadcast(buffer, channel.ranks[rank], channel.group)
            if not is_direct:
                unfuse(buffer, each)


def _send_to_one(
    channel: Channel, own: Tensor, sinks: Sequence[Sequence[Tensor]], sizes: list[int], dst: int
) -> None:
    """An all-to-all in which only ``dst`` is sent anything, since a gather cannot be uneven."""
    sent = [len(own) if rank == dst else 0 for rank in range(len(sizes))]
    expected = sizes if dst == channel.rank else [0] * len(sizes)
    result = _adjoining(channel.device, sinks) if dst == channel.rank else None
    received = own.new_empty(sum(expected)) if result is None else result
    dist.all_to_all_single(received, own, expected, sent, group=channel.group)
    if dst == channel.rank and result is None:
        unfuse(received, [sink for each in sinks for sink in each])


def _renamed(name: str, older_name: str) -> Callable[..., object]:
    """torch 2.13 renamed two collectives, and warns on their older names."""

    def call(*args: Any, **kwargs: Any) -> object:
        return (getattr(dist, name, None) or getattr(dist, older_name))(*args, **kwargs)

    return call


_all_gather = _renamed("all_gather_single", "all_gather_into_tensor")
_reduce_scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
