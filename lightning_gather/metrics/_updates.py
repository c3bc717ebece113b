"""Joins the updates of a gather state, without the planner where they are plainly alike."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather.collectives._assembly import join
from lightning_gather.collectives._structure import (
    MAX_DEPTH,
    Rows,
    map_columns,
    put_together,
    take_apart,
)
from lightning_gather.metrics._parcels import are_alike, holds_tensors

SHAPE_HINT = "; wrap samples of different sizes in Rows"


class _NotAlikeError(Exception):
    """The planner must join these, or say why it cannot."""


class _Bundle(NamedTuple):
    joined: Tensor
    sizes: Tensor


def join_updates(items: Sequence[Any], call: str, path: str) -> Any:
    """What a gather would give if each item came from a rank. None if there are no items."""
    try:
        return _join_alike(items, 0) if items else None
    except _NotAlikeError:
        return join(items, call=call, root=path, noun="update", shape_hint=SHAPE_HINT)


def bundle_rows(data: Any, path: str) -> Any:
    """Make each ``Rows`` of like tensors travel as two leaves, not as one for each sample."""

    def bundle(_: str, column: Any) -> Any:
        if not (isinstance(column, Rows) and len(column) > 2 and holds_tensors(column)):
            return column
        if not (_can_concatenate(column) and column[0].ndim):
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


def _can_concatenate(tensors: Sequence[Tensor]) -> bool:
    return all(x.layout == torch.strided and not x.is_nested for x in tensors) and are_alike(
        tensors
    )


def _join_alike(items: Sequence[Any], depth: int) -> Any:
    first = items[0]
    if len(set(map(type, items))) > 1 or depth > MAX_DEPTH:
        raise _NotAlikeError
    if type(first) is Tensor:
        if not _can_concatenate(items):
            raise _NotAlikeError
        return torch.cat(list(items)) if first.ndim else torch.stack(list(items))
    if type(first) is Rows:
        return Rows(itertools.chain.from_iterable(items))
    branches = [take_apart(item) for item in items]
    if type(first) in (list, tuple) and not any(branches):
        return type(first)(itertools.chain.from_iterable(items))
    layouts = [branch and (branch.keys, len(branch.children)) for branch in branches]
    if branches[0] is None or any(layout != layouts[0] for layout in layouts):
        if take_apart(first) is None and depth:  # numbers or arrays, beside columns that are quick
            return _join_leaves(items)
        raise _NotAlikeError
    columns = zip(*(branch.children for branch in branches if branch), strict=True)
    return put_together(branches[0], [_join_alike(column, depth + 1) for column in columns])


def _join_leaves(items: Sequence[Any]) -> Any:
    try:
        return join(items, call="", root="", noun="")
    except (RuntimeError, TypeError, ValueError):
        raise _NotAlikeError from None  # to be found again, with its whole path
