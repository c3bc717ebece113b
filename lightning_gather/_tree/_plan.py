"""From every source's schema to the layout of the result, or to the error that all ranks raise.

A source is a rank in a gather, or a step or an update in a local join. A plan depends on the
schemas alone, so every rank makes the same one.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from lightning_gather._errors import GatherMismatchError, contrast, shorten
from lightning_gather._tree._leaves import NUMBER_DTYPES, Leaf, array_dtype, block_bytes
from lightning_gather._tree._nodes import Branch, child_paths, unflatten_node
from lightning_gather._tree._schema import Node, Schema

_SMALL_BYTES = 2**20  # as much as all headers of a gather can hold
_KIND_NAMES = {
    "array": "a numpy array",
    "column": "a column of plain values",
    "object": "an object",
}


class Part(NamedTuple):
    """One source's leaf."""

    source: int
    position: int  # in that source's leaves and blocks
    leaf: Leaf
    nbytes: int


class JoinOptions(NamedTuple):
    """How the sources' leaves meet."""

    dim: int = 0
    concat: bool = True  # or else each source keeps an entry of its own
    pad_value: float | None = None  # with one, the other dimensions may differ too
    elementwise: bool = False  # for a reduction: all shapes are equal, and nothing is joined
    mix_devices: bool = False  # parts on the CPU may join parts on an accelerator, and land there


class Output(NamedTuple):
    """One leaf of the result."""

    leaf: Leaf
    parts: list[Part]
    dim: int | None  # along which the parts are joined; None for one part that comes as it is
    is_padded: bool = False
    name: str = ""  # for errors that only its values can show


class Plan(NamedTuple):
    tree: Node  # indexes `outputs`
    outputs: list[Output]
    leaves: list[list[Leaf]]  # by source
    nbytes: int  # of all outputs
    # If the outputs are small, plain CPU tensors made of their parts end to end: for each, where
    # those parts lie among their sources' bytes.
    spans: list[list[tuple[int, slice]]] | None


class Naming(NamedTuple):
    """The words for errors."""

    call: str
    root: str
    noun: str
    numbers: Sequence[int]  # what each source is called
    shape_hint: str = ""


def make_plan(schemas: Sequence[Schema], layout: JoinOptions, naming: Naming) -> Plan:
    planner = _Planner([schema.leaves for schema in schemas], layout, naming)
    roots = [(source, schema.tree) for source, schema in enumerate(schemas)]
    tree = planner.merge(roots, naming.root)
    if not layout.concat:
        tree = Branch("list", "", None, [planner.keep(*root) for root in roots])
    nbytes = sum(
        block_bytes(leaf) if is_padded else sum(part.nbytes for part in parts)
        for leaf, parts, _, is_padded, _ in planner.outputs
    )
    spans = _find_spans(planner) if nbytes <= _SMALL_BYTES else None
    return Plan(tree, planner.outputs, planner.leaves, nbytes, spans)


def build_tree(node: Node, values: Sequence[Any]) -> Any:
    """The data of a plan's ``tree``, given the value of each output."""
    if isinstance(node, Branch):
        return unflatten_node(node, [build_tree(child, values) for child in node.children])
    return None if node is None else values[node]


def _can_have_gradient(leaf: Leaf) -> bool:
    if leaf.kind != "tensor":
        return False
    dtype = getattr(torch, leaf.dtype)
    return dtype.is_floating_point or dtype.is_complex


class _Planner:
    def __init__(self, leaves: list[list[Leaf]], layout: JoinOptions, naming: Naming) -> None:
        self.leaves, self.naming = leaves, naming
        self.dim, self.concat, self.pad_value, self.elementwise, self.mix_devices = layout
        self.outputs: list[Output] = []
        self._adopted: dict[tuple[int, int], Leaf] = {}

    def merge(self, nodes: list[tuple[int, Any]], path: str) -> Node:
        """Check that the sources agree at ``path`` and, under ``concat``, join them."""
        given = [(source, node) for source, node in nodes if node is not None]
        if not given:
            return None
        filled = [item for item in given if not self._is_blank(*item)]
        filled = filled or [max(given, key=lambda item: self._detail(*item))]
        self._require_equal(path, "is", [(item[0], self._kind(*item)) for item in filled])
        first = filled[0][1]
        if not isinstance(first, Branch):
            every = [self._part(*item) for item in given if isinstance(item[1], int)]
            return self._merge_leaves([self._part(*item) for item in filled], every, path)
        if first.kind != "Rows":
            return self._merge_branches(filled, path)
        if self.elementwise:
            raise self._not_numbers(path, "a Rows")
        if not self.concat:
            return None
        items = [self.keep(source, item) for source, rows in filled for item in rows.children]
        return first._replace(children=items)

    def keep(self, source: int, node: Node) -> Node:
        """Deliver one source's data as it is."""
        if isinstance(node, Branch):
            return node._replace(children=[self.keep(source, child) for child in node.children])
        if node is None:
            return None
        part = self._part(source, node)
        return self._add(Output(self._adopted.get((source, node), part.leaf), [part], None))

    def _merge_branches(self, branches: list[tuple[int, Branch]], path: str) -> Branch:
        first = branches[0][1]
        if first.keys is None:
            lengths = [(source, len(branch.children)) for source, branch in branches]
            hint = "A list or tuple is structure; wrap a list of samples in Rows."
            self._require_equal(path, "has length", lengths, hint)
        elif any(set(branch.keys or ()) != set(first.keys) for _, branch in branches):
            self._fail(path, "has keys", _show_keys(branches))
        ordered = [(source, _in_order_of(first, branch)) for source, branch in branches]
        children = [
            self.merge([(source, nodes[index]) for source, nodes in ordered], child_path)
            for index, child_path in enumerate(child_paths(path, first))
        ]
        return first._replace(children=children)

    def _merge_leaves(self, parts: list[Part], every: list[Part], path: str) -> Node:
        def require_equal(verb: str, feature: Callable[[Leaf], object]) -> None:
            self._require_equal(path, verb, [(part.source, feature(part.leaf)) for part in parts])

        leaf = parts[0].leaf
        if leaf.kind in ("tensor", "array"):
            require_equal("has dtype", _dtype_family)
            placed = [(part.source, part.leaf.device) for part in parts]
            if self.mix_devices:
                placed = [each for each in placed if each[1] != "cpu"] or placed
                leaf = leaf._replace(device=placed[0][1])
            self._require_equal(path, "is on device", placed)
        if any(part.leaf.requires_grad for part in every) and _can_have_gradient(leaf):
            leaf = leaf._replace(requires_grad=True)
        if not self.concat:
            for source, position, own, _ in every:
                is_blank_array = not (own.has_elements or own.text_bytes or leaf.text_bytes)
                if own.kind == leaf.kind and (own.kind == "tensor" or is_blank_array):
                    self._adopted[source, position] = leaf._replace(shape=own.shape)
            return None
        dtypes = {part.leaf.dtype for part in parts}
        if leaf.kind == "number":
            leaf = leaf._replace(dtype=max(dtypes, key=NUMBER_DTYPES.index))
        elif leaf.kind == "column" and len(dtypes) > 1:
            leaf = leaf._replace(dtype="list")
        if self.elementwise:
            if leaf.kind == "column" and not leaf.has_elements:
                return None
            if not (leaf.kind == "number" or _holds_numbers(leaf)):
                raise self._not_numbers(path, self._kind(*parts[0][:2]))
            require_equal("has shape", lambda leaf: leaf.shape)
            return self._add(Output(leaf, parts, None))
        dim, shape, is_padded = self._join_shapes(parts, path)
        return self._add(
            Output(leaf._replace(shape=shape), parts, dim, is_padded, f"{self.naming.call}: {path}")
        )

    def _join_shapes(self, parts: list[Part], path: str) -> tuple[int, tuple[int, ...], bool]:
        leaf = parts[0].leaf
        shapes = [part.leaf.shape for part in parts]
        if not any(shapes):
            return 0, (len(parts),), False
        ndim = max(map(len, shapes))
        dim = 0 if leaf.kind == "column" or shapes == [(0,)] else self.dim
        if not -ndim <= dim < ndim:
            raise ValueError(
                f"{self.naming.call}: dim={dim} is out of range for {path}, of shape {leaf.shape}."
            )
        dim %= ndim
        is_padded = len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1
        if is_padded:
            self._check_padding(parts, path, dim)
        largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        largest[dim] = sum(shape[dim] for shape in shapes)
        return dim, tuple(largest), is_padded

    def _check_padding(self, parts: list[Part], path: str, dim: int) -> None:
        leaf, held = parts[0].leaf, [(part.source, part.leaf.shape) for part in parts]
        if self.pad_value is None:
            hint = f"Only dim {dim} may differ{self.naming.shape_hint}."
            self._fail(path, "has shape", held, hint)
        if len({len(shape) for _, shape in held}) > 1 or not _holds_numbers(leaf):
            hint = "pad_value pads only numbers, and adds no dimension."
            self._fail(path, "has shape", held, hint)
        if not _can_hold(leaf, self.pad_value):
            raise ValueError(
                f"{self.naming.call}: {path} needs padding, but its dtype {leaf.dtype} cannot hold "
                f"pad_value={self.pad_value}."
            )

    def _is_blank(self, source: int, node: Branch | int) -> bool:
        """Whether the node holds no rows, and so need not agree with the others."""
        if isinstance(node, Branch):
            return node.kind == "Rows" and not node.children
        leaf = self.leaves[source][node]
        shape = leaf.shape
        if self.elementwise:
            return shape == (0,)
        if not self.concat or shape == (0,):
            return 0 in shape
        return -len(shape) <= self.dim < len(shape) and shape[self.dim] == 0

    def _detail(self, source: int, node: Branch | int) -> int:
        """How much a blank tells of the data. The best one shapes a result with no rows."""
        if isinstance(node, Branch):
            return 1
        leaf = self.leaves[source][node]
        return 0 if leaf.kind == "column" else 2 * len(leaf.shape) + (leaf.dtype != "float32")

    def _kind(self, source: int, node: Branch | int) -> str:
        kind = node.kind if isinstance(node, Branch) else self.leaves[source][node].kind
        return _KIND_NAMES.get(kind) or f"a {kind}"

    def _part(self, source: int, position: int) -> Part:
        leaf = self.leaves[source][position]
        return Part(source, position, leaf, block_bytes(leaf))

    def _add(self, output: Output) -> int:
        self.outputs.append(output)
        return len(self.outputs) - 1

    def _not_numbers(self, path: str, kind: str) -> TypeError:
        return TypeError(
            f"{self.naming.call}: {path} is {kind}, but only numbers, and tensors and numpy arrays "
            "of numbers, can be reduced."
        )

    def _require_equal(
        self, path: str, verb: str, held: Sequence[tuple[int, object]], hint: str = ""
    ) -> None:
        if any(value != held[0][1] for _, value in held):
            self._fail(path, verb, held, hint)

    def _fail(
        self, path: str, verb: str, held: Sequence[tuple[int, object]], hint: str = ""
    ) -> NoReturn:
        call, _, noun, numbers, _ = self.naming
        who = contrast(((numbers[source], value) for source, value in held), noun)
        raise GatherMismatchError(f"{call}: {path or 'the data'} {verb} {who}. {hint}".rstrip())


def _find_spans(planner: _Planner) -> list[list[tuple[int, slice]]] | None:
    for leaf, _, dim, is_padded, _ in planner.outputs:
        if (leaf.kind, leaf.device) != ("tensor", "cpu") or leaf.requires_grad or dim or is_padded:
            return None
    starts = [[0, *itertools.accumulate(map(block_bytes, leaves))] for leaves in planner.leaves]
    return [
        [(source, slice(*starts[source][at : at + 2])) for source, at, _, _ in output.parts]
        for output in planner.outputs
    ]


def _holds_numbers(leaf: Leaf) -> bool:
    if leaf.kind == "array" and not leaf.text_bytes:
        return array_dtype(leaf.dtype).kind in "biufc"
    return leaf.kind == "tensor"


def _can_hold(leaf: Leaf, value: float) -> bool:
    """Whether the leaf's dtype takes ``value`` with no overflow, and an integer one exactly."""
    if leaf.dtype == "bool":
        return value in (0, 1)
    library: Any = np if leaf.kind == "array" else torch
    dtype = array_dtype(leaf.dtype) if leaf.kind == "array" else getattr(torch, leaf.dtype)
    if dtype.kind in "fc" if leaf.kind == "array" else _can_have_gradient(leaf):
        return not math.isfinite(value) or abs(value) <= float(library.finfo(dtype).max)
    return library.iinfo(dtype).min <= value <= library.iinfo(dtype).max and value == int(value)


def _in_order_of(first: Branch, branch: Branch) -> Sequence[Any]:
    if first.keys is None or branch.keys is None or branch.keys == first.keys:
        return branch.children
    by_key = dict(zip(branch.keys, branch.children, strict=True))
    return [by_key[key] for key in first.keys]


def _show_keys(branches: list[tuple[int, Branch]]) -> list[tuple[int, str]]:
    """Each source's keys, led by those that some other source lacks."""
    held = [(source, set(branch.keys or ())) for source, branch in branches]
    common = set.intersection(*(keys for _, keys in held))
    listed = [
        (source, sorted(map(repr, keys - common)) + sorted(map(repr, common)))
        for source, keys in held
    ]
    return [(source, f"[{', '.join(shorten(keys))}]") for source, keys in listed]


def _dtype_family(leaf: Leaf) -> str:
    """The dtype, less the width of a numpy string, which follows from the longest value."""
    if leaf.kind == "array" and not leaf.text_bytes:
        return {"U": "str", "S": "bytes"}.get(array_dtype(leaf.dtype).kind, leaf.dtype)
    return leaf.dtype
