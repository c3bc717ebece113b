"""The gather for ranks that promise equal shapes: no header, and traceable by ``torch.compile``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather.collectives._bytes import as_bytes
from lightning_gather.collectives._leaves import array_bytes, describe_single
from lightning_gather.collectives._precision import accumulation_dtype
from lightning_gather.collectives._routing import Route, count_ranks, find_named_route, name_group
from lightning_gather.collectives._structure import Rows, map_columns
from lightning_gather.collectives._transport import communicating, exchange_blocks, sum_to_owners

_CALL = "all_gather(equal_sizes=True)"


def gather_equal_sizes(
    data: Any, dim: int, concat: bool, group: ProcessGroup | None, chunk_bytes: int | None
) -> Any:
    """Every rank must call this, with the same structure, shapes, dtypes and options."""
    found: dict[str, Tensor] = {}
    map_columns(lambda path, leaf: found.setdefault(path, _as_tensor(path, leaf)), data, "data")
    paths = sorted(found)  # dicts match by key, in any order
    group_name = name_group(group)
    size = count_ranks(group)
    tensors = [found[path] for path in paths]
    stacks = _gather_stacks(tensors, group_name, size, chunk_bytes or 0) if paths else []
    by_path = {
        path: stack if found[path].requires_grad else stack.detach()
        for path, stack in zip(paths, stacks, strict=True)
    }
    if concat:
        return map_columns(lambda path, leaf: _joined(path, leaf, by_path[path], dim), data, "data")
    return [_one_rank(data, by_path, rank) for rank in range(size)]


def _as_tensor(path: str, leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        if leaf.layout != torch.strided:
            raise ValueError(f"{path} is sparse; make it a dense tensor first.")
        return leaf
    if isinstance(leaf, bool | int | float | complex | np.bool_ | np.number):
        return torch.tensor(leaf, dtype=getattr(torch, describe_single(leaf).dtype), device="cpu")
    if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
        return array_bytes(leaf)
    kind = "Rows" if isinstance(leaf, Rows) else type(leaf).__name__
    raise TypeError(
        f"{path} is a {kind}, whose size the ranks must exchange. With equal_sizes=True, pass only "
        "tensors, numpy arrays and numbers."
    )


def _joined(path: str, leaf: Any, stack: Tensor, dim: int) -> Any:
    ndim = leaf.ndim if isinstance(leaf, Tensor | np.ndarray) else 0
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
    if size == 1:
        return [torch.stack([tensor]) for tensor in tensors]
    stacks = _empty_stacks(tensors, group_name, size, chunk_bytes)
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
    schema="(Tensor[] stacks, str group_name) -> Tensor[]",
)
def _sum_stacks(stacks: Sequence[Tensor], group_name: str) -> list[Tensor]:
    """This rank's entry of each stack, summed over ranks."""
    route = _route(group_name, len(stacks[0]))
    totals = _empty_entries(stacks, group_name)
    lanes: dict[tuple[str, torch.dtype], list[int]] = {}
    for index, stack in enumerate(stacks):
        lanes.setdefault((stack.device.type, accumulation_dtype(stack.dtype)), []).append(index)
    for (_, dtype), indices in lanes.items():
        sizes = [totals[index].numel() for index in indices]
        first = stacks[indices[0]]
        rows = [stacks[index].to(first.device, dtype).unsqueeze(1).flatten(1) for index in indices]
        flat = (rows[0] if len(rows) == 1 else torch.cat(rows, 1)).reshape(-1)
        with communicating(f"{_CALL}.backward"):
            summed = sum_to_owners(route, flat, [sum(sizes)] * route.size)
        for index, piece in zip(indices, summed.split_with_sizes(sizes), strict=True):
            totals[index].copy_(piece.view_as(totals[index]))
    return totals


def _empty_stacks(
    tensors: Sequence[Tensor], group_name: str, size: int, chunk_bytes: int
) -> list[Tensor]:
    return [tensor.new_empty(size, *tensor.shape) for tensor in tensors]


def _empty_entries(stacks: Sequence[Tensor], group_name: str) -> list[Tensor]:
    return [stack.new_empty(stack.shape[1:]) for stack in stacks]


def _remember_group(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.group_name = inputs[1]


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[0]
    wanted = [gradient for gradient, need in zip(gradients, needed, strict=True) if need]
    totals = iter(_sum_stacks(wanted, ctx.group_name))
    return [next(totals) if need else None for need in needed], None, None, None


_gather_stacks.register_fake(_empty_stacks)
_sum_stacks.register_fake(_empty_entries)
_gather_stacks.register_autograd(_backward, setup_context=_remember_group)
