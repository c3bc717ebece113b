"""gloo's algorithms: messages between pairs of ranks, which beat its own rings. No padding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gather._comm import _fused
from lightning_gather._comm._channels import Channel, PendingSum, ReduceOp
from lightning_gather._tree import count_bytes, fuse, is_flat, unfuse, wrap_bytes

# Up to this many bytes sent, one all-to-all beats a message to each peer, for all its copies.
_ONE_CALL_BYTES = 2**21
# From this size a tensor is a message of its own: that costs less than copying it twice.
_OWN_MESSAGE_BYTES = 2**17
# Up to this many bytes received, a sum is a gather and a local sum, not a ring.
_GATHERED_SUM_BYTES = 2**19
# Up to this many ranks, a small gather is one step with a message to every peer.
_ONE_STEP_RANKS = 16
_DOUBLING_TAG = 0x4C470000  # away from the tags of the user's own sends
_FIRST_BLOCK_TAG = _DOUBLING_TAG + 1
_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}


class _Mailbox:
    """Buffers that serve one small exchange after another.

    New tensors would cost a sixth of the exchange, as gloo's thread takes the GIL to free them.
    """

    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):
            self.sent = torch.empty(size, dtype=torch.uint8, device="cpu")
            self.received = torch.empty_like(self.sent)
        self.sent_bytes, self.received_bytes = self.sent.numpy().data, self.received.numpy().data


_idle_mailboxes: dict[int, _Mailbox] = {}


def gather_headers(channel: Channel, own: bytearray) -> bytes:
    if len(channel.ranks) > _ONE_STEP_RANKS:
        return _gather_by_doubling(channel, wrap_bytes(own)).numpy().tobytes()
    copies = own * len(channel.ranks)
    # Taken out while in use, so that no other thread gets it, nor any call after a failure.
    mailbox = _idle_mailboxes.pop(len(copies), None) or _Mailbox(len(copies))
    mailbox.sent_bytes[:] = copies
    dist.all_to_all_single(mailbox.received, mailbox.sent, group=channel.group)
    headers = bytes(mailbox.received_bytes)
    _idle_mailboxes[len(copies)] = mailbox
    return headers


def exchange_blocks(
    channel: Channel,
    sources: Sequence[Tensor],
    sinks: Sequence[Sequence[Tensor]],
    dst: int | None,
    is_chunk: bool,
) -> None:
    """A large block that is contiguous in the result lands straight in it."""
    if dst is None:
        sizes = [count_bytes(each) for each in sinks]
        if max(sizes) * (len(sizes) - 1) <= _ONE_CALL_BYTES:
            return _exchange_in_one_call(channel, fuse(sources, channel.device), sinks, sizes)
    return _exchange_messages(channel, sources, sinks, dst, is_chunk)


def reduce_scatter(
    channel: Channel, flat: Tensor, sizes: Sequence[int], async_op: bool
) -> PendingSum:
    """gloo's reduce-scatter would send as much as an all-reduce."""
    size, own = len(sizes), sizes[channel.rank]
    terms = flat.new_empty(size, own)
    work = dist.all_to_all_single(
        terms.view(-1), flat, [own] * size, list(sizes), channel.group, async_op
    )
    return PendingSum(work, lambda: terms.sum(0))


def all_reduce(channel: Channel, flat: Tensor, op: ReduceOp) -> Tensor:
    if flat.nbytes * len(channel.ranks) > _GATHERED_SUM_BYTES:
        return _fused.all_reduce(channel, flat, op)
    return _REDUCTIONS[op](all_gather_flat(channel, flat), 0)


def _exchange_in_one_call(
    channel: Channel, own: Tensor, sinks: Sequence[Sequence[Tensor]], sizes: list[int]
) -> None:
    peers = [peer for peer in range(len(sinks)) if peer != channel.rank]
    theirs = [sink for peer in peers for sink in sinks[peer]]
    expected, sent = list(sizes), [own.numel()] * len(sizes)
    expected[channel.rank] = sent[channel.rank] = 0
    is_direct = is_flat(theirs)
    received = theirs[0] if is_direct else own.new_empty(sum(expected))
    copies = own if len(peers) == 1 else own.repeat(len(peers))
    work: Any = dist.all_to_all_single(received, copies, expected, sent, channel.group, True)
    unfuse(own, sinks[channel.rank])
    work.wait()
    if not is_direct:
        unfuse(received, theirs)


def _exchange_messages(
    channel: Channel,
    sources: Sequence[Tensor],
    sinks: Sequence[Sequence[Tensor]],
    dst: int | None,
    is_chunk: bool,
) -> None:
    def messages(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        # The two ends of a chunk may see it as different numbers of views.
        return list(filter(None, [tensors] if is_chunk else _by_size(tensors)))

    peers = [peer for peer in range(len(sinks)) if peer != channel.rank]
    receives = dst in (None, channel.rank)
    pending: list[Any] = []
    staged = []
    for peer in peers if receives else ():
        for tag, message in enumerate(messages(sinks[peer]), _FIRST_BLOCK_TAG):
            buffer = message[0]
            if not is_flat(message):
                buffer = torch.empty(count_bytes(message), dtype=torch.uint8, device=channel.device)
                staged.append((buffer, message))
            pending.append(dist.irecv(buffer, channel.ranks[peer], channel.group, tag))
    sent = [fuse(message, channel.device) for message in messages(sources)]
    receivers = [channel.ranks[peer] for peer in peers if dst in (None, peer)]
    for tag, buffer in enumerate(sent, _FIRST_BLOCK_TAG):
        pending += [dist.isend(buffer, rank, channel.group, tag) for rank in receivers]
    if receives:  # while the messages are under way
        for buffer, message in zip(sent, messages(sinks[channel.rank]), strict=True):
            unfuse(buffer, message)
    for work in pending:
        work.wait()
    for buffer, message in staged:
        unfuse(buffer, message)


def all_gather_flat(channel: Channel, flat: Tensor) -> Tensor:
    size = len(channel.ranks)
    if size > _ONE_STEP_RANKS:
        return _gather_by_doubling(channel, flat)
    gathered = flat.new_empty(size * len(flat))
    dist.all_to_all_single(gathered, torch.cat([flat] * size), group=channel.group)
    return gathered.view(size, len(flat))


def _gather_by_doubling(channel: Channel, flat: Tensor) -> Tensor:
    """Bruck's gather: log2(W) steps of one message each, where a ring takes W."""
    rank, ranks, group = channel.rank, channel.ranks, channel.group
    size = len(ranks)
    rows = flat.new_empty(size, len(flat))  # row k is that of the member k places ahead
    rows[0] = flat
    held = 1
    while held < size and len(flat):
        count = min(held, size - held)
        ahead, behind = ranks[(rank + held) % size], ranks[(rank - held) % size]
        pending: list[Any] = [
            dist.irecv(rows[held : held + count], ahead, group, _DOUBLING_TAG),
            dist.isend(rows[:count], behind, group, _DOUBLING_TAG),
        ]
        for work in pending:
            work.wait()
        held += count
    return rows.roll(rank, 0)


def _by_size(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    small = [tensor for tensor in tensors if tensor.nbytes < _OWN_MESSAGE_BYTES]
    return [small, *([tensor] for tensor in tensors if tensor.nbytes >= _OWN_MESSAGE_BYTES)]
