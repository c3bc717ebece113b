"""The backward pass of a gather: sum over ranks, and hand each rank its own rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather._comm._channels import Topology
from lightning_gather._comm._failures import communicating
from lightning_gather._comm._fan_out import FanOut
from lightning_gather._comm._handshake import exchange_metadata, short_name
from lightning_gather._comm._step import current_step
from lightning_gather._comm._sums import sum_pieces
from lightning_gather._comm._transport import all_reduce
from lightning_gather._precision import accumulation_dtype
from lightning_gather._tree import Assembly, Output, split_by_part


class _Record(NamedTuple):
    comm: Topology
    call: str
    outputs: list[Output]
    chunk_bytes: int | None


def attach_backward(
    comm: Topology,
    call: str,
    sequence_number: int,
    assembly: Assembly,
    blocks: Sequence[Tensor],
    chunk_bytes: int | None,
) -> None:
    """Put the filled tensors of ``assembly`` into the graph, as one node behind ``blocks``."""
    outputs = assembly.plan.outputs
    indices = [index for index, output in enumerate(outputs) if output.leaf.requires_grad]
    if not indices:
        return
    keep_backward_in_order(comm)
    # The number tells apart two gathers whose backward passes the ranks reach in different orders.
    call = f"{call}.backward(of call {sequence_number})"
    record = _Record(comm, call, [outputs[index] for index in indices], chunk_bytes)
    results = [assembly.buffers[index] for index in indices]
    for index, result in zip(indices, _attach(record, results, blocks), strict=True):
        assembly.buffers[index] = result
    note_result(assembly.buffers[indices[0]])


def note_result(result: Tensor) -> None:
    """A step that returns no loss must still take part in the backward pass of this result."""
    if (gathered := current_step().gathered) is not None:
        gathered.append(result)


def keep_backward_in_order(comm: Topology) -> None:
    """Make this thread run all of its backward passes itself, from now on.

    Autograd would run the CPU's nodes and a device's on two threads. Their race would then decide
    the order of the collectives, differently on each rank. No hook is early enough to switch that
    off for one pass alone, and with one device to a process the second thread gains nothing.
    """
    if comm.size > 1:
        torch.autograd.set_multithreading_enabled(False)


def graph_anchor() -> Tensor:
    """An input that makes a Function's output need a gradient on a rank where nothing else does."""
    return torch.empty(0, device="cpu", requires_grad=True)


def _attach(
    record: _Record, results: list[Tensor], blocks: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    fan_out = FanOut(results)
    outputs = _Gathered.apply((record, fan_out), fan_out.outputs(results), graph_anchor(), *blocks)
    return fan_out.attach(results, outputs)


class _Gathered(torch.autograd.Function):
    """From this rank's blocks to the joined results, which have already arrived."""

    @staticmethod
    def forward(
        ctx: Any,
        kept: tuple[_Record, FanOut],
        results: list[Tensor],
        anchor: Tensor,
        *blocks: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.record, ctx.fan_out = kept
        # An input with no rows gets an empty gradient, so that DDP sees its encoder take part.
        ctx.empty_gradients = [
            None if block is None or block.numel() else torch.empty_like(block) for block in blocks
        ]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(each.to_dense() for each in ctx.fan_out.gradients(gradients))
        # New tensors, since a retained graph may hand them out again.
        own = [None if each is None else torch.empty_like(each) for each in ctx.empty_gradients]
        if torch.is_grad_enabled():  # create_graph=True
            return None, None, None, *_Summed.apply(ctx.record, own, graph_anchor(), *gradients)
        return None, None, None, *_sum_gradients(ctx.record, own, gradients)


class _Summed(torch.autograd.Function):
    """The backward pass of ``_Gathered``, whose own backward pass is the gather again."""

    @staticmethod
    def forward(
        ctx: Any, record: _Record, own: list[Tensor | None], anchor: Tensor, *gradients: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.record = record._replace(call=f"{record.call} again")
        ctx.formats = [(gradient.shape, gradient.dtype, gradient.device) for gradient in gradients]
        return tuple(_sum_gradients(record, own, gradients))

    @staticmethod
    def backward(ctx: Any, *blocks: Tensor | None) -> tuple[Tensor | None, ...]:
        comm, call, outputs, _ = ctx.record
        exchange_metadata(comm, f"{call} twice")
        results = []
        # As a sum of zeros and each rank's rows, which is simple, and second derivatives are rare.
        with torch.no_grad(), communicating(comm, short_name(call)):
            for output, (shape, dtype, device) in zip(outputs, ctx.formats, strict=True):
                whole = torch.zeros(shape, dtype=accumulation_dtype(dtype), device=device)
                for part, piece in zip(output.parts, split_by_part(output, whole), strict=True):
                    block = blocks[part.position] if part.source == comm.rank else None
                    if block is not None and piece.numel():
                        piece.copy_(block.to_dense())
                results.append(all_reduce(comm, whole.view(-1)).view(shape).to(dtype))
        return None, None, None, *_attach(ctx.record, results, blocks)


def _sum_gradients(
    record: _Record, own: list[Tensor | None], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """Fill in ``own``, which has a place for the gradient of each of this rank's blocks."""
    comm, call, outputs, chunk_bytes = record
    exchange_metadata(comm, call)
    pieces: list[list[Tensor]] = [[] for _ in comm.ranks]
    positions = []
    for output, gradient in zip(outputs, gradients, strict=True):
        for part, piece in zip(output.parts, split_by_part(output, gradient), strict=True):
            if part.leaf.requires_grad and piece.numel():
                pieces[part.source].append(piece)
                if part.source == comm.rank:
                    positions.append(part.position)
    with communicating(comm, short_name(call)):
        totals = sum_pieces(comm, pieces, chunk_bytes)
    for position, total in zip(positions, totals, strict=True):
        own[position] = total
    return own
