"""Which members of a collection may share their states, judged by more than one batch."""

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


def update_alike(first: Metric, second: Metric) -> bool:
    """Whether both run the same ``update`` with the same values for the attributes that it names.

    Equal states after one batch do not show that: two thresholds may well agree on a small one.
    """
    if type(first).update is not type(second).update:
        return False
    names = _names_in_update(type(first)) - first.metric_state.keys()
    return all(_same(_setting(first, name), _setting(second, name)) for name in names)


@functools.cache
def _names_in_update(cls: type[Metric]) -> frozenset[str]:
    """The names in the code of ``update``, and of the methods that it leads to."""
    own_bases = [base for base in cls.__mro__ if base not in Metric.__mro__]
    names, pending = set(), ["update"]
    while pending:
        name = pending.pop()
        if name not in names:
            names.add(name)
            for base in own_bases:
                member = vars(base).get(name)
                function: Any = member.fget if isinstance(member, property) else member
                if code := getattr(inspect.unwrap(function), "__code__", None):
                    pending += _names_in(code)
    return frozenset(names - {"update", "validate_args"})  # checks do not change a state


def _names_in(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _setting(metric: Metric, name: str) -> Any:
    value: Any = getattr(metric, name, None)
    return value.__func__ if getattr(value, "__self__", None) is metric else value


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.device == second.device and torch.equal(first, second)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return isinstance(first, int | float | str | torch.device) and first == second
