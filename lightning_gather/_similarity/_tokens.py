"""Texts with a vector for each token: their masks, and their form without padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def checked_mask(name: str, mask: Any, tokens: Tensor) -> Tensor | None:
    """``mask`` as booleans, one for each vector of ``tokens``. It may stay on the CPU."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got a {type(mask).__name__}.")
    if not len(tokens) and not mask.numel():
        return None
    if mask.is_floating_point() or mask.is_complex():  # an additive mask would be read in reverse
        raise TypeError(
            f"{name} must hold booleans or integers, 0 for padding, but got {mask.dtype}."
        )
    if mask.shape != tokens.shape[:-1]:
        raise ValueError(
            f"{name} must have shape {tuple(tokens.shape[:-1])}, an entry for each token, "
            f"but got {tuple(mask.shape)}."
        )
    return mask.bool() if mask.is_cpu else mask.to(tokens.device, torch.bool)


def starts_of(lengths: Tensor) -> Tensor:
    """Where each of some spans begins if they lie end to end, and where the last one ends."""
    return F.pad(lengths.cumsum(0), (1, 0))


def sum_spans(rows: Tensor, starts: Tensor) -> Tensor:
    """The sum of each span of ``rows``. They add in order, so equal columns get equal sums."""
    every = torch.arange(len(rows), device=rows.device)
    return F.embedding_bag(every, rows.contiguous(), starts[:-1], mode="sum")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """With no wait, if it comes from the host."""
    return tensor.to(device, non_blocking=tensor.is_cpu)
