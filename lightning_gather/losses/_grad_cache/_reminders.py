"""What costly checks have found out about an encoder, and when they are due again."""

import enum
import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass
class Reminder:
    calls: int = 0
    finding: Any = None

    def count_call(self) -> bool:
        """True for calls 1, 2, 4, 8 and so on: weights that start at zero may hide a fault."""
        self.calls += 1
        return self.calls.bit_count() == 1


_reminders: weakref.WeakKeyDictionary[Any, dict[Any, Reminder]] = weakref.WeakKeyDictionary()


def reminder_for(encoder: Any, modules: Sequence[nn.Module], *topic: Hashable) -> Reminder:
    """The same one for a lambda, a partial or a Sequential that each step makes anew."""
    while isinstance(encoder, functools.partial):
        encoder = encoder.func
    kind: Any = getattr(encoder, "__code__", type(encoder))
    weighted = (x for x in modules if next(x.parameters(recurse=False), None) is not None)
    owner = next(weighted, kind)
    return _reminders.setdefault(owner, {}).setdefault((kind, len(modules), *topic), Reminder())


def switches_of(encoder: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """The arguments that may choose between an encoder's towers, as ``is_query=True`` does."""
    while isinstance(encoder, functools.partial):
        args, kwargs, encoder = (*encoder.args, *args), {**encoder.keywords, **kwargs}, encoder.func
    return frozenset(
        (name, id(value) if isinstance(value, nn.Module) else value)
        for name, value in (*enumerate(args), *kwargs.items())
        if isinstance(value, bool | str | enum.Enum | nn.Module)
    )
