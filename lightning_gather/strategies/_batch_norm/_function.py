"""Batch normalisation over all ranks: a header and a collective forward, and one backward."""

import json
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._comm import CommContext, current_step, get_context, keep_backward_in_order
from lightning_gather._errors import GatherMismatchError
from lightning_gather._torch_internals import is_transformed

_CALL = "BatchNorm"


class Counts(NamedTuple):
    """Of the values in each channel. A rank adds all that it has, or none."""

    own: int
    total: int


def is_layer_call(call: str) -> bool:
    return call.startswith(f"{_CALL}(")


def read_call(call: str) -> tuple[str, int, bool]:
    """The layer's name, its channels, and whether its input needs a gradient."""
    name, channels, needs_gradient = json.loads(call[len(_CALL) + 1 : -1])
    return name, channels, needs_gradient


def exchange_counts(name: str, rows: Tensor, needs_gradient: bool, may_be_local: bool) -> Counts:
    """All ranks raise unless they are in the same layer."""
    comm, step, channels = get_context(), current_step(), rows.shape[1]
    if may_be_local and getattr(step, "has_gathered_directly", False):
        raise GatherMismatchError(
            f"training_step gathers its rows by other means before the layer {name!r}, as MoCo's "
            "shuffle does to keep the statistics of BatchNorm local. But the layers are joined "
            "over the ranks. Pass sync_batchnorm=False to the strategy."
        )
    if is_transformed():
        raise RuntimeError(
            f"The layer {name!r} runs under torch.func, which cannot go through a collective. Pass "
            "sync_batchnorm=False to the strategy."
        )
    keep_backward_in_order(comm)
    own = 0 if step.is_stand_in else rows.numel() // channels
    total = sum(comm.handshake(f"{_CALL}({json.dumps([name, channels, needs_gradient])})", own))
    step.joined_layers.append((name, len(rows)))
    if total == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, but the layer {name!r} got one "
            "on all ranks together. Give the loader drop_last=True."
        )
    return Counts(own, total)


def statistics(rows: Tensor, counts: Counts, dtype: torch.dtype) -> Tensor:
    """(4, c): the joined mean, its variance, the unbiased variance, and 0 if no rank had rows.

    They come from each rank's mean and variance. Sums of squares would lose a small one's digits.
    """
    channels, (own, total) = rows.shape[1], counts
    sent = rows.new_zeros(2 * channels + 1, dtype=torch.float64)
    if own:
        source = rows.to(dtype) if rows.is_cpu else rows  # a device's kernel widens by itself
        mean, variance = torch.batch_norm_update_stats(source, None, None, 0.0)
        sent = torch.cat([mean, variance, sent[:1] + own / total])
    means, variances, shares = get_context().all_gather_flat(sent).split([channels, channels, 1], 1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0) + (not total)
    unbiased = variance * (total / max(total - 1, 1))
    return torch.stack([mean, variance, unbiased, torch.full_like(mean, bool(total))]).to(dtype)


def normalize(rows: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, eps: float) -> Tensor:
    if not rows.numel():
        return rows.clone()
    with torch.autocast(rows.device.type, enabled=False):
        return F.batch_norm(rows, moments[0], moments[1], weight, bias, False, 0.0, eps)


def gradients(
    gradient: Tensor,
    rows: Tensor,
    weight: Tensor,
    moments: Tensor,
    counts: Counts,
    eps: float,
    of_rows_too: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the rows, the weight and the bias. Only the first needs the other ranks."""
    mean, variance = moments[:2]
    inverse_std = (variance + eps).rsqrt()
    of_rows, of_weight, of_bias = (
        gradient[:0].clone(),
        torch.zeros_like(mean),
        torch.zeros_like(mean),
    )
    if rows.numel():  # as if the statistics were constants
        of_rows, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            *(gradient, rows, weight, mean, variance, mean, inverse_std, False, eps),
            [of_rows_too, True, True],
        )
    if of_rows_too:
        sums = torch.cat([of_weight, of_bias]).double()
        sums = get_context().all_reduce(sums if counts.own else torch.zeros_like(sums))
        if counts.own:
            slope, shift = (sums / -counts.total).to(mean.dtype).view(2, -1) * (
                weight * inverse_std
            )
            of_rows += normalize(rows, slope, shift, moments, eps)
    return of_rows, of_weight, of_bias


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, *rest: Any
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, bias, moments)
        ctx.counts, ctx.eps = rest
        return normalize(rows, weight, bias, moments, ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, moments = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx, gradient, rows, weight, bias), None, None, None
        each = gradients(
            gradient, rows, weight, moments, ctx.counts, ctx.eps, ctx.needs_input_grad[0]
        )
        return *each, None, None, None


def _differentiable_gradients(
    ctx: Any, gradient: Tensor, rows: Tensor, weight: Tensor, bias: Tensor
) -> list[Tensor | None]:
    """For ``create_graph=True``, as in a gradient penalty."""
    shape, others = (-1, *[1] * (rows.ndim - 2)), [0, *range(2, rows.ndim)]
    own, total = ctx.counts

    def joined_mean(values: Tensor) -> Tensor:
        sums = _Sum.apply(values.sum(others) * bool(own), get_context())  # type: ignore[no-untyped-call]
        return sums.view(shape) / max(total, 1)

    centred = rows - joined_mean(rows)
    output = centred * (joined_mean(centred.square()) + ctx.eps).rsqrt()
    output = output * weight.view(shape) + bias.view(shape)
    needed = list(zip((rows, weight, bias), ctx.needs_input_grad, strict=False))
    inputs = [each for each, is_needed in needed if is_needed]
    found = iter(torch.autograd.grad(output, inputs, gradient * bool(own), create_graph=True))
    return [next(found) if is_needed else None for _, is_needed in needed]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, comm: CommContext) -> Tensor:
        ctx.comm = comm
        return comm.all_reduce(own.to(torch.float64, copy=True)).to(own.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.comm), None  # type: ignore[no-untyped-call]
