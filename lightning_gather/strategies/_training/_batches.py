"""Looks into a training batch: how many rows it has, and whether all ranks have the same."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HASHED_ELEMENTS = 2**16


def possible_rows(batch: Any) -> list[int]:
    """The distinct first dimensions in a batch. The first is the one that ``self.log`` takes.

    >>> possible_rows({"text": ["a", "b"], "pixels": torch.ones(2, 8), "boxes": torch.ones(5, 4)})
    [2, 5]
    """
    of_tensors, of_others, has_scalar = [], [], False
    for column in _columns(batch):
        if isinstance(column, Tensor) and column.ndim:
            of_tensors.append(column.size(0))
        elif isinstance(column, list | tuple) or (isinstance(column, np.ndarray) and column.ndim):
            of_others.append(len(column))
        else:
            has_scalar |= isinstance(column, Tensor)
    return list(dict.fromkeys(of_tensors + of_others)) or [1] * has_scalar


def has_special_tensors(batch: Any) -> bool:
    """Whether a gather would refuse some tensor, or strip it of its class."""
    return any(
        type(each) is not Tensor or each.layout != torch.strided or each.is_nested
        for each in _columns(batch)
        if isinstance(each, Tensor)
    )


def checksum(batch: Any) -> int | None:
    """Of the batch's values, or None if nothing in it can be compared."""
    total = None
    for column in _columns(batch):
        if isinstance(column, Tensor) and column.layout == torch.strided and not column.is_nested:
            flat = column.detach().reshape(-1)
            column = flat[:: 1 + len(flat) // _HASHED_ELEMENTS].tolist()
        elif isinstance(column, np.ndarray):
            column = column.reshape(-1)[:: 1 + column.size // _HASHED_ELEMENTS].tolist()
        elif not isinstance(column, list | tuple | str | bytes | int | float):
            return None  # the ranks' samples may differ in just this
        total = zlib.crc32(repr(column).encode(), total or 0)
    return total


def _columns(value: Any) -> Iterator[Any]:
    """The tensors, lists of strings or numbers, and other objects in a batch."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        for child in value.values():
            yield from _columns(child)
    elif isinstance(value, list | tuple) and not _are_plain(value):
        for child in value:
            yield from _columns(child)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _columns(getattr(value, field.name))
    elif value is not None:
        yield value


def _are_plain(items: list[Any] | tuple[Any, ...]) -> bool:
    return bool(items) and all(isinstance(item, str | bytes | int | float) for item in items)
