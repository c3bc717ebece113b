"""One gather from end to end: pack, handshake, plan, send, assemble."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gather._comm._autograd import attach_backward
from lightning_gather._comm._channels import Channel, Topology
from lightning_gather._comm._handshake import Handshake, exchange_metadata, short_name
from lightning_gather._comm._transport import communicating, exchange_blocks
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._tree import (
    Assembly,
    Leaf,
    Naming,
    Output,
    Plan,
    block_bytes,
    decode_schema,
    encode_schema,
    make_plan,
    pack,
    unfuse,
    wrap_bytes,
)

_SETTINGS = struct.Struct("<?Q")  # whether gradients are on, and chunk_bytes or 0
_CACHED_METADATA_BYTES = 2**20  # a large world's, as long as each fits in its header
_INTEGERS = (int, np.integer)
_ONE_BYTE = wrap_bytes(bytearray(1))


class GatherOptions(NamedTuple):
    dim: int = 0
    concat: bool = True
    dst: int | None = None  # a global rank
    chunk_bytes: int | None = None
    pad_value: float | None = None
    allow_pickle: bool = False
    differentiable: bool = False
    root: str = ""  # what errors call the data
    shape_hint: str = ""


def gather_tree(comm: Topology, call: str, data: Any, options: GatherOptions) -> Any:
    """Every rank of ``comm`` must call this."""
    records_grad = options.differentiable and torch.is_grad_enabled()
    try:
        _check_options(comm, options)
        with torch.set_grad_enabled(records_grad):
            schema, originals = pack(data, options.root, options.allow_pickle)
        metadata = _SETTINGS.pack(records_grad, options.chunk_bytes or 0) + encode_schema(schema)
    except Exception as error:
        exchange_metadata(comm, call, failure=error)
        raise
    blocks = [block.detach() if block.requires_grad else block for block in originals]
    sources = [
        block if leaf.has_elements and block.nbytes else None
        for leaf, block in zip(schema.leaves, blocks, strict=True)
    ]
    riding = _on(comm, comm.header_channel, schema.leaves, sources) if comm.size > 1 else []
    agreed = exchange_metadata(comm, call, metadata, riding)

    naming = Naming(short_name(call), options.root, "rank", comm.ranks, options.shape_hint)
    is_small = sum(map(len, agreed.metadata)) <= _CACHED_METADATA_BYTES
    read = _read_metadata_cached if is_small else _read_metadata
    plan, chunk_bytes = read(agreed.metadata, options.dim, options.concat, naming)

    dst = None if options.dst is None else comm.ranks.index(options.dst)
    if dst not in (None, comm.rank):
        placeholders = [[_placeholder(leaf) for leaf in leaves] for leaves in plan.leaves]
        _send(comm, naming.call, plan, agreed, sources, placeholders, dst, chunk_bytes)
        return None
    assembly = Assembly(plan, functools.partial(_output_device, comm, blocks))
    if comm.size == 1:
        assembly.fill(0, blocks)
    else:
        _send(comm, naming.call, plan, agreed, sources, assembly.sinks, dst, chunk_bytes)
    if records_grad:
        attach_backward(comm, naming.call, agreed.sequence_number, assembly, originals, chunk_bytes)
    return assembly.finish(options.allow_pickle)


def check_layout_options(dim: int, chunk_bytes: int | None) -> None:
    if not isinstance(dim, _INTEGERS):
        raise TypeError(f"dim must be an int, but got {dim!r}.")
    if chunk_bytes is not None and not (isinstance(chunk_bytes, _INTEGERS) and chunk_bytes > 0):
        raise ValueError(f"chunk_bytes must be a positive int or None, but got {chunk_bytes!r}.")


def _check_options(comm: Topology, options: GatherOptions) -> None:
    check_layout_options(options.dim, options.chunk_bytes)
    if options.dst is not None and options.dst not in comm.ranks:
        raise ValueError(
            f"dst must be the global rank of one of the group's {comm.size} ranks, "
            f"but got {options.dst!r}."
        )


def _read_metadata(
    by_rank: tuple[bytes, ...], dim: int, concat: bool, naming: Naming
) -> tuple[Plan, int | None]:
    """The plan, and the smallest ``chunk_bytes`` that any rank asked for."""
    # In a large world most ranks say the same.
    schemas = {text: decode_schema(text[_SETTINGS.size :]) for text in set(by_rank)}
    plan = make_plan([schemas[text] for text in by_rank], dim, concat, naming)
    grad_modes, limits = zip(*map(_SETTINGS.unpack_from, by_rank), strict=True)
    if not all(grad_modes) and any(output.leaf.requires_grad for output in plan.outputs):
        modes = ("enabled" if mode else "disabled" for mode in grad_modes)
        raise GatherMismatchError(
            f"{naming.call}: gradients are {contrast(zip(naming.numbers, modes, strict=True))}. "
            "Every rank must join the backward pass; detach the data if there will be none."
        )
    return plan, min(filter(None, limits), default=None)


# A training loop sends the same shapes step after step.
_read_metadata_cached = functools.lru_cache(maxsize=32)(_read_metadata)


def _send(
    comm: Topology,
    call: str,
    plan: Plan,
    agreed: Handshake,
    sources: Sequence[Tensor | None],
    sinks: Sequence[Sequence[Tensor | None]],
    dst: int | None,
    chunk_bytes: int | None,
) -> None:
    """Fill the sinks, with one exchange on each channel that still has data to carry."""
    for channel in filter(None, (comm.host, comm.accelerator)):
        by_rank = [_on(comm, channel, *each) for each in zip(plan.leaves, sinks, strict=True)]
        if channel is comm.header_channel and any(agreed.payloads):
            riders = [rank for rank, payload in enumerate(agreed.payloads) if payload]
            if dst in (None, comm.rank):
                ridden = wrap_bytes(bytearray().join(agreed.payloads))
                unfuse(ridden, [sink for rank in riders for sink in by_rank[rank]])
            for rank in riders:
                by_rank[rank] = []
        if any(by_rank):
            own = _on(comm, channel, plan.leaves[comm.rank], sources) if by_rank[comm.rank] else []
            with communicating(call):
                exchange_blocks(channel, own, by_rank, dst, chunk_bytes)


def _on(
    comm: Topology, channel: Channel, leaves: Sequence[Leaf], tensors: Sequence[Tensor | None]
) -> list[Tensor]:
    """The sources or sinks of those leaves that take ``channel``."""
    if comm.host is None or comm.accelerator is None:
        return [tensor for tensor in tensors if tensor is not None]
    return [
        tensor
        for leaf, tensor in zip(leaves, tensors, strict=True)
        if tensor is not None and comm.channel_for(leaf.device) is channel
    ]


def _placeholder(leaf: Leaf) -> Tensor | None:
    """The size of a sink without its memory."""
    size = block_bytes(leaf)
    return _ONE_BYTE.expand(size) if size else None


def _output_device(comm: Topology, blocks: Sequence[Tensor], output: Output) -> torch.device:
    device_type = output.leaf.device
    if device_type != "cpu":
        for source, position, leaf, _ in output.parts:
            if source == comm.rank and leaf.device == device_type:
                return blocks[position].device
        for block in blocks:
            if block.device.type == device_type:
                return block.device
    return comm.device_for(device_type)
