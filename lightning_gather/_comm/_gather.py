"""One gather from end to end: plan, allocate, send, assemble."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_gather._comm._autograd import attach_backward
from lightning_gather._comm._channels import Channel, Topology
from lightning_gather._comm._failures import communicating, peers_waiting
from lightning_gather._comm._handshake import exchange_metadata, short_name
from lightning_gather._comm._planning import GatherOptions, Planned, output_device, plan_call
from lightning_gather._comm._transport import exchange_blocks
from lightning_gather._tree import Assembly, Leaf, assemble_flat, block_bytes, unfuse, wrap_bytes

# From this size, the ranks make sure that each has room for the result before they send. One more
# header then costs next to nothing, unless it has to go through the accelerator.
CONFIRMED_BYTES = 2**26
_ONE_BYTE = wrap_bytes(bytearray(1))

_Sinks = Sequence[Sequence[Tensor | None]]  # by rank and by that rank's leaf


def gather_tree(comm: Topology, call: str, data: Any, options: GatherOptions) -> Any:
    """Every rank of ``comm`` must call this."""
    planned = plan_call(comm, call, data, options)
    plan, payloads = planned.plan, planned.handshake.payloads
    if plan.spans is not None and plan.nbytes == sum(map(len, payloads)):  # it all came in headers
        return (
            assemble_flat(plan, payloads) if options.dst in (None, comm.ranks[comm.rank]) else None
        )
    return fetch(comm, short_name(call), planned, options)


def fetch(comm: Topology, call: str, planned: Planned, options: GatherOptions) -> Any:
    """The rest of a gather whose ranks have shaken hands."""
    plan, blocks = planned.plan, planned.blocks
    dst = None if options.dst is None else comm.ranks.index(options.dst)
    assembly = _allocate(comm, call, planned, options, receives=dst in (None, comm.rank))
    if assembly is None:
        sizes = [[_placeholder(leaf) for leaf in leaves] for leaves in plan.leaves]
        _send(comm, call, planned, sizes, dst)
        return None
    if comm.size == 1:
        assembly.fill(0, blocks)
    else:
        _send(comm, call, planned, assembly.sinks, dst)
    if planned.records_grad:
        number, inputs = planned.handshake.sequence_number, [*blocks, *options.unused]
        attach_backward(comm, call, number, assembly, inputs, planned.chunk_bytes)
    return assembly.finish(options.allow_pickle)


def _allocate(
    comm: Topology, call: str, planned: Planned, options: GatherOptions, receives: bool
) -> Assembly | None:
    device_of = functools.partial(output_device, comm, planned.blocks)
    is_confirmed = planned.plan.nbytes >= CONFIRMED_BYTES and comm.host is not None
    assembly = None
    try:
        if receives:
            assembly = Assembly(planned.plan, device_of, options.pad_value)
    except Exception as error:
        if is_confirmed:
            exchange_metadata(comm, f"{call}(allocation)", failure=error)
        with peers_waiting(comm, call):
            raise
    if is_confirmed:
        exchange_metadata(comm, f"{call}(allocation)")
    return assembly


def _send(comm: Topology, call: str, planned: Planned, sinks: _Sinks, dst: int | None) -> None:
    """Fill the sinks: from the headers, and then with one exchange on each channel."""
    plan, payloads = planned.plan, planned.handshake.payloads
    ridden: list[Tensor] = []
    by_channel: dict[Channel, list[list[Tensor]]] = {}
    sources: dict[Channel, list[Tensor]] = {}
    for rank, (leaves, payload) in enumerate(zip(plan.leaves, payloads, strict=True)):
        for position, (leaf, sink) in enumerate(zip(leaves, sinks[rank], strict=True)):
            if sink is None:
                continue
            if payload and leaf.device == "cpu":
                ridden.append(sink)
                continue
            channel = comm.channel_for(leaf.device)
            if channel not in by_channel:
                by_channel[channel], sources[channel] = [[] for _ in payloads], []
            by_channel[channel][rank].append(sink)
            if rank == comm.rank:
                block = planned.blocks[position]
                sources[channel].append(block.detach() if block.requires_grad else block)
    for channel, by_rank in by_channel.items():
        with communicating(comm, call):
            exchange_blocks(channel, sources[channel], by_rank, dst, planned.chunk_bytes)
    if ridden and dst in (None, comm.rank):
        unfuse(wrap_bytes(bytearray().join(payloads)), ridden)


def _placeholder(leaf: Leaf) -> Tensor | None:
    """The size of a sink without its memory."""
    size = block_bytes(leaf)
    return _ONE_BYTE.expand(size) if size else None
