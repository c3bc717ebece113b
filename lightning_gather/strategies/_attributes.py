"""Walks what the user's objects hold, through any containers and helper objects."""

import collections
import functools
import itertools
import logging
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from lightning_gather._torch_internals import is_sharded

Path = tuple[Any, ...]  # the holder's class name, and then attribute names, keys and indices
Found = tuple[Path, Any, Any]  # the object whose attribute it is, if any, and the value

# An attribute is searched breadth first, and taken for data after so many values with no metric.
_PATIENCE = 2000
_ITEMS_PER_TURN = 8  # so that a long list does not keep the search from going deeper beside it
_FRAMEWORK_NAMES = frozenset(vars(LightningModule()))
_SEQUENCES = list, tuple, collections.deque
CONTAINERS = dict, set, frozenset, *_SEQUENCES
_LEAVES = (
    *(str, bytes, int, float, types.NoneType, Tensor, np.ndarray, np.generic, Metric),
    *(type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger),
    *(MetricCollection, Dataset, DataLoader, Optimizer),
)


def holders_of(trainer: Any) -> list[object]:
    """The user's objects, in which a step may keep its state."""
    holders = trainer.lightning_module, *trainer.callbacks, getattr(trainer, "datamodule", None)
    return [each for each in holders if each is not None]


def walk_attributes(trainer: Trainer, holders: Iterable[object]) -> Iterator[Found]:
    """Each value that ``holders`` lead to, with its path and owner. It enters no metric."""
    holders = list(holders)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    outside = trainer, trainer.strategy, *trainer.loggers, *callbacks, *holders
    seen = {id(each) for each in outside}
    waiting = collections.deque[tuple[Path, Any]](((type(x).__name__,), x) for x in holders)
    while waiting:
        start, holder = waiting.popleft()
        for name, value in _attributes(holder):
            path = (*start, name)
            kind: type = type(value)
            yield path, holder, value
            if not _is_leaf(kind) and id(value) not in seen:
                seen.add(id(value))
                if issubclass(kind, Module):
                    waiting.append((path, value))
                else:
                    yield from _search(path, value, seen, waiting)


def _search(
    start: Path, owner: object, seen: set[int], modules: collections.deque[tuple[Path, Any]]
) -> Iterator[Found]:
    """What one attribute holds. The modules in it are added to ``modules``, and not entered."""
    turns, patience = collections.deque(_turns(start, owner)), _PATIENCE
    while turns and patience > 0:
        parent, holder, items = turns.popleft()
        taken = list(itertools.islice(items, _ITEMS_PER_TURN))
        patience -= len(taken)
        for key, item in taken:
            path = (*parent, key)
            kind: type = type(item)
            yield path, holder, item
            if issubclass(kind, Module):  # a metric is one too
                patience = _PATIENCE
            if not _is_leaf(kind) and id(item) not in seen:
                seen.add(id(item))
                if issubclass(kind, Module):
                    modules.append((path, item))
                else:
                    turns.extend(_turns(path, item))
        if len(taken) == _ITEMS_PER_TURN:
            turns.append((parent, holder, items))


def _turns(path: Path, owner: object) -> list[tuple[Path, Any, Iterator[tuple[Any, Any]]]]:
    """An object has few attributes and any may matter, so each gets a turn of its own."""
    turns = [(path, owner, iter([each])) for each in _attributes(owner)]
    return [*turns, (path, None, _items(owner))] if issubclass(type(owner), CONTAINERS) else turns


@functools.lru_cache(1024)
def _is_leaf(kind: type) -> bool:
    return issubclass(kind, _LEAVES)


def _attributes(owner: object) -> list[tuple[str, Any]]:
    """Without running any code of the owner's class."""
    kind: type = type(owner)
    own = dict(object.__getattribute__(owner, "__dict__")) if kind.__dictoffset__ else {}
    for slot in _slots(kind):
        try:
            own[slot.__name__] = slot.__get__(owner)
        except AttributeError:  # it was never set
            continue
    if not issubclass(kind, Module):
        return list(own.items())
    registered = [*own["_modules"].items(), *own["_buffers"].items()]
    if is_sharded(owner) and not hasattr(kind, "trainer"):  # type: ignore[arg-type]
        return registered  # the rest is FSDP's bookkeeping
    plain = (name for name in own if name not in _FRAMEWORK_NAMES and not name.startswith("__"))
    return registered + [(name, own[name]) for name in plain]


@functools.lru_cache(1024)
def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = (x for cls in kind.__mro__ if "__slots__" in vars(cls) for x in vars(cls).values())
    return [each for each in members if isinstance(each, types.MemberDescriptorType)]


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    """The last few come first, as what was added to a large container is likely to be there."""
    items: Any = dict.items(container) if isinstance(container, dict) else container
    is_large = len(items) > _PATIENCE // 4 and not isinstance(items, set | frozenset)
    last = list(itertools.islice(reversed(items), _ITEMS_PER_TURN)) if is_large else []
    if isinstance(container, dict):
        yield from last
    else:
        yield from zip(itertools.count(len(items) - 1, -1), last, strict=False)
    for start in range(0, len(items) - len(last), _PATIENCE):
        # A copy, in case another thread changes the container.
        stop = min(start + _PATIENCE, len(items) - len(last))
        part = list(itertools.islice(items, start, stop))
        yield from part if isinstance(container, dict) else enumerate(part, start)
