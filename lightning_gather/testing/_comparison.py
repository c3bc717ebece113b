"""Finds the first tensor that differs from one process's, and says by how much."""

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

# Far above float64's rounding, since modules and metrics often compute a part in float32.
_TOLERANCE = 1e-5
# A gradient this small beside the largest is the rounding of one that should be 0.
_FLOOR = 1e-7


class Mismatch(NamedTuple):
    name: str
    how: str  # completes a sentence whose subject is the tensor
    ratio: float | None = None  # if the tensor is a multiple of one process's


def first_mismatch(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], are_alike: bool = False
) -> Mismatch | None:
    """``are_alike`` says that the tensors are of one scale, as the gradients of one loss are."""
    sizes = [_size(each) for each in expected.values()] if are_alike else []
    floor = max(_FLOOR * max(sizes, default=0), 1e-12)
    for name in dict.fromkeys([*expected, *actual]):
        if name not in actual:
            return Mismatch(name, "is missing")
        if name not in expected:
            return Mismatch(name, "does not exist in one process")
        if (mismatch := _compare(name, actual[name], expected[name], floor)) is not None:
            return mismatch
    return None


def is_close(actual: float, expected: float) -> bool:
    return abs(actual - expected) <= _TOLERANCE * abs(expected)


def _compare(name: str, actual: Tensor, expected: Tensor, floor: float) -> Mismatch | None:
    if actual.shape != expected.shape:
        return Mismatch(name, f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    is_exact = not (expected.is_floating_point() or expected.is_complex())
    actual, expected = _as_real(actual), _as_real(expected)
    is_finite = actual.isfinite() & expected.isfinite()
    if not torch.allclose(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return Mismatch(name, "has NaN or infinity in other places than one process's")
    actual, expected = actual[is_finite], expected[is_finite]
    error, size = _size(actual - expected), _size(expected)
    if error <= (0 if is_exact else _TOLERANCE * size + floor):
        return None
    ratio = _find_ratio(actual, expected) if error > _TOLERANCE * size > 0 else None
    if len(expected) == 1:
        how = f"is {actual.item():.6g}, where one process has {expected.item():.6g}"
        return Mismatch(name, how + ("" if ratio is None else f" ({_say(ratio)} that)"), ratio)
    if ratio is not None:
        return Mismatch(name, f"is {_say(ratio)} one process's", ratio)
    if size <= floor:
        return Mismatch(name, "is not zero, as one process's is")
    return Mismatch(name, f"differs from one process's by {100 * error / size:.3g}%")


def _find_ratio(actual: Tensor, expected: Tensor) -> float | None:
    ratio = float(actual @ expected / (expected @ expected))
    if _size(actual - ratio * expected) > _TOLERANCE * _size(actual):
        return None
    # Any single number is a multiple of any other, so only a simple fraction says something.
    return ratio if len(expected) > 1 or _as_fraction(ratio) else None


def _as_fraction(ratio: float) -> Fraction | None:
    fraction = Fraction(ratio).limit_denominator(16)
    return fraction if is_close(ratio, float(fraction)) else None


def _say(ratio: float) -> str:
    fraction = _as_fraction(ratio)
    if fraction is None:
        return f"{ratio:.5g} times"
    return f"{fraction} times" if fraction.denominator == 1 else f"{fraction} of"


def _as_real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def _size(tensor: Tensor) -> float:
    return float(_as_real(tensor).nan_to_num(0, 0, 0).norm())
