"""From each rank's value of an ordinary state to the value of one process."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean

from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._precision import accumulation_dtype
from lightning_gather.metrics._sync._packed_states import State, holds_tensors

Reduction: TypeAlias = Callable[[Any], Any] | None


class RankState(NamedTuple):
    """One state of a rank that has data."""

    rank: int
    weight: int  # 0 if it is not known
    state: State


def shrink_state(state: State, reduction: Reduction) -> State:
    """Join the items of a "cat" list before they travel."""
    if reduction is dim_zero_cat and isinstance(state, list) and holds_tensors(state):
        return [_concatenate(state)] if len(state) > 1 else state
    return state


def reduce_state(by_rank: Sequence[RankState], reduction: Reduction, where: str) -> State:
    """A new value. As in torchmetrics, a "cat" list becomes a tensor, and tensors are stacked."""
    states = [held.state for held in by_rank]
    if reduction is not dim_zero_cat and holds_tensors(states):
        return _reduce_tensors(by_rank, reduction, where)
    items = [item for state in states for item in _as_list(state)]
    if reduction is None or not items:
        return items
    if reduction is not dim_zero_cat:
        return reduction(items)
    if not holds_tensors(items):
        return items
    shapes = [(held.rank, item.shape) for held in by_rank for item in _as_list(held.state)]
    if len({shape[1:] for _, shape in shapes if shape[:1] != (0,)}) > 1:
        raise _shape_mismatch(where, shapes, " Only dim 0 may differ.")
    return _concatenate(items)


def _reduce_tensors(by_rank: Sequence[RankState], reduction: Reduction, where: str) -> Tensor:
    tensors: list[Any] = [held.state for held in by_rank]
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        # A scalar default takes its shape from the first rows, which a rank may never have seen.
        if len({tensor.shape for tensor in tensors if not _is_shapeless(tensor)}) > 1:
            shapes = [(held.rank, x.shape) for held, x in zip(by_rank, tensors, strict=True)]
            raise _shape_mismatch(where, shapes)
        tensors = list(torch.broadcast_tensors(*tensors))
    stacked = torch.stack(tensors)
    if reduction is dim_zero_mean:
        if not (stacked.is_floating_point() or stacked.is_complex()):
            stacked = stacked.float()  # as `forward` does; torch has no mean of integers
        counts = [held.weight for held in by_rank]
        if 0 < min(counts) < max(counts):
            weights = stacked.new_tensor(counts, dtype=accumulation_dtype(stacked.dtype))
            return (stacked.movedim(0, -1) * weights).sum(-1) / sum(counts)
    return reduction(stacked) if reduction else stacked


def _is_shapeless(tensor: Tensor) -> bool:
    return tensor.ndim == 0 or (tensor.numel() == 1 and not tensor.any())


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """A tensor with no rows has no say in the dtype or shape."""
    rows = [tensor if tensor.ndim else tensor[None] for tensor in tensors]
    return torch.cat([tensor for tensor in rows if tensor.shape[0]] or rows[:1])


def _as_list(state: State) -> list[Any]:
    return [state] if isinstance(state, Tensor) else state


def _shape_mismatch(
    where: str, shapes: Sequence[tuple[int, torch.Size]], hint: str = ""
) -> GatherMismatchError:
    who = contrast((rank, tuple(shape)) for rank, shape in shapes)
    return GatherMismatchError(f"{where} has shape {who}.{hint}")
