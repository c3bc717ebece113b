"""Joins the updates of a gather state, without the planner where they are plainly alike."""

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
    tree_concat,
)

SHAPE_HINT = "; wrap samples of different sizes in Rows"


class _Bundle(NamedTuple):
    joined: Tensor
    sizes: Tensor


def join_updates(items: Sequence[Any], call: str, path: str) -> Any:
    """What a gather would give if each item came from a rank. None if there are no items."""
    return tree_concat(items, call=call, root=path, noun="update", shape_hint=SHAPE_HINT)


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
