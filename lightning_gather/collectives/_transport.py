"""Moves and sums tensors whose sizes the ranks have already agreed on."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gather.collectives._bytes import (
    as_bytes,
    count_bytes,
    fuse,
    split_into_chunks,
    unfuse,
)
from lightning_gather.collectives._routing import Channel, Route

# From this size a tensor is a message of its own: that costs less than copying it twice.
_OWN_MESSAGE_BYTES = 2**17
# Up to this many bytes received, a sum on gloo is one step to every peer, not a ring.
_ONE_STEP_SUM_BYTES = 2**19
_FIRST_TAG = 0x4C470000  # away from the tags of the user's own sends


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


def gather_equal(channel: Channel, flat: Tensor) -> Tensor:
    """Every rank's ``flat``, which has one size on all, as the rows of a matrix."""
    size = len(channel.ranks)
    flat = flat.to(channel.device)
    gathered = flat.new_empty(size * len(flat))
    if channel.pairwise:  # one step, where gloo's own gather is a ring of `size` steps
        dist.all_to_all_single(gathered, torch.cat([flat] * size), group=channel.group)
    else:
        _renamed("all_gather_single", "all_gather_into_tensor")(gathered, flat, channel.group)
    return gathered.view(size, len(flat))


def exchange_blocks(
    channel: Channel,
    blocks: Sequence[Sequence[Tensor]],
    dst: int | None = None,
    chunk_bytes: int | None = None,
) -> None:
    """Send ``blocks[channel.rank]``, and fill ``blocks[peer]`` with what each peer sends.

    With ``dst`` only that member receives. The others read just the shapes of their peers' blocks.
    """
    limit = None if chunk_bytes is None else max(1, chunk_bytes // len(blocks))
    exchange = _exchange_pairwise if channel.pairwise else _exchange_padded
    chunks = [split_into_chunks(tensors, limit) for tensors in blocks]
    for chunk_by_rank in itertools.zip_longest(*chunks, fillvalue=()):
        if any(chunk_by_rank):
            exchange(channel, chunk_by_rank, dst)


def sum_to_owners(route: Route, flat: Tensor, sizes: Sequence[int]) -> Tensor:
    """Sum ``flat`` over the ranks, and give each its own stretch, of ``sizes[rank]`` elements."""
    if route.size == 1 or not any(sizes):
        return flat
    channel = route.channel_for(flat.device.type)
    staged = flat.to(channel.device).contiguous()
    own = sizes[channel.rank]
    if channel.pairwise:
        shares = staged.new_empty(route.size, own)
        dist.all_to_all_single(
            shares.view(-1), staged, [own] * route.size, list(sizes), group=channel.group
        )
        return shares.sum(0).to(flat.device)
    if min(sizes) < max(sizes):
        staged = torch.nn.utils.rnn.pad_sequence(list(staged.split(list(sizes))), batch_first=True)
    total = staged.new_empty(max(sizes))
    _renamed("reduce_scatter_single", "reduce_scatter_tensor")(
        total, staged.view(-1), group=channel.group
    )
    return total[:own].to(flat.device)


def reduce_everywhere(route: Route, flat: Tensor, *, maximum: bool = False) -> Tensor:
    """The sum, or the maximum, of ``flat`` over the ranks. All get the same bits."""
    if route.size == 1:
        return flat
    channel = route.channel_for(flat.device.type)
    if channel.pairwise and flat.nbytes * route.size <= _ONE_STEP_SUM_BYTES:
        every = gather_equal(channel, flat)
        return (every.amax(0) if maximum else every.sum(0)).to(flat.device)
    # all_reduce works in place, and corrupts a strided view.
    total = flat.to(channel.device, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, channel.group)
    return total.to(flat.device)


def _exchange_pairwise(
    channel: Channel, blocks: Sequence[Sequence[Tensor]], dst: int | None
) -> None:
    """Nothing is padded, and a large contiguous block lands straight in the result."""
    peers = [peer for peer in range(len(blocks)) if peer != channel.rank]
    pending, staged = [], []
    for peer in peers if dst in (None, channel.rank) else ():
        for tag, sinks in enumerate(_messages(blocks[peer]), _FIRST_TAG):
            if len(sinks) == 1 and sinks[0].is_contiguous() and sinks[0].device == channel.device:
                buffer = as_bytes(sinks[0])
            else:
                buffer = torch.empty(count_bytes(sinks), dtype=torch.uint8, device=channel.device)
                staged.append((buffer, sinks))
            pending.append(dist.irecv(buffer, channel.ranks[peer], channel.group, tag))
    receivers = [peer for peer in peers if dst in (None, peer)]
    for tag, sources in enumerate(_messages(blocks[channel.rank]) if receivers else (), _FIRST_TAG):
        buffer = fuse(sources, channel.device)
        pending += [dist.isend(buffer, channel.ranks[p], channel.group, tag) for p in receivers]
    for work in pending:
        assert work is not None
        work.wait()
    for buffer, sinks in staged:
        unfuse(buffer, sinks)


def _messages(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    small = [tensor for tensor in tensors if tensor.nbytes < _OWN_MESSAGE_BYTES]
    large = [[tensor] for tensor in tensors if tensor.nbytes >= _OWN_MESSAGE_BYTES]
    return [small, *large] if small else large


def _exchange_padded(channel: Channel, blocks: Sequence[Sequence[Tensor]], dst: int | None) -> None:
    """One collective over one fused buffer, padded to the largest rank."""
    sizes = [count_bytes(tensors) for tensors in blocks]
    width = -(-max(sizes) // 16) * 16  # each rank's row starts aligned for any dtype
    own = fuse(blocks[channel.rank], channel.device)
    if len(own) < width:
        own = torch.nn.functional.pad(own, (0, width - len(own)))
    rows: Sequence[Tensor] = ()
    if dst is None:
        rows = gather_equal(channel, own).unbind()
    else:
        if dst == channel.rank:
            rows = own.new_empty(len(blocks), width).unbind()
        dist.gather(own, list(rows) or None, channel.ranks[dst], channel.group)
    for peer, row in enumerate(rows):
        if peer != channel.rank and sizes[peer]:
            unfuse(row[: sizes[peer]], blocks[peer])


def _renamed(name: str, older_name: str) -> Callable[..., object]:
    """torch 2.13 renamed two collectives, and warns on their older names."""
    return getattr(dist, name, None) or getattr(dist, older_name)
