"""Joins the updates of a gather state, without the planner where they are plainly alike."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather.collectives._assembly import join
from lightning_gather.collectives._structure import MAX_DEPTH, Rows, put_together, take_apart
from lightning_gather.metrics._parcels import are_alike

SHAPE_HINT = "; wrap samples of different sizes in Rows"


class _NotAlikeError(Exception):
    """The planner must join these, or say why it cannot."""


def join_updates(items: Sequence[Any], call: str, path: str) -> Any:
    """What a gather would give if each item came from a rank. None if there are no items."""
    try:
        return _join_alike(items, 0) if items else None
    except _NotAlikeError:
        return join(items, call=call, root=path, noun="update", shape_hint=SHAPE_HINT)


def _join_alike(items: Sequence[Any], depth: int) -> Any:
    first = items[0]
    if len(set(map(type, items))) > 1 or depth > MAX_DEPTH:
        raise _NotAlikeError
    if type(first) is Tensor:
        if any(x.layout != torch.strided or x.is_nested for x in items) or not are_alike(items):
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
