"""Joins local values along their rows, as a gather joins ranks."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather._tree._assembly import Assembly
from lightning_gather._tree._nodes import MAX_DEPTH, Rows, flatten_node, unflatten_node
from lightning_gather._tree._plan import JoinOptions, Naming, Output, make_plan
from lightning_gather._tree._schema import pack


class _NotAlikeError(Exception):
    """The planner must join these, or say why it cannot."""


def tree_concat(
    items: Sequence[Any],
    *,
    call: str,
    root: str,
    noun: str,
    shape_hint: str = "",
    pad_value: float | None = None,
    allow_pickle: bool = False,
    mix_devices: bool = False,
) -> Any:
    """What a gather would give if each item came from a rank, detached. None for no items.

    Errors call the data ``root`` and an item ``noun``. Tensors on several devices of one type land
    on the device of the first, and with ``mix_devices`` those on the CPU join them.
    The items of a ``Rows`` may be shared with the input.
    """
    naming = Naming(call, root, noun, range(len(items)), shape_hint)
    try:
        with torch.no_grad():
            return _concat_alike(items, 0) if items else None
    except _NotAlikeError:
        return _concat_by_plan(items, naming, pad_value, allow_pickle, mix_devices)


def holds_tensors(items: Sequence[Any]) -> bool:
    return all(issubclass(kind, Tensor) for kind in set(map(type, items)))


def are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether they differ in the length of dim 0 at most."""
    shapes = {tensor.shape for tensor in tensors}
    return (
        len({(len(shape), shape[1:]) for shape in shapes}) == 1
        and len({(tensor.dtype, tensor.device) for tensor in tensors}) == 1
    )


def can_concatenate(tensors: Sequence[Tensor]) -> bool:
    is_dense = all(each.layout == torch.strided and not each.is_nested for each in tensors)
    return is_dense and are_alike(tensors)


def _concat_by_plan(
    items: Sequence[Any],
    naming: Naming,
    pad_value: float | None,
    allow_pickle: bool,
    mix_devices: bool = False,
) -> Any:
    packed = [pack(item, naming.root, allow_pickle) for item in items]
    layout = JoinOptions(pad_value=pad_value, mix_devices=mix_devices)
    plan = make_plan([schema for schema, _ in packed], layout, naming)

    def device_of(output: Output) -> torch.device:
        first = next(part for part in output.parts if part.leaf.device == output.leaf.device)
        return packed[first.source][1][first.position].device

    assembly = Assembly(plan, device_of, pad_value)
    for source, (_, blocks) in enumerate(packed):
        assembly.fill(source, blocks)
    return assembly.finish(allow_pickle)


def _concat_alike(items: Sequence[Any], depth: int) -> Any:
    """The usual case, in which ``torch.cat`` does it all, many times faster than a plan."""
    first = items[0]
    if len(set(map(type, items))) > 1 or depth > MAX_DEPTH:
        raise _NotAlikeError
    if type(first) is Tensor:
        if not can_concatenate(items):
            raise _NotAlikeError
        return torch.cat(list(items)) if first.ndim else torch.stack(list(items))
    if type(first) is Rows:
        return Rows(itertools.chain.from_iterable(items))
    branches = [flatten_node(item) for item in items]
    if type(first) in (list, tuple) and not any(branches):
        return type(first)(itertools.chain.from_iterable(items))
    layouts = [branch and (branch.keys, len(branch.children)) for branch in branches]
    if branches[0] is None or any(layout != layouts[0] for layout in layouts):
        if branches[0] is None and depth:  # numbers or arrays, beside columns that are quick
            return _concat_leaves(items)
        raise _NotAlikeError
    columns = zip(*(branch.children for branch in branches if branch), strict=True)
    return unflatten_node(branches[0], [_concat_alike(column, depth + 1) for column in columns])


def _concat_leaves(items: Sequence[Any]) -> Any:
    try:
        return _concat_by_plan(items, Naming("", "", "", range(len(items))), None, False)
    except (RuntimeError, TypeError, ValueError):
        raise _NotAlikeError from None  # to be found again, with its whole path
