"""The gather for ranks that promise equal shapes: no header, and traceable by ``torch.compile``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather.collectives._bytes import as_bytes
from lightning_gather.collectives._leaves import (
    array_bytes,
    check_dense,
    describe_single,
    is_plain_array,
)
from lightning_gather.collectives._packing import check_count
from lightning_gather.collectives._routing import Route, count_ranks, find_named_route, name_group
from lightning_gather.collectives._structure import Rows, map_columns
from lightning_gather.collectives._sums import sum_pieces
from lightning_gather.collectives._transport import communicating, exchange_blocks

_CALL = "all_gather(equal_sizes=True)"
_NUMBERS = (int, float, complex, np.bool_, np.number)


def gather_equal_sizes(
    data: Any, dim: int, concat: bool, group: ProcessGroup | None, chunk_bytes: int | None
) -> Any:
    """Every rank must call this, with the same structure, shapes, dtypes and options."""
    found: dict[str, Tensor] = {}

    def collect(path: str, leaf: Any) -> None:
        if path in found:
            raise ValueError(f"Two keys of the data both print as {path}; rename one of them.")
        found[path] = _as_tensor(path, leaf)
        check_count(len(found), data, "data")

    map_columns(collect, data, "data")
    paths = sorted(found)  # dicts match by key, in any order
    group_name = name_group(group)
    size = count_ranks(group)
    tensors = [found[path] for path in paths]
    if paths and torch.compiler.is_compiling():
        # The compiler runs an operator while it traces if all inputs are constants, as numbers are.
        tensors.append(torch.empty(0, device=tensors[0].device))
    stacks = _gather_stacks(tensors, group_name, size, int(chunk_bytes or 0)) if paths else []
    by_path = {
        path: stack if found[path].requires_grad else stack.detach()
        for path, stack in zip(paths, stacks[: len(paths)], strict=True)
    }
    if concat:
        return map_columns(lambda path, leaf: _joined(path, leaf, by_path[path], dim), data, "data")
    return [_one_rank(data, by_path, rank) for rank in range(size)]


def _as_tensor(path: str, leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        if not torch.compiler.is_compiling():
            try:
                check_dense(leaf)
            except ValueError as error:
                raise ValueError(f"{path} cannot be gathered: {error}.") from None
        return leaf
    if isinstance(leaf, _NUMBERS):
        return torch.tensor(leaf, dtype=getattr(torch, describe_single(leaf).dtype), device="cpu")
    if is_plain_array(leaf) and not leaf.dtype.hasobject:
        return array_bytes(leaf)
    kind = "Rows" if isinstance(leaf, Rows) else type(leaf).__name__
    raise TypeError(
        f"{path} is a {kind}, whose size the ranks must exchange. With equal_sizes=True, pass only "
        "tensors, numpy arrays and numbers."
    )


def _joined(path: str, leaf: Any, stack: Tensor, dim: int) -> Any:
    ndim = leaf.ndim if isinstance(leaf, (Tensor, np.ndarray)) else 0
    if ndim:
        if not -ndim <= dim < ndim:
            raise ValueError(
                f"all_gather: dim={dim} is out of range for {path}, of shape {tuple(leaf.shape)}."
            )
        dim %= ndim
        stack = stack.movedim(0, dim).flatten(dim, dim + 1).contiguous()
    return _as_array(stack, leaf) if isinstance(leaf, np.ndarray) else stack


def _one_rank(data: Any, stacks: dict[str, Tensor], rank: int) -> Any:
    def pick(path: str, leaf: Any) -> Any:
        entry = stacks[path][rank]
        if isinstance(leaf, Tensor):
            return entry
        return _as_array(entry, leaf) if isinstance(leaf, np.ndarray) else entry.item()

    return map_columns(pick, data, "data")


def _as_array(block: Tensor, like: Any) -> Any:
    return np.ndarray(block.shape[:-1], like.dtype, block.numpy())


def _route(group_name: str, size: int) -> Route:
    route = find_named_route(group_name)
    if route.size != size:
        raise RuntimeError(
            f"{_CALL} was compiled for {size} ranks but runs on {route.size}. "
            "Call torch.compiler.reset() after the process group changes."
        )
    return route


# As operators, so that a compiled graph takes the same routes and the same transport.
@torch.library.custom_op(
    "lightning_gather::gather_stacks",
    mutates_args=(),
    schema="(Tensor[] tensors, str group_name, int size, int chunk_bytes) -> Tensor[]",
)
def _gather_stacks(
    tensors: Sequence[Tensor], group_name: str, size: int, chunk_bytes: int
) -> list[Tensor]:
    """Each tensor of all ranks, stacked along a new first dimension."""
    route = _route(group_name, size)
    stacks = _empty_stacks(tensors, group_name, size, chunk_bytes)
    if size == 1:
        return [stack.copy_(tensor) for stack, tensor in zip(stacks, tensors, strict=True)]
    for channel in filter(None, (route.host, route.accelerator)):
        taken = [
            (tensor, as_bytes(stack).view(size, -1).unbind())
            for tensor, stack in zip(tensors, stacks, strict=True)
            if tensor.numel() and route.channel_for(tensor.device.type) is channel
        ]
        sinks = [[by_rank[rank] for _, by_rank in taken] for rank in range(size)]
        with communicating(_CALL):
            exchange_blocks(channel, [each for each, _ in taken], sinks, None, chunk_bytes or None)
    return stacks


@torch.library.custom_op(
    "lightning_gather::sum_stacks",
    mutates_args=(),
    schema="(Tensor[] stacks, str group_name, int chunk_bytes) -> Tensor[]",
)
def _sum_stacks(stacks: Sequence[Tensor], group_name: str, chunk_bytes: int) -> list[Tensor]:
    """This rank's entry of each stack, summed over ranks."""
    route = _route(group_name, len(stacks[0]))
    by_owner = list(zip(*(stack.unbind() for stack in stacks), strict=True))
    with communicating(f"{_CALL}.backward"):
        return sum_pieces(route, by_owner, chunk_bytes)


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
    return _gather_stacks(gradients, *ctx.options), None, None


_gather_stacks.register_fake(_empty_stacks)
_sum_stacks.register_fake(_empty_entries)
_gather_stacks.register_autograd(_gather_backward, setup_context=_remember_gather)
_sum_stacks.register_autograd(_sum_backward, setup_context=_remember_sum)
# Or the compiler would drop the exchange on a rank that does not use its result.
torch.fx.node.has_side_effect(torch.ops.lightning_gather.gather_stacks.default)
torch.fx.node.has_side_effect(torch.ops.lightning_gather.sum_stacks.default)
