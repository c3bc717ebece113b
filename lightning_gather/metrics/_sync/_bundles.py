"""Lets a ``Rows`` of many tensors travel as two."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather._tree import (
    Rows,
    can_concatenate,
    holds_tensors,
    map_columns,
)


class _Bundle(NamedTuple):
    joined: Tensor
    sizes: Tensor


def bundle_rows(data: Any, path: str) -> Any:
    """Make each ``Rows`` of like tensors travel as two leaves, not as one for each sample."""

    def bundle(_: str, column: Any) -> Any:
        if not (isinstance(column, Rows) and len(column) > 2 and holds_tensors(column)):
            return column
        if not (can_concatenate(column) and column[0].ndim):
            return column
        sizes = torch.tensor([item.shape[0] for item in column], device="cpu")
        return Rows([_Bundle(torch.cat(column), sizes)])

    return map_columns(bundle, data, path)


def unbundle_rows(data: Any, path: str) -> Any:
    def samples(item: Any) -> Sequence[Any]:
        return item.joined.split(item.sizes.tolist()) if isinstance(item, _Bundle) else [item]

    def unbundle(_: str, column: Any) -> Any:
        if not isinstance(column, Rows):
            return column
        return Rows(itertools.chain.from_iterable(map(samples, column)))

    return map_columns(unbundle, data, path)
