"""One gather from end to end: pack, agree, plan, send, build. Every part gathers through here."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gather.collectives._agreement import Agreement, agree, short_name
from lightning_gather.collectives._assembly import Assembly
from lightning_gather.collectives._autograd import attach_backward
from lightning_gather.collectives._bytes import unfuse, wrap_bytes
from lightning_gather.collectives._errors import GatherMismatchError, contrast
from lightning_gather.collectives._leaves import Leaf, block_bytes
from lightning_gather.collectives._packing import decode_schema, encode_schema, pack
from lightning_gather.collectives._plan import Naming, Output, Plan, make_plan
from lightning_gather.collectives._routing import Channel, Route
from lightning_gather.collectives._transport import communicating, exchange_blocks

_SETTINGS = struct.Struct("<?Q")  # whether gradients are on, and chunk_bytes or 0
_CACHED_STATEMENT_BYTES = 2**20  # a large world's, as long as each fits in its frame
_INTEGERS = (int, np.integer)
_ONE_BYTE = wrap_bytes(bytearray(1))


class Options(NamedTuple):
    dim: int = 0
    concat: bool = True
    dst: int | None = None  # a global rank
    chunk_bytes: int | None = None
    allow_pickle: bool = False
    differentiable: bool = False
    root: str = ""  # what errors call the data
    shape_hint: str = ""


def exchange(route: Route, call: str, produce: Callable[[], Any], options: Options) -> Any:
    """Gather what ``produce`` returns. Every rank of ``route`` must call this.

    An exception in ``produce`` is raised on every rank, so it is the place for local checks.
    """
    records_grad = options.differentiable and torch.is_grad_enabled()
    try:
        _check_options(route, options)
        with torch.set_grad_enabled(records_grad):
            schema, originals = pack(produce(), options.root, options.allow_pickle)
        statement = _SETTINGS.pack(records_grad, options.chunk_bytes or 0) + encode_schema(schema)
    except Exception as error:
        agree(route, call, failure=error)
        raise
    blocks = [block.detach() if block.requires_grad else block for block in originals]
    sources = [
        block if leaf.has_elements and block.nbytes else None
        for leaf, block in zip(schema.leaves, blocks, strict=True)
    ]
    riding = _on(route, route.header_channel, schema.leaves, sources) if route.size > 1 else []
    agreement = agree(route, call, statement, riding)

    naming = Naming(short_name(call), options.root, "rank", route.ranks, options.shape_hint)
    is_small = sum(map(len, agreement.statements)) <= _CACHED_STATEMENT_BYTES
    read = _read_statements_cached if is_small else _read_statements
    plan, chunk_bytes = read(agreement.statements, options.dim, options.concat, naming)

    dst = None if options.dst is None else route.ranks.index(options.dst)
    if dst not in (None, route.rank):
        stand_ins = [[_stand_in(leaf) for leaf in leaves] for leaves in plan.leaves]
        _send(route, naming.call, plan, agreement, sources, stand_ins, dst, chunk_bytes)
        return None
    assembly = Assembly(plan, functools.partial(_output_device, route, blocks))
    if route.size == 1:
        assembly.fill(0, blocks)
    else:
        _send(route, naming.call, plan, agreement, sources, assembly.sinks, dst, chunk_bytes)
    if records_grad:
        attach_backward(route, naming.call, agreement.ticket, assembly, originals, chunk_bytes)
    return assembly.finish(options.allow_pickle)


def check_layout_options(dim: int, chunk_bytes: int | None) -> None:
    if not isinstance(dim, _INTEGERS):
        raise TypeError(f"dim must be an int, but got {dim!r}.")
    if chunk_bytes is not None and not (isinstance(chunk_bytes, _INTEGERS) and chunk_bytes > 0):
        raise ValueError(f"chunk_bytes must be a positive int or None, but got {chunk_bytes!r}.")


def _check_options(route: Route, options: Options) -> None:
    check_layout_options(options.dim, options.chunk_bytes)
    if options.dst is not None and options.dst not in route.ranks:
        raise ValueError(
            f"dst must be the global rank of one of the group's {route.size} ranks, "
            f"but got {options.dst!r}."
        )


def _read_statements(
    statements: tuple[bytes, ...], dim: int, concat: bool, naming: Naming
) -> tuple[Plan, int | None]:
    """The plan, and the smallest ``chunk_bytes`` that any rank asked for."""
    # In a large world most ranks say the same.
    schemas = {text: decode_schema(text[_SETTINGS.size :]) for text in set(statements)}
    plan = make_plan([schemas[text] for text in statements], dim, concat, naming)
    grad_modes, limits = zip(*map(_SETTINGS.unpack_from, statements), strict=True)
    if not all(grad_modes) and any(output.leaf.requires_grad for output in plan.outputs):
        modes = ("enabled" if mode else "disabled" for mode in grad_modes)
        raise GatherMismatchError(
            f"{naming.call}: gradients are {contrast(zip(naming.numbers, modes, strict=True))}. "
            "Every rank must join the backward pass; detach the data if there will be none."
        )
    return plan, min(filter(None, limits), default=None)


# A training loop sends the same shapes step after step.
_read_statements_cached = functools.lru_cache(maxsize=32)(_read_statements)


def _send(
    route: Route,
    call: str,
    plan: Plan,
    agreement: Agreement,
    sources: Sequence[Tensor | None],
    sinks: Sequence[Sequence[Tensor | None]],
    dst: int | None,
    chunk_bytes: int | None,
) -> None:
    """Fill the sinks, with one exchange on each channel that still has data to carry."""
    for channel in filter(None, (route.host, route.accelerator)):
        by_rank = [_on(route, channel, *each) for each in zip(plan.leaves, sinks, strict=True)]
        if channel is route.header_channel and any(agreement.payloads):
            riders = [rank for rank, payload in enumerate(agreement.payloads) if payload]
            if dst in (None, route.rank):
                ridden = wrap_bytes(bytearray().join(agreement.payloads))
                unfuse(ridden, [sink for rank in riders for sink in by_rank[rank]])
            for rank in riders:
                by_rank[rank] = []
        if any(by_rank):
            own = (
                _on(route, channel, plan.leaves[route.rank], sources) if by_rank[route.rank] else []
            )
            with communicating(call):
                exchange_blocks(channel, own, by_rank, dst, chunk_bytes)


def _on(
    route: Route, channel: Channel, leaves: Sequence[Leaf], tensors: Sequence[Tensor | None]
) -> list[Tensor]:
    """The sources or sinks of those leaves that take ``channel``."""
    if route.host is None or route.accelerator is None:
        return [tensor for tensor in tensors if tensor is not None]
    return [
        tensor
        for leaf, tensor in zip(leaves, tensors, strict=True)
        if tensor is not None and route.channel_for(leaf.device) is channel
    ]


def _stand_in(leaf: Leaf) -> Tensor | None:
    """The size of a sink without its memory."""
    size = block_bytes(leaf)
    return _ONE_BYTE.expand(size) if size else None


def _output_device(route: Route, blocks: Sequence[Tensor], output: Output) -> torch.device:
    device_type = output.leaf.device
    if device_type != "cpu":
        for source, position, leaf, _ in output.parts:
            if source == route.rank and leaf.device == device_type:
                return blocks[position].device
        for block in blocks:
            if block.device.type == device_type:
                return block.device
    return route.device_for(device_type)
