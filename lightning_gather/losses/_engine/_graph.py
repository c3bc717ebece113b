"""Puts a loss whose gradients are already known into the autograd graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lightning_gather._comm import StepState, graph_anchor


class Outcome(NamedTuple):
    loss: Tensor
    # By input: in its shape, or one number for all its elements. An empty input may have none.
    gradients: dict[str, Tensor]
    stats: dict[str, Tensor]


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def attach_gradients(
    loss: Tensor,
    gradients: Mapping[str, Tensor],
    vectors: Mapping[str, Any],
    numbers: Mapping[str, Any],
    step: StepState,
) -> Tensor:
    """Return the loss as a function of the inputs, even where none of them needs a gradient.

    The backward pass only scales the gradients. It does not communicate, so it cannot fall out of
    step with DDP's own collectives, or wait for an empty rank.
    """
    if not torch.is_grad_enabled():
        return loss
    results, needed = _Results(loss, [], {}, step), []
    for name, given in {**vectors, **numbers}.items():
        if isinstance(given, Tensor) and given.requires_grad:
            known = gradients[name].expand(given.shape) if given.numel() else given.detach()
            results.gradients.append(known)
            results.is_local[name] = name in vectors
            needed.append(given)
    return _KnownGradients.apply(results, graph_anchor(), *needed)[0]


def known_gradients(loss: Tensor) -> dict[str, Tensor]:
    """By name, those that ``attach_gradients`` gave ``loss``."""
    node: Any = loss.grad_fn
    return {} if node is None else dict(zip(node.is_local, node.saved_tensors[1:], strict=True))


def without_rank_weight(weight: Tensor, step: StepState) -> Tensor:
    """The loss's weight, as it applies to this rank's vectors.

    Exact training weighs the ranks' losses, and the weights average to 1. A replicated number gets
    that average. A vector's gradient comes from this rank alone, so it sheds the weight.
    """
    return weight if step.loss_weight in (0, 1) else weight / step.loss_weight


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError(
        "The losses of lightning_gather have no second derivative. Detach their gradients, or "
        "compute a dense loss on the result of all_gather."
    )


class _Results(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]
    is_local: dict[str, bool]  # by name
    step: StepState


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, results: _Results, anchor: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        link = anchor.new_empty(0)  # as an output, it leads to the inputs without holding them
        ctx.save_for_backward(link, *results.gradients)
        ctx.is_local, ctx.step = results.is_local, results.step
        ctx.formats = [(given.device, given.dtype) for given in inputs]
        return results.loss, link

    @staticmethod
    def backward(ctx: Any, weight: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        link, *gradients = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            gradients = [_NoSecondDerivative.apply(gradient, link) for gradient in gradients]
        for_local = without_rank_weight(weight, ctx.step)
        weights = [for_local if is_local else weight for is_local in ctx.is_local.values()]
        return None, None, *map(_scaled, gradients, weights, ctx.formats)


def _scaled(gradient: Tensor, weight: Tensor, format: tuple[torch.device, torch.dtype]) -> Tensor:
    """The weight applies in full precision, before the rounding to the input's dtype."""
    device, dtype = format
    if not gradient.numel():
        return gradient
    if gradient.dtype == dtype or torch.is_grad_enabled():
        return (gradient * weight).to(device)
    return torch.mul(gradient, weight, out=gradient.new_empty(gradient.shape, dtype=dtype)).to(
        device
    )


class _NoSecondDerivative(torch.autograd.Function):
    """``once_differentiable`` would let the gradients pass for constants."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, link: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> None:
        refuse_second_derivative()
