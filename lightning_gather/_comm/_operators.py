"""The gather of equal shapes and its backward pass, as operators that ``torch.compile`` traces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather._comm._autograd import keep_backward_in_order
from lightning_gather._comm._context import CommContext
from lightning_gather._comm._failures import communicating
from lightning_gather._comm._groups import get_named_context
from lightning_gather._comm._sums import sum_pieces
from lightning_gather._comm._transport import exchange_blocks
from lightning_gather._tree import as_bytes

_CALL = "all_gather(equal_sizes=True)"


def _context(group_name: str, size: int) -> CommContext:
    comm = get_named_context(group_name)
    if comm.size != size:
        raise RuntimeError(
            f"{_CALL} was compiled for {size} ranks but runs on {comm.size}. "
            "Call torch.compiler.reset() after the process group changes."
        )
    return comm


# As operators, so that a compiled graph takes the same channels and the same transport.
@torch.library.custom_op(
    "lightning_gather::gather_stacks",
    mutates_args=(),
    schema="(Tensor[] tensors, str group_name, int size, int chunk_bytes) -> Tensor[]",
)
def gather_stacks(
    tensors: Sequence[Tensor], group_name: str, size: int, chunk_bytes: int
) -> list[Tensor]:
    """Each tensor of all ranks, stacked along a new first dimension."""
    comm = _context(group_name, size)
    stacks = _empty_stacks(tensors, group_name, size, chunk_bytes)
    if size == 1:
        return [stack.copy_(tensor) for stack, tensor in zip(stacks, tensors, strict=True)]
    keep_backward_in_order(comm)
    for channel in filter(None, (comm.host, comm.accelerator)):
        taken = [
            (tensor, as_bytes(stack).view(size, -1).unbind())
            for tensor, stack in zip(tensors, stacks, strict=True)
            if tensor.numel() and comm.channel_for(tensor.device.type) is channel
        ]
        sinks = [[by_rank[rank] for _, by_rank in taken] for rank in range(size)]
        with communicating(comm, _CALL):
            exchange_blocks(channel, [each for each, _ in taken], sinks, None, chunk_bytes or None)
    return stacks


@torch.library.custom_op(
    "lightning_gather::sum_stacks",
    mutates_args=(),
    schema="(Tensor[] stacks, str group_name, int chunk_bytes) -> Tensor[]",
)
def _sum_stacks(stacks: Sequence[Tensor], group_name: str, chunk_bytes: int) -> list[Tensor]:
    """This rank's entry of each stack, summed over ranks."""
    comm = _context(group_name, len(stacks[0]))
    by_owner = list(zip(*(stack.unbind() for stack in stacks), strict=True))
    with communicating(comm, f"{_CALL}.backward"):
        return sum_pieces(comm, by_owner, chunk_bytes)


def _empty_stacks(
    tensors: Sequence[Tensor], group_name: str, size: int, chunk_bytes: int
) -> list[Tensor]:
    # Not `new_empty`, whose result the compiler takes for a constant if its input is one.
    return [
        torch.empty(size, *each.shape, dtype=each.dtype, device=each.device) for each in tensors
    ]


def _empty_entries(stacks: Sequence[Tensor], group_name: str, chunk_bytes: int) -> list[Tensor]:
    return [stack.new_empty(stack.shape[1:]) for stack in stacks]


def _remember_gather(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, ctx.group_name, _, ctx.chunk_bytes = inputs


def _gather_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[0]
    wanted = [gradient for gradient, need in zip(gradients, needed, strict=True) if need]
    totals = iter(_sum_stacks(wanted, ctx.group_name, ctx.chunk_bytes))
    return [next(totals) if need else None for need in needed], None, None, None


def _remember_sum(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    stacks, group_name, chunk_bytes = inputs
    ctx.options = group_name, len(stacks[0]), chunk_bytes


def _sum_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    return gather_stacks(gradients, *ctx.options), None, None


gather_stacks.register_fake(_empty_stacks)
_sum_stacks.register_fake(_empty_entries)
gather_stacks.register_autograd(_gather_backward, setup_context=_remember_gather)
_sum_stacks.register_autograd(_sum_backward, setup_context=_remember_sum)
# Or the compiler would drop the exchange on a rank that does not use its result.
torch.fx.node.has_side_effect(torch.ops.lightning_gather.gather_stacks.default)
torch.fx.node.has_side_effect(torch.ops.lightning_gather.sum_stacks.default)
