"""Puts a loss whose gradients are already known into the autograd graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather._comm import current_step, graph_anchor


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
    loss, _ = _KnownGradients.apply(results, graph_anchor(), *(given for given, _ in needed))
    return loss


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, results: list[Tensor], anchor: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        loss, *gradients = results
        link = anchor.new_empty(0)  # as an output, it leads to the inputs without holding them
        ctx.save_for_backward(link, *gradients)
        ctx.step, ctx.is_local = current_step(), [given.ndim == 2 for given in inputs]
        ctx.devices = [given.device for given in inputs]
        return loss, link

    @staticmethod
    def backward(ctx: Any, weight: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        link, *gradients = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            gradients = [_NoSecondDerivative.apply(gradient, link) for gradient in gradients]
        # The weight applies in full precision; autograd then rounds to each input's dtype.
        own = weight / (ctx.step.loss_weight or 1)
        scaled = [
            (gradient * (own if is_local else weight).to(gradient.device)).to(device)
            for gradient, device, is_local in zip(gradients, ctx.devices, ctx.is_local, strict=True)
        ]
        return None, None, *scaled


class _NoSecondDerivative(torch.autograd.Function):
    """``once_differentiable`` would let the gradients pass for constants."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, link: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> None:
        raise RuntimeError(
            "The losses of lightning_gather have no second derivative. Detach their gradients, or "
            "compute a dense loss on the result of all_gather."
        )
