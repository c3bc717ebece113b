"""Batch normalisation over the rows of all ranks: one collective forward, and one backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._comm import CommContext, keep_backward_in_order


def joined_batch_norm(
    comm: CommContext,
    rows: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    own: int,
    total: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output for ``rows`` of shape (n, c, ...), and the joined mean and biased variance.

    This rank adds ``own`` values to each channel's ``total``: all that it has, or none.
    """
    keep_backward_in_order(comm)
    dtype = torch.promote_types(rows.dtype, torch.float32)
    for parameter in weight, bias:
        dtype = dtype if parameter is None else torch.promote_types(dtype, parameter.dtype)
    weight, bias = (each if each is None else each.to(dtype) for each in (weight, bias))
    rows = rows if rows.numel() else rows.to(dtype)
    with torch.autocast(rows.device.type, enabled=False):
        mean, variance = _statistics(comm, rows.detach(), own, total, dtype)
        output = _Normalize.apply(rows, weight, bias, mean, variance, comm, own, total, eps)  # type: ignore[no-untyped-call]
    return output, mean, variance


def _statistics(
    comm: CommContext, rows: Tensor, own: int, total: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """From each rank's mean and variance. Sums of squares would lose the digits of a small one."""
    channels = rows.shape[1]
    sent = rows.new_zeros(2 * channels + 1, dtype=torch.float64)
    if own:
        source = rows.to(dtype) if rows.is_cpu else rows  # a device's kernel widens by itself
        mean, variance = torch.batch_norm_update_stats(source, None, None, 0.0)
        sent = torch.cat([mean, variance, sent[:1] + own / total])
    means, variances, shares = comm.all_gather_flat(sent).split([channels, channels, 1], dim=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return mean.to(dtype), (variance if total else variance + 1).to(dtype)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, bias, mean, variance)
        ctx.comm, ctx.own, ctx.total, ctx.eps = rest
        if not rows.numel():
            return rows.clone()
        return F.batch_norm(rows, mean, variance, weight, bias, False, 0.0, ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, mean, variance = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx, gradient, rows, weight, bias), *[None] * 6
        scale = torch.ones_like(mean) if weight is None else weight
        inverse_std = (variance + ctx.eps).rsqrt()
        of_rows, of_weight, of_bias = gradient, torch.zeros_like(mean), torch.zeros_like(mean)
        if rows.numel():  # as if the statistics were constants
            of_rows, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                *(gradient, rows, scale, mean, variance, mean, inverse_std, False, ctx.eps),
                [ctx.needs_input_grad[0], True, True],
            )
        if ctx.needs_input_grad[0]:
            sums = torch.cat([of_weight, of_bias]).double()
            sums = ctx.comm.all_reduce(sums if ctx.own else torch.zeros_like(sums))
            if ctx.own:
                slope, shift = (sums / -ctx.total).to(mean.dtype).view(2, -1) * (
                    scale * inverse_std
                )
                of_rows += F.batch_norm(rows, mean, variance, slope, shift, False, 0.0, ctx.eps)
        gradients = zip((of_rows, of_weight, of_bias), ctx.needs_input_grad, strict=False)
        return *(each if is_needed else None for each, is_needed in gradients), *[None] * 6


def _differentiable_gradients(
    ctx: Any, gradient: Tensor, rows: Tensor, weight: Tensor | None, bias: Tensor | None
) -> list[Tensor | None]:
    """For ``create_graph=True``, as in a gradient penalty."""
    shape, others = (-1, *[1] * (rows.ndim - 2)), [0, *range(2, rows.ndim)]

    def joined_mean(values: Tensor) -> Tensor:
        own = values.sum(others) * bool(ctx.own)
        return _Sum.apply(own, ctx.comm).view(shape) / max(ctx.total, 1)  # type: ignore[no-untyped-call]

    centred = rows - joined_mean(rows)
    output = centred * (joined_mean(centred.square()) + ctx.eps).rsqrt()
    output = output if weight is None else output * weight.view(shape)
    output = output if bias is None else output + bias.view(shape)
    needed = list(zip((rows, weight, bias), ctx.needs_input_grad, strict=False))
    inputs = [each for each, is_needed in needed if is_needed and each is not None]
    gradients = iter(
        torch.autograd.grad(output, inputs, gradient * bool(ctx.own), create_graph=True)
    )
    return [next(gradients) if is_needed else None for _, is_needed in needed]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, comm: CommContext) -> Tensor:
        ctx.comm = comm
        return comm.all_reduce(own.to(torch.float64, copy=True)).to(own.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.comm), None  # type: ignore[no-untyped-call]
