"""Checks and conversions of a loss's arguments on one rank."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lightning_gather.collectives._precision import accumulation_dtype, unit_rows


class Embeddings:
    """A matrix of rows as the kernels take them: at least float32, and normalised on request."""

    def __init__(self, given: Tensor, dtype: torch.dtype, normalize: bool) -> None:
        self.rows = (given if given.ndim == 2 else given[:, None]).detach().to(dtype)
        self._lengths: Tensor | None = None
        if normalize:
            self.rows, self._lengths = unit_rows(self.rows)

    def longest(self) -> Tensor:
        """An upper bound on the length of a row."""
        if self._lengths is not None:
            return self.rows.new_ones(())
        return torch.linalg.vector_norm(self.rows, dim=1).amax()

    def pull_back(self, gradient: Tensor) -> Tensor:
        """Turn, in place, a gradient for ``rows`` into one for the given tensor."""
        if self._lengths is None or not len(self.rows):
            return gradient
        along = torch.linalg.vecdot(gradient, self.rows)[:, None]
        return gradient.addcmul_(along, self.rows, value=-1).div_(self._lengths)


def paired_embeddings(a: Any, b: Any, normalize: bool) -> tuple[Embeddings, Embeddings]:
    for name, tensor in (("a", a), ("b", b)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a Tensor, but got a {type(tensor).__name__}.")
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must have a floating-point dtype, but got {tensor.dtype}.")
        if tensor.ndim != 2 and tensor.shape != (0,):
            raise ValueError(
                f"{name} must have shape (rows, width), but got {tuple(tensor.shape)}."
            )
    if len(a) or len(b):
        if a.shape != b.shape:
            raise ValueError(
                f"a and b must have one shape, but got {tuple(a.shape)} and {tuple(b.shape)}."
            )
        if a.device != b.device:
            raise ValueError(f"a and b must be on one device, but got {a.device} and {b.device}.")
    dtype = accumulation_dtype(a.dtype, b.dtype)
    return Embeddings(a, dtype, normalize), Embeddings(b, dtype, normalize)


def checked_ids(ids: Any, rows: Tensor) -> Tensor | None:
    if ids is None:
        return None
    try:
        ids = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"ids must hold integers, but got {ids!r:.60}.") from None
    if ids.numel() and (ids.is_floating_point() or ids.is_complex()):
        raise TypeError(f"ids must hold integers, but got {ids.dtype}.")
    if ids.shape != (len(rows),):
        raise ValueError(
            f"ids must have shape ({len(rows)},), one for each row, but got {tuple(ids.shape)}."
        )
    return ids.to(rows.device, torch.int64)


def checked_scale(logit_scale: Any) -> float:
    """A NaN passes, and shows in the loss as any other NaN does."""
    if not isinstance(logit_scale, Tensor | Real):
        raise TypeError(
            f"logit_scale must be a number or a Tensor, but got a {type(logit_scale).__name__}."
        )
    if isinstance(logit_scale, Tensor) and logit_scale.numel() != 1:
        raise ValueError(
            f"logit_scale must hold one number, but got shape {tuple(logit_scale.shape)}."
        )
    scale = float(logit_scale.item() if isinstance(logit_scale, Tensor) else logit_scale)
    if scale <= 0:
        raise ValueError(f"logit_scale is 1 / temperature and must be positive, but got {scale}.")
    return scale


def check_positive(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a positive, finite number, but got {value!r}.")


def check_settings(label_smoothing: Any, impl: Any) -> None:
    if not (isinstance(label_smoothing, Real) and 0 <= float(label_smoothing) <= 1):
        raise ValueError(f"label_smoothing must be from 0 to 1, but got {label_smoothing!r}.")
    if impl not in ("auto", "torch"):
        raise ValueError(f'impl must be "auto" or "torch", but got {impl!r}.')
