"""The memory that a plan's result lands in, and the result itself once it has landed."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gather._tree._bytes import as_bytes, pour, tensor_from_bytes
from lightning_gather._tree._leaves import array_bytes, array_dtype, decode_text
from lightning_gather._tree._plan import Output, Plan, build_tree


class Assembly:
    """Allocates the result, so that each source's blocks can be written straight into it.

    ``sinks[source][position]`` is the sink of that block, or None for a block with no bytes.
    """

    def __init__(
        self, plan: Plan, device_of: Callable[[Output], torch.device], pad_value: float | None
    ) -> None:
        self.plan = plan
        self.sinks: list[list[Tensor | None]] = [[None] * len(leaves) for leaves in plan.leaves]
        self.buffers: list[Any] = []
        for output in plan.outputs:
            if output.is_padded:
                buffer, sinks = _allocate_padded(output, device_of(output), pad_value)
            elif output.leaf.kind == "tensor":
                buffer, sinks = _allocate_tensor(output, device_of(output))
            else:
                buffer, sinks = _allocate_on_host(output)
            self.buffers.append(buffer)
            for (source, position, _, nbytes), sink in zip(output.parts, sinks, strict=True):
                if nbytes:
                    self.sinks[source][position] = sink

    def fill(self, source: int, blocks: Sequence[Tensor]) -> None:
        """Copy in a source whose blocks are at hand."""
        for sink, block in zip(self.sinks[source], blocks, strict=True):
            if sink is not None:
                pour(block.detach() if block.requires_grad else block, sink)

    def finish(self, allow_pickle: bool = False) -> Any:
        pairs = zip(self.plan.outputs, self.buffers, strict=True)
        return build_tree(self.plan.tree, [_finish_leaf(*pair, allow_pickle) for pair in pairs])


def assemble_flat(plan: Plan, sources: Sequence[memoryview]) -> Any:
    """The result of a plan that has ``spans``, from each source's blocks end to end."""
    assert plan.spans is not None
    tensors = [
        tensor_from_bytes(
            b"".join([sources[source][span] for source, span in spans]),
            output.leaf.shape,
            getattr(torch, output.leaf.dtype),
        )
        for output, spans in zip(plan.outputs, plan.spans, strict=True)
    ]
    return build_tree(plan.tree, tensors)


def _allocate_padded(
    output: Output, device: torch.device, pad_value: Any
) -> tuple[Any, Sequence[Tensor]]:
    whole: Any
    kind, dtype, shape, *_ = output.leaf
    if kind == "array":
        whole = np.full(shape, pad_value, array_dtype(dtype))
        elements = array_bytes(whole)
    else:
        whole = torch.full(shape, pad_value, dtype=getattr(torch, dtype), device=device)
        elements = as_bytes(whole).view(*shape, whole.itemsize)
    return whole, split_by_part(output, elements)


def split_by_part(output: Output, whole: Tensor) -> Sequence[Tensor]:
    """A view of each source's part of ``whole``, whose first dimensions are the output's."""
    if output.dim is None:
        return [whole]
    shapes = [part.leaf.shape for part in output.parts]
    if not shapes[0]:
        return whole.unbind()
    pieces = whole.split_with_sizes([shape[output.dim] for shape in shapes], output.dim)
    if not output.is_padded:
        return pieces
    return [piece[tuple(map(slice, shape))] for piece, shape in zip(pieces, shapes, strict=True)]


def _allocate_tensor(output: Output, device: torch.device) -> tuple[Any, Sequence[Tensor]]:
    whole = torch.empty(output.leaf.shape, dtype=getattr(torch, output.leaf.dtype), device=device)
    return whole, _sinks_in(whole, output)


def _allocate_on_host(output: Output) -> tuple[Any, Sequence[Tensor]]:
    """One array for the whole, or else a list with a buffer for each part."""
    parts = output.parts
    if output.leaf.text_bytes:
        sizes = [part.nbytes for part in parts]
        texts = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu").split_with_sizes(sizes)
        return list(texts), texts
    if output.dim is None or all(part.leaf.dtype == output.leaf.dtype for part in parts):
        whole = np.empty(output.leaf.shape, array_dtype(output.leaf.dtype))
        return whole, _sinks_in(array_bytes(whole), output)
    strings = [np.empty(part.leaf.shape, array_dtype(part.leaf.dtype)) for part in parts]
    return strings, [array_bytes(array).view(-1) for array in strings]


def _sinks_in(whole: Tensor, output: Output) -> Sequence[Tensor]:
    flat, sizes = as_bytes(whole), [part.nbytes for part in output.parts]
    stripes = math.prod(output.leaf.shape[: output.dim or 0])
    if len(sizes) == 1:
        return [flat]
    if stripes == 1 or not flat.numel():
        return flat.split_with_sizes(sizes)
    return flat.view(stripes, -1).split_with_sizes([size // stripes for size in sizes], 1)


def _join_numbers(output: Output, values: list[Any]) -> Tensor:
    joined = np.array(values, dtype=output.leaf.dtype)
    for part, value, kept in zip(output.parts, values, joined.tolist(), strict=True):
        if part.leaf.dtype == "int64" and int(value) != kept:
            raise ValueError(
                f"{output.name} holds floats beside the integer {value}, which a float would "
                "round. Use one type, or put each number in a list."
            )
    return torch.from_numpy(joined)


def _finish_leaf(output: Output, buffer: Any, allow_pickle: bool) -> Any:
    if not isinstance(buffer, list):
        return buffer
    leaf, values = output.leaf, buffer
    if leaf.text_bytes:
        texts = zip(output.parts, buffer, strict=True)
        values = [decode_text(part.leaf, text, allow_pickle) for part, text in texts]
    if output.dim is None:
        return values[0]
    if leaf.kind == "array":
        return np.concatenate([np.atleast_1d(value) for value in values], output.dim)
    if leaf.kind == "number":
        return _join_numbers(output, values)
    if leaf.kind == "column":
        return (list if leaf.dtype == "list" else tuple)(itertools.chain.from_iterable(values))
    return values
