"""Puts a loss whose gradients are already known into the autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_gather.collectives._autograd import graph_anchor


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def attach_gradients(
    loss: Tensor, inputs: Sequence[Any], gradients: Sequence[Tensor | None]
) -> Tensor:
    """Return ``loss`` as a function of ``inputs``, even where none of them needs a gradient.

    The backward pass only scales ``gradients``. It does not communicate, so it cannot fall out of
    step with DDP's own collectives, or wait for an empty rank.
    """
    if not torch.is_grad_enabled():
        return loss
    needed = [pair for pair in zip(inputs, gradients, strict=True) if needs_gradient(pair[0])]
    known = [
        gradient.reshape(given.shape) if given.numel() and gradient is not None else given.detach()
        for given, gradient in needed
    ]
    return _KnownGradients.apply([loss, *known], graph_anchor(), *(given for given, _ in needed))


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
