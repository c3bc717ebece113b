"""Puts a loss whose gradients are already known into the autograd graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_gather.collectives._autograd import graph_anchor


class Outcome(NamedTuple):
    loss: Tensor
    # By input: in its shape, or one number for all its elements. None if it is empty or needs none.
    gradients: Sequence[Tensor | None]


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def attach_gradients(outcome: Outcome, inputs: Sequence[Any]) -> Tensor:
    """Return the loss as a function of ``inputs``, even where none of them needs a gradient.

    The backward pass only scales the gradients. It does not communicate, so it cannot fall out of
    step with DDP's own collectives, or wait for an empty rank.
    """
    if not torch.is_grad_enabled():
        return outcome.loss
    needed = [
        pair for pair in zip(inputs, outcome.gradients, strict=True) if needs_gradient(pair[0])
    ]
    known = [
        given.detach() if gradient is None else gradient.expand(given.shape)
        for given, gradient in needed
    ]
    results = [outcome.loss, *known]
    return _KnownGradients.apply(results, graph_anchor(), *(given for given, _ in needed))


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], anchor: Tensor, *inputs: Tensor) -> Tensor:
        loss, *gradients = results
        ctx.save_for_backward(*gradients)
        ctx.devices = [given.device for given in inputs]
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        # The weight applies in full precision; autograd then rounds to each input's dtype.
        scaled = [
            (gradient * weight.to(gradient.device)).to(device)
            for gradient, device in zip(ctx.saved_tensors, ctx.devices, strict=True)
        ]
        return None, None, *scaled
