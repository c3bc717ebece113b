"""Reduces a value that is logged with ``on_step=True, sync_dist=True``."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, current_step
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._lightning import LogOptions

STEP_CALL_END = "on_step=True, sync_dist=True)"
_NEUTRAL = {"mean": 0.0, "sum": 0.0, "min": math.inf, "max": -math.inf}


def sync_step_value(
    comm: CommContext, options: LogOptions, batch_size: int, value: Tensor
) -> Tensor:
    """``value`` over the ranks whose step is real. All raise unless they log the same key.

    A mean is weighted as one process would weigh it. A value on the CPU rides in the header, and
    one on the device is never read by the host.
    """
    step, reduction = current_step(), options.reduction
    own = [reduction, not step.is_stand_in, float(batch_size), step.loss_weight]
    own += [value.dtype == torch.float64, value.item() if value.is_cpu else None]
    call = f"self.log({options.name!r}, {STEP_CALL_END}"
    reductions, are_real, sizes, loss_weights, are_double, numbers = zip(
        *comm.handshake(call, own), strict=True
    )
    check_alike(comm, options.name, reductions)
    real = [rank for rank in range(comm.size) if are_real[rank]] or range(comm.size)
    factors = dict.fromkeys(real, 1.0)
    if reduction == "mean":
        # Lightning passes a batch size of 1 where it has not looked for one.
        weights = sizes if any(sizes[rank] != 1 for rank in real) else loss_weights
        total = sum(weights[rank] for rank in real)
        factors = {rank: weights[rank] / total if total else 1 / len(real) for rank in real}
    dtype = torch.float64 if any(are_double) else value.dtype
    if None not in numbers:
        terms = [numbers[rank] * factor for rank, factor in factors.items()]
        return torch.tensor(reduce_numbers(reduction, terms), dtype=dtype)
    device = value.device if comm.accelerator is None else comm.accelerator.device
    flat = value.to(device, dtype).reshape(1)
    if comm.rank in factors:
        flat = flat * factors[comm.rank]
    else:
        flat = torch.full_like(flat, _NEUTRAL[reduction])
    op: Any = "min" if reduction == "min" else "max" if reduction == "max" else "sum"
    return comm.all_reduce(flat, op)[0].to(value.device)


def reduce_numbers(reduction: str, numbers: Sequence[float]) -> float:
    """The least, the greatest or else the sum. As in torch, a NaN always wins."""
    if reduction in ("min", "max") and not any(map(math.isnan, numbers)):
        return min(numbers) if reduction == "min" else max(numbers)
    return sum(numbers)


def check_alike(comm: CommContext, name: str, reductions: Sequence[str | None]) -> None:
    """``reductions`` is by rank, with None for a rank that has not logged ``name``."""
    if len(set(reductions) - {None}) > 1:
        held = [pair for pair in zip(comm.ranks, reductions, strict=True) if pair[1] is not None]
        raise GatherMismatchError(
            f"self.log: {name!r} is reduced as a {contrast(held)}. Log a key with the same "
            "reduce_fx and the same kind of value on every rank."
        )
