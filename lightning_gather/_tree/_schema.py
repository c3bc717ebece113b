"""Nested data to a schema and a flat list of blocks. Nothing here communicates."""

import json
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from lightning_gather._tree._leaves import Leaf, encode_leaf
from lightning_gather._tree._nodes import (
    Branch,
    check_depth,
    child_paths,
    flatten_node,
    name_class,
)
from lightning_gather._tree._values import decode_values, encode_values

MAX_VALUES = 2**24
_COUNT_ALL_AT = 2**14
_WITHOUT_PICKLE = (
    " Convert it to tensors, arrays, strings or numbers. The gathers and GatherOutputs also take"
    " allow_pickle=True."
)
_to_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode

Node: TypeAlias = Branch | int | None  # a container of nodes, an index into a list, or nothing


class Schema(NamedTuple):
    """One rank's data without its bytes."""

    tree: Node  # indexes `leaves`
    leaves: list[Leaf]


def pack(
    data: Any, root: str, allow_pickle: bool = False, records_grad: bool = False
) -> tuple[Schema, list[Tensor]]:
    """Describe ``data``, which errors call ``root``. Tensors are not copied."""
    packer = _Packer(data, root, allow_pickle, records_grad)
    return Schema(packer.visit(data, root, 0), packer.leaves), packer.blocks


def check_count(visited: int, data: Any, root: str) -> None:
    """Call this at each step of a walk. Shared containers can make a small object endless."""
    if visited == _COUNT_ALL_AT and _count_values(data, root, {}, 0) > MAX_VALUES:
        raise ValueError(f"{root or 'The data'} holds more than {MAX_VALUES:,} values.")


def encode_schema(schema: Schema) -> bytes:
    return _to_json((_encode_node(schema.tree), schema.leaves)).encode()


def decode_schema(encoded: bytes) -> Schema:
    tree, leaves = json.loads(encoded)
    return Schema(
        _decode_node(tree),
        [Leaf(kind, dtype, tuple(shape), *rest) for kind, dtype, shape, *rest in leaves],
    )


class _Packer:
    """Not a recursive closure, whose cycle would hold the data until a garbage collection."""

    def __init__(self, data: Any, root: str, allow_pickle: bool, records_grad: bool) -> None:
        self.leaves: list[Leaf] = []
        self.blocks: list[Tensor] = []
        self._data, self._root, self._allow_pickle = data, root, allow_pickle
        self._records_grad, self._visited = records_grad, 0

    def visit(self, value: Any, path: str, depth: int) -> Node:
        self._visited += 1
        check_count(self._visited, self._data, self._root)
        if value is None:
            return None
        branch = flatten_node(value)
        if branch is None:
            leaf, block = _encode_at(path, value, self._allow_pickle)
            if self._records_grad and block.requires_grad:
                leaf = leaf._replace(requires_grad=True)
            self.leaves.append(leaf)
            self.blocks.append(block)
            return len(self.leaves) - 1
        check_depth(depth, path)
        _check_keys(branch, path)
        children = zip(branch.children, child_paths(path, branch), strict=True)
        return branch._replace(children=[self.visit(*child, depth + 1) for child in children])


def _encode_node(node: Node) -> Any:
    if not isinstance(node, Branch):
        return node
    keys = None if node.keys is None else encode_values(node.keys)
    return node.kind, name_class(node.cls), keys, list(map(_encode_node, node.children))


def _decode_node(node: Any) -> Node:
    if not isinstance(node, list):
        return node
    kind, class_name, keys, children = node
    keys = None if keys is None else decode_values(keys)
    return Branch(kind, class_name, keys, list(map(_decode_node, children)))


def _encode_at(path: str, value: Any, allow_pickle: bool) -> tuple[Leaf, Tensor]:
    try:
        return encode_leaf(value, allow_pickle)
    except TypeError as error:
        hint = "" if allow_pickle else _WITHOUT_PICKLE
        raise TypeError(f"{path} cannot be gathered: {error}.{hint}") from error
    except Exception as error:
        raise ValueError(f"{path} cannot be gathered: {error}.") from error


def _check_keys(branch: Branch, path: str) -> None:
    if branch.keys is None or all(type(key) is str for key in branch.keys):
        return
    try:
        encode_values(branch.keys)
    except TypeError:
        raise TypeError(f"The keys of {path} must be strings, numbers or tuples of them.") from None


def _count_values(value: Any, path: str, known: dict[int, int], depth: int) -> int:
    if id(value) not in known:
        branch = flatten_node(value)
        if branch is None:
            return 1
        check_depth(depth, path)
        counts = (_count_values(child, path, known, depth + 1) for child in branch.children)
        known[id(value)] = 1 + sum(counts)
    return known[id(value)]
