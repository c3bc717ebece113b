"""Compares each chunk's replay with its first pass, with no wait for the device."""

import collections
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from lightning_gather._torch_internals import after_backward
from lightning_gather.losses._grad_cache._rounding import Rounding

_SAMPLED_VALUES = 2**14
_DIFFERS = (
    "chunked_forward's encoder gave another output when a chunk ran again in {} backward pass, so "
    "that pass's gradients were set to NaN. The encoder must be repeatable: draw from the default "
    "generator of torch, numpy or Python, change no input or weight in place before the backward "
    "pass, and keep other state in buffers. For a compiled module with buffers, name it in "
    "chunk_modules."
)
# Verdicts on their way from a device, oldest first, each with the event of its arrival.
_arriving: collections.deque[tuple[Tensor, torch.Event]] = collections.deque()


class ReplayCheck:
    """One for each call. A replay that differs makes its gradient NaN, and raises when known."""

    def __init__(self, rounding: Rounding) -> None:
        self._rounding = rounding
        self._differs: dict[torch.device, Tensor] = {}

    def copy(self, output: Tensor) -> Tensor:
        """Call this inside the checkpoint, last. The copy's backward pass makes the comparison."""
        is_plain = type(output) is Tensor and output.layout is torch.strided
        if not (is_plain and output.requires_grad) or output.is_nested or output.is_meta:
            return output.clone()
        self._rounding.note([output])
        return _CheckedCopy.apply(output, self)

    def compare(self, first: Tensor, replayed: Tensor) -> Tensor:
        if first.shape != replayed.shape:
            raise RuntimeError(_DIFFERS.format("this"))
        differs = self._rounding.differ(first, replayed)
        earlier = self._differs.get(differs.device)
        self._differs[differs.device] = differs if earlier is None else earlier | differs
        # Only at the end, since the other ranks may be waiting in DDP's all-reduce.
        after_backward(self._report)
        return differs

    def _report(self) -> None:
        while self._differs:
            device, differs = self._differs.popitem()
            if device.type != "cpu":
                verdict, arrival = differs.to("cpu", non_blocking=True), torch.Event(device)
                arrival.record(torch.accelerator.current_stream(device))
                _arriving.append((verdict, arrival))
            elif differs:
                raise RuntimeError(_DIFFERS.format("this"))


def raise_if_a_replay_differed() -> None:
    """For the earlier backward passes that a device has finished by now."""
    differed = False
    while _arriving and _arriving[0][1].query():
        differed |= bool(_arriving.popleft()[0])
    if differed:
        raise RuntimeError(_DIFFERS.format("an earlier"))


class _CheckedCopy(torch.autograd.Function):
    """The checkpoint drops what is saved for backward and computes it again, but not attributes."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, check: ReplayCheck) -> Tensor:
        stride = _stride(output.numel(), output.shape[-1:].numel())
        ctx.first = output.reshape(-1)[::stride].clone()
        ctx.check = check
        ctx.save_for_backward(ctx.first)
        ctx.set_materialize_grads(False)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        try:
            (replayed,) = ctx.saved_tensors
        except CheckpointError as error:  # the replay made other tensors
            raise RuntimeError(_DIFFERS.format("this")) from error
        if replayed.is_cpu and torch.equal(ctx.first, replayed):
            return gradient, None
        return gradient.masked_fill(ctx.check.compare(ctx.first, replayed), torch.nan), None


def _stride(values: int, width: int) -> int:
    """Between the values that are compared. It visits every column."""
    stride = max(1, values // _SAMPLED_VALUES)
    while math.gcd(stride, width or 1) > 1:
        stride += 1
    return stride
