"""The same function as operators, so that a compiled model keeps its one graph."""

from typing import Any

import torch
from torch import Tensor

from lightning_gather._comm import get_context
from lightning_gather._torch_internals import RUNS_ON_THE_HOST
from lightning_gather.strategies._batch_norm._function import (
    Counts,
    exchange_counts,
    gradients,
    normalize,
    statistics,
)


@torch.library.custom_op("lightning_gather::batch_norm", mutates_args=(), **RUNS_ON_THE_HOST)
def batch_norm(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    name: str,
    needs_gradient: bool,
    may_be_local: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the statistics, and the counts for the backward pass."""
    counts = exchange_counts(name, rows, needs_gradient, may_be_local)
    moments = statistics(rows, counts, weight.dtype)
    output = _laid_out_as(rows, normalize(rows, weight, bias, moments, eps))
    return output, moments, torch.tensor(counts, device="cpu")


@batch_norm.register_fake
def _(rows: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    counts = torch.empty(2, dtype=torch.int64, device="cpu")
    return torch.empty_like(rows), weight.new_empty(4, weight.shape[0]), counts


@torch.library.custom_op(
    "lightning_gather::batch_norm_backward", mutates_args=(), **RUNS_ON_THE_HOST
)
def _backward(
    gradient: Tensor,
    rows: Tensor,
    weight: Tensor,
    moments: Tensor,
    counts: Tensor,
    eps: float,
    name: str,
    of_rows_too: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if of_rows_too:  # the compiler is free to order the layers anew, and ranks compile apart
        get_context().handshake(f"BatchNorm({name}, backward)")
    found = gradients(gradient, rows, weight, moments, Counts(*counts.tolist()), eps, of_rows_too)
    return _laid_out_as(rows, found[0]) if of_rows_too else rows.new_empty(0), found[1], found[2]


@_backward.register_fake
def _(gradient: Tensor, rows: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    of_rows = torch.empty_like(rows) if rest[-1] else rows.new_empty(0)
    return of_rows, torch.empty_like(weight), torch.empty_like(weight)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.rest = inputs[3:6]


def _differentiate(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    of_rows, of_weight, of_bias = _backward(gradient, *ctx.saved_tensors, *ctx.rest)
    return of_rows if ctx.rest[-1] else None, of_weight, of_bias, None, None, None, None


batch_norm.register_autograd(_differentiate, setup_context=_keep)


def _laid_out_as(model: Tensor, values: Tensor) -> Tensor:
    """The compiler relies on the strides that the fake result has."""
    result = torch.empty_like(model)
    return values if values.stride() == result.stride() else result.copy_(values)
