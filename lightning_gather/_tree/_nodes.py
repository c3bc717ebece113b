"""Which values are containers, and how to take them apart and put them together."""

import collections
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_DEPTH = 64
PLAIN_TYPES = (str, bytes, int, float, complex, type(None), np.number, np.bool_)


class Rows(list[Any]):
    """A list whose items are samples, not structure.

    Ranks may hold different numbers of items, and each item may have a shape of its own. A gather
    joins the lists end to end.

    Examples:
        >>> import torch
        >>> from lightning_gather import all_gather
        >>> boxes = all_gather(Rows([torch.zeros(3, 4), torch.zeros(1, 4)]))
        >>> [tuple(image.shape) for image in boxes]
        [(3, 4), (1, 4)]
    """

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        # `torch.load(weights_only=True)` would refuse to append to a subclass of list.
        return type(self), (list(self),)


# Checkpoints name the class, so they get its public name.
Rows.__module__ = "lightning_gather"
torch.serialization.add_safe_globals([Rows])


class Branch(NamedTuple):
    """One level of a container."""

    kind: str  # "dict", "list", "tuple", "Rows", "named tuple" or "dataclass"
    cls: type | str  # by name if it came from a peer, and empty for the built-in containers
    keys: Sequence[Any] | None  # None where children go by position
    children: Sequence[Any]


_seen_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def flatten_node(value: Any) -> Branch | None:
    """Open a container. Return None for a leaf, which a column of plain values also is."""
    if value is None or isinstance(value, Tensor):
        return None
    if isinstance(value, Mapping):
        cls = "" if type(value) is dict else type(value)
        # Not `list(value)`, which gives a TensorDict's samples.
        return Branch("dict", cls, list(value.keys()), list(value.values()))
    if isinstance(value, Rows):
        return Branch("Rows", "", None, value)
    if isinstance(value, list):
        is_column = all(isinstance(item, PLAIN_TYPES) for item in value)
        return None if is_column else Branch("list", "", None, value)
    if isinstance(value, tuple):
        # torch's own results, such as that of `topk`, have only `__match_args__`.
        if type(value) is not tuple and (names := getattr(type(value), "__match_args__", None)):
            return Branch("named tuple", type(value), list(names), value)
        is_column = all(isinstance(item, str) for item in value)
        return None if is_column else Branch("tuple", "", None, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        children = [getattr(value, name) for name in names]
        return Branch("dataclass", type(value), names, children)
    return None


def unflatten_node(branch: Branch, children: list[Any]) -> Any:
    """Make a container like ``branch`` that holds ``children``."""
    if branch.keys is None:
        return {"list": list, "tuple": tuple, "Rows": Rows}[branch.kind](children)
    cls: Any = _find_class(branch.cls) if isinstance(branch.cls, str) else branch.cls
    named = dict(zip(branch.keys, children, strict=True))
    if branch.kind == "dict":
        return _as_mapping(cls, named) if cls and issubclass(cls, Mapping) else named
    if branch.kind == "named tuple":
        if not (cls and issubclass(cls, tuple)):
            return collections.namedtuple(_short_name(branch), branch.keys, rename=True)(*children)
        return getattr(cls, "_make", cls)(children)
    if not dataclasses.is_dataclass(cls):
        cls = dataclasses.make_dataclass(_short_name(branch), branch.keys)
    # `__init__` is skipped: `__post_init__` has already had its effect on the values.
    instance = object.__new__(cls)  # type: ignore[arg-type]
    for name, child in named.items():
        object.__setattr__(instance, name, child)
    return instance


def child_paths(path: str, branch: Branch) -> Iterable[str]:
    """The Python expression for each child. Under the empty path, keys stand bare."""
    if branch.keys is None:
        return (f"{path}[{index}]" for index in range(len(branch.children)))
    if not path:
        return map(str, branch.keys)
    if branch.kind != "dict":
        return (f"{path}.{key}" for key in branch.keys)
    return (f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key}]" for key in branch.keys)


def check_depth(depth: int, path: str) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"{path[:60]}... is nested more than {MAX_DEPTH} levels deep, or contains itself."
        )


def map_columns(change: Callable[[str, Any], Any], data: Any, path: str, depth: int = 0) -> Any:
    """Copy the structure of ``data`` with ``change(path, value)`` for each leaf and ``Rows``."""
    branch = flatten_node(data)
    if branch is None or branch.kind == "Rows":
        return None if data is None else change(path, data)
    check_depth(depth, path)
    children = zip(branch.children, child_paths(path, branch), strict=True)
    return unflatten_node(branch, [map_columns(change, *child, depth + 1) for child in children])


def tree_map(change: Callable[[Any], Any], data: Any, path: str, depth: int = 0) -> Any:
    """Copy the structure of ``data`` with ``change(value)`` for each leaf, inside ``Rows`` too."""

    def visit(path: str, value: Any) -> Any:
        if not isinstance(value, Rows):
            return change(value)
        check_depth(depth, path)
        return Rows(tree_map(change, item, path, depth + 1) for item in value)

    return map_columns(visit, data, path, depth)


def map_tensors(change: Callable[[Tensor], Any], data: Any, path: str = "data") -> Any:
    """As ``tree_map``, with every leaf that is no tensor left as it is."""
    return tree_map(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, data, path)


def name_class(cls: type | str) -> str:
    """The name to send. From now on ``unflatten_node`` finds the class by it, even a local one."""
    if isinstance(cls, str):
        return cls
    # With the fields, since classes that are made at run time often share a name.
    fields = getattr(cls, "__dataclass_fields__", None) or getattr(cls, "__match_args__", ())
    name = f"{cls.__module__}:{cls.__qualname__}:{','.join(fields)}"
    _seen_classes[name] = cls
    return name


def _as_mapping(cls: Any, named: dict[Any, Any]) -> Any:
    """A plain dict for a class, such as defaultdict, whose first argument is not its items."""
    if cls is collections.OrderedDict:  # the compiler traces it only by this name
        return collections.OrderedDict(named)
    try:
        mapping = cls(named)
        return mapping if all(key in mapping for key in named) else named
    except Exception:
        return named


def _short_name(branch: Branch) -> str:
    return name_class(branch.cls).split(":")[1].rpartition(".")[2]


def _find_class(name: str) -> type | None:
    """Look among the loaded classes only: a peer's word never imports anything."""
    if not name:
        return None
    if seen := _seen_classes.get(name):
        return seen
    module, qualified_name, *_ = name.split(":")
    found: Any = sys.modules.get(module)
    for attribute in qualified_name.split("."):
        found = getattr(found, attribute, None)
    return found if isinstance(found, type) and name_class(found) == name else None
