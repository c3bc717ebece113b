"""Checks of an argument that holds a number for each row, such as its weight."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def read_row_numbers(name: str, given: Any, shape: Sequence[int]) -> Tensor:
    """A real number for each of ``shape``'s entries, flat and detached."""
    if not isinstance(given, Tensor):
        try:
            given = torch.tensor(given, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"{name} must be a Tensor or a list of numbers, but got a {type(given).__name__} "
                "that is neither."
            ) from None
    if given.is_complex():
        raise TypeError(f"{name} must hold real numbers, but got {given.dtype}.")
    count = math.prod(shape)
    if given.shape not in (tuple(shape), (count,)) and (count or given.numel()):
        raise ValueError(
            f"{name} must have shape {tuple(shape)}, one for each row, but got shape "
            f"{tuple(given.shape)}."
        )
    return given.detach().reshape(-1)


def check_row_numbers(name: str, values: Tensor, *, are_weights: bool) -> None:
    """This reads ``values``, so for an accelerator's it would wait."""
    is_fit = values.isfinite() & (values >= 0) if are_weights else values.isfinite()
    if not is_fit.all():
        row = int(is_fit.logical_not().nonzero()[0])
        rule = "finite and not negative" if are_weights else "finite"
        raise ValueError(f"{name} must be {rule}, but entry {row} is {values[row].item()}.")
