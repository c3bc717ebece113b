"""Joins a step's values: at once with ``sync_dist=True``, and otherwise when one is taken."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, current_step
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._lightning import LogOptions, LoopResults
from lightning_gather._sharding import running_step

STEP_CALL_END = "on_step=True, sync_dist=True)"
_NEUTRAL = {"mean": 0.0, "sum": 0.0, "min": math.inf, "max": -math.inf}


class StepValues:
    """The latest value of each key that one loop's steps have logged without ``sync_dist``."""

    def __init__(self, comm: CommContext, results: LoopResults) -> None:
        self._comm, self._results = comm, results
        self._unsent: dict[str, tuple[int, float]] = {}  # by key, the step and the value's weight
        self._steps = 0

    def note(self, key: str, batch_size: int | None) -> None:
        self._unsent[key] = (
            self._steps,
            _rows_of_step() if batch_size is None else float(batch_size),
        )

    def end_step(self) -> None:
        self._steps += self._results.is_training

    def join(self, flag: bool = False) -> tuple[bool, bool]:
        """Whether any rank had a value, and rank 0's ``flag``. Every rank must call this."""
        sent = [self.reports(), flag]
        by_rank, flags = zip(*self._comm.handshake("self.log(a step's values)", sent), strict=True)
        self.take_in(by_rank)
        return any(by_rank), flags[0]

    def reports(self) -> dict[str, Any]:
        unsent, self._unsent = self._unsent, {}
        entries = {key: self._results[key] for key in unsent if key in self._results}
        values = {
            key: value
            for key, entry in entries.items()
            if isinstance(value := entry.step_value, Tensor) and value.numel() == 1
        }
        numbers = zip(values, read_numbers(list(values.values())), strict=True)
        return {
            key: [*unsent[key], number, values[key].dtype == torch.float64, entries[key].options]
            for key, number in numbers
        }

    def take_in(self, by_rank: Sequence[dict[str, Any]]) -> None:
        results = self._results
        for key in dict.fromkeys(key for reports in by_rank for key in reports):
            reports = [each[key] for each in by_rank if key in each]
            latest = max(step for step, *_ in reports)
            _, weights, numbers, are_double, options = zip(
                *(each for each in reports if each[0] == latest), strict=True
            )
            first = LogOptions(*options[0])
            if first.reduction in ("mean", "metric"):
                weights = weights if any(weights) else (1,) * len(weights)
                pairs = zip(numbers, weights, strict=True)
                numbers = tuple(x * y / sum(weights) for x, y in pairs if y)
            if key not in results and first.reduction == "metric":
                continue
            if key not in results:
                results.adopt(key, first, results.dataloader_idx, None)
            dtype = torch.float64 if any(are_double) else torch.float32
            number = reduce_numbers(first.reduction, numbers)
            results.publish_step_value(key, number, dtype)


def read_numbers(tensors: list[Tensor]) -> list[float]:
    """The numbers in 0-dim tensors, with one wait for the device however many there are."""
    on_device = [each for each in tensors if not each.is_cpu]
    copies = iter(
        torch.stack([each.double().reshape(()) for each in on_device]).tolist() if on_device else ()
    )
    return [each.item() if each.is_cpu else next(copies) for each in tensors]


def _rows_of_step() -> float:
    step = running_step()
    return 1.0 if step is None else float(step.size or 1)


def sync_step_value(
    comm: CommContext, options: LogOptions, batch_size: int, value: Tensor
) -> Tensor:
    """``value`` over the ranks whose step is real. All raise unless they log the same key.

    A mean is weighted as one process would weigh it. A value on the CPU rides in the header, and
    one on the device is never read by the host.
    """
    step, reduction = current_step(), options.reduction
    own = [reduction, not step.is_stand_in, float(batch_size), _rows_of_step()]
    own += [value.dtype == torch.float64, value.item() if value.is_cpu else None]
    call = f"self.log({options.name!r}, {STEP_CALL_END}"
    reductions, are_real, sizes, rows, are_double, numbers = zip(
        *comm.handshake(call, own), strict=True
    )
    check_alike(comm, options.name, reductions)
    real = [rank for rank in range(comm.size) if are_real[rank]] or range(comm.size)
    factors = dict.fromkeys(real, 1.0)
    if reduction == "mean":
        # Lightning passes a batch size of 1 where it has not looked for one.
        weights = sizes if any(sizes[rank] != 1 for rank in real) else rows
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
