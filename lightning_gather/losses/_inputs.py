"""Checks of a loss's arguments on one rank."""

import math
from numbers import Real
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_gather._tree import read_keys, read_row_numbers


class PerRow(NamedTuple):
    """A value for each of this rank's vectors of a source. None if the argument was left out."""

    values: Tensor | None
    source: str
    # Ids of either kind are int64. Numbers must be finite, and weights not negative either.
    kind: Literal["integers", "strings", "numbers", "weights"] = "integers"


def checked_vectors(name: str, given: Any, *, grouped: bool = False) -> Tensor:
    """``given`` as a matrix. If ``grouped``, it may hold several vectors for each row."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got a {type(given).__name__}.")
    if not given.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, but got {given.dtype}.")
    if given.shape == (0,):
        return given[:, None]
    if given.ndim == 2:
        return given
    if grouped and given.ndim == 3:
        return given.flatten(0, 1)
    shapes = "(rows, width) or (rows, k, width)" if grouped else "(rows, width)"
    raise ValueError(f"{name} must have shape {shapes}, but got {tuple(given.shape)}.")


def checked_pairs(**sides: Any) -> tuple[Tensor, Tensor]:
    """Two matrices whose rows match one to one."""
    first, second = map(checked_vectors, sides, sides.values())
    is_alike = first.shape == second.shape and first.device == second.device
    if not is_alike and (len(first) or len(second)):
        names = " and ".join(sides)
        _check_equal(f"{names} must have one shape", tuple(first.shape), tuple(second.shape))
        _check_equal(f"{names} must be on one device", first.device, second.device)
    return first, second


def checked_negatives(name: str, given: Any, documents: Tensor) -> Tensor:
    negatives = checked_vectors(name, given, grouped=True)
    if len(negatives) and len(documents):
        names = f"{name} and documents"
        _check_equal(f"{names} must have one width", negatives.shape[1], documents.shape[1])
        _check_equal(f"{names} must be on one device", negatives.device, documents.device)
    return negatives


def check_same_rows(**sides: Tensor) -> None:
    """Two models' embeddings of the same things, which may differ in width."""
    (first, second), names = sides.values(), " and ".join(sides)
    _check_equal(f"{names} must have one number of rows", len(first), len(second))
    if len(first):
        _check_equal(f"{names} must be on one device", first.device, second.device)


def ids_by_row(name: str, ids: Any, vectors: Any, source: str) -> PerRow:
    """One id for each of the ``vectors`` that were given for ``source``, flat or in their shape."""
    if ids is None or _has_no_vectors(name, ids, vectors, source):
        return PerRow(None, source)
    keys, are_strings = read_keys(ids, name, vectors.shape[:-1] or vectors.shape, vectors.device)
    return PerRow(keys, source, "strings" if are_strings else "integers")


def numbers_by_row(name: str, given: Any, vectors: Any, source: str) -> PerRow:
    """One number for each of the ``vectors`` that were given for ``source``."""
    kind: Any = "weights" if name == "weights" else "numbers"
    if given is None or _has_no_vectors(name, given, vectors, source):
        return PerRow(None, source, kind)
    return PerRow(read_row_numbers(name, given, vectors.shape[:-1] or vectors.shape), source, kind)


def _has_no_vectors(name: str, given: Any, vectors: Tensor | None, source: str) -> bool:
    if vectors is None and len(given):
        raise ValueError(f"{name} needs {source}, but {source} is None.")
    return vectors is None


def check_number(name: str, value: Any) -> None:
    if not isinstance(value, Tensor | Real):
        raise TypeError(f"{name} must be a number or a Tensor, but got a {type(value).__name__}.")
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must hold one number, but got shape {tuple(value.shape)}.")


def check_positive(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a positive, finite number, but got {value!r}.")


def check_smoothing(label_smoothing: Any) -> None:
    if not (isinstance(label_smoothing, Real) and 0 <= float(label_smoothing) <= 1):
        raise ValueError(f"label_smoothing must be from 0 to 1, but got {label_smoothing!r}.")


def _check_equal(rule: str, first: object, second: object) -> None:
    if first != second:
        raise ValueError(f"{rule}, but got {first} and {second}.")
