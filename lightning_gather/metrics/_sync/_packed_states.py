"""Any number of ordinary states as a few flat tensors, so that a gather has few leaves."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lightning_gather._tree import (
    Rows,
    are_alike,
    decode_values,
    encode_values,
    holds_tensors,
    pack,
    wrap_bytes,
)

State: TypeAlias = Tensor | list[Any]
# The layout as JSON, the lists that only the general packing can take, and the flat tensors.
PackedStates: TypeAlias = tuple[Any, ...]

# From this size a tensor travels as it is: a leaf costs less than a copy.
_OWN_BUFFER_BYTES = 2**17
_ONE_TENSOR = ("tensor", "stacked", "joined")


def pack_states(metadata: Any, states: Sequence[State], paths: Sequence[str]) -> PackedStates:
    """``metadata`` is any JSON. A state that stands in ``states`` twice travels once."""
    bins: dict[object, tuple[int, list[Tensor]]] = {}
    nested = Rows()

    def place(tensor: Tensor) -> tuple[int, ...]:
        is_large = tensor.nbytes >= _OWN_BUFFER_BYTES
        key = len(bins) if is_large else (tensor.dtype, tensor.device)
        number, tensors = bins.setdefault(key, (len(bins), []))
        tensors.append(tensor if tensor.ndim == 1 else tensor.reshape(-1))
        return number, *tensor.shape

    def describe(state: State, path: str) -> tuple[str, Any]:
        if isinstance(state, Tensor):
            return "tensor", [place(state)]
        if holds_tensors(state):
            if len(state) > 1 and are_alike(state):
                if not state[0].ndim:
                    return "stacked", [place(torch.stack(state))]
                return "joined", [place(torch.cat(state)), [item.shape[0] for item in state]]
            return "tensors", [place(item) for item in state]
        try:
            return "values", encode_values(state)
        except TypeError:
            nested.append(Rows(state))
            pack(nested[-1], path)  # so that an error names the state
            return "nested", len(nested) - 1

    entries: list[tuple[str, Any]] = []
    first_seen: dict[int, int] = {}
    for index, state in enumerate(states):
        first = first_seen.setdefault(id(state), index)
        entries.append(describe(state, paths[index]) if first == index else ("same", first))
    buffers = [torch.cat(each) if len(each) > 1 else each[0] for _, each in bins.values()]
    layout = bytearray(json.dumps((metadata, entries), separators=(",", ":")), "ascii")
    return wrap_bytes(layout), nested or None, *buffers


def unpack_states(packed: PackedStates) -> tuple[Any, list[State]]:
    """The metadata and the states, whose tensors are views of the packed ones."""
    layout, nested, *buffers = packed
    metadata, entries = json.loads(layout.numpy().tobytes())
    sizes: list[list[int]] = [[] for _ in buffers]
    for kind, content in entries:
        places = content if kind == "tensors" else content[:1] if kind in _ONE_TENSOR else ()
        for number, *shape in places:
            sizes[number].append(math.prod(shape))
    pieces = [iter(flat.split_with_sizes(each)) for flat, each in zip(buffers, sizes, strict=True)]

    def take(number: int, *shape: int) -> Tensor:
        piece = next(pieces[number])
        return piece if len(shape) == 1 else piece.view(shape)

    states: list[State] = []
    for kind, content in entries:
        if kind == "tensor":
            states.append(take(*content[0]))
        elif kind == "stacked":
            states.append(list(take(*content[0]).unbind()))
        elif kind == "joined":
            states.append(list(take(*content[0]).split_with_sizes(content[1])))
        elif kind == "tensors":
            states.append([take(*place) for place in content])
        elif kind == "values":
            states.append(decode_values(content))
        else:
            states.append(states[content] if kind == "same" else list(nested[content]))
    return metadata, states
