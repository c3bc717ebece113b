"""Joins the chunks' outputs. Unlike ``tree_concat``, it keeps the graph and allows constants."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._precision import full_precision
from lightning_gather._tree import PLAIN_TYPES, child_paths, flatten_node, unflatten_node
from lightning_gather.losses._grad_cache._inputs import Chunks, take


def join_outputs(outputs: Sequence[Any], chunks: Chunks, pad_value: float | None) -> Any:
    """One output in the inputs' order. What has no rows must be equal in all, and counts once."""
    places = None if chunks.order is None else chunks.order.argsort()
    with full_precision("cpu"):  # its autocast cannot join tensors of the other half dtype
        return _join(outputs, chunks, places, pad_value, "output")


def _join(
    outputs: Sequence[Any],
    chunks: Chunks,
    places: Tensor | None,
    pad_value: float | None,
    path: str,
) -> Any:
    first, nodes = outputs[0], [flatten_node(output) for output in outputs]
    if (node := nodes[0]) is not None:
        children = [other.children for other in nodes if other and other.keys == node.keys]
        if len(children) == len(outputs) and len(set(map(len, children))) == 1:
            parts = zip(zip(*children, strict=True), child_paths(path, node), strict=True)
            return unflatten_node(
                node, [_join(part, chunks, places, pad_value, name) for part, name in parts]
            )
    elif all(isinstance(output, Tensor) for output in outputs):
        shapes = [output.shape for output in outputs]
        if _is_per_token(shapes, chunks):
            assert chunks.mask is not None
            if pad_value is not None:
                return _join_tokens(outputs, chunks, places, pad_value)
            if any(shape[1] < chunks.mask.shape[1] for shape in shapes):
                raise ValueError(
                    f"The encoder's {path} has values for each token, but chunk_mask has dropped "
                    "columns of padding. Pool inside the encoder, or pass chunk_pad_value=0 to get "
                    "the values back in their columns."
                )
        if shapes == [(size, *first.shape[1:]) for size in chunks.sizes]:
            return take(torch.cat(list(outputs)), places)
        if len(set(shapes)) == 1 and all(torch.allclose(x, first, 0, 0, True) for x in outputs):
            return first
    elif isinstance(first, PLAIN_TYPES) and all(output == first for output in outputs):
        return first
    raise ValueError(
        f"chunked_forward cannot join the encoder's {path}: it must be a tensor with one row for "
        "each row of the chunk, or else the same in every chunk. Wrap the encoder in a function "
        "that returns only what you need."
    )


def _is_per_token(shapes: Sequence[torch.Size], chunks: Chunks) -> bool:
    if chunks.columns is None:
        return False
    lengths = [kept.stop - kept.start for kept in chunks.columns]
    pairs = zip(chunks.sizes, lengths, strict=True)
    if list(shapes) != [(size, length, *shapes[0][2:]) for size, length in pairs]:
        return False
    # An embedding may happen to be as wide as every chunk is long.
    return len(shapes[0]) > 2 or len(set(lengths)) > 1


def _join_tokens(
    outputs: Sequence[Tensor], chunks: Chunks, places: Tensor | None, pad_value: float
) -> Tensor:
    """The padding that a chunk has kept is filled too, so the chunks leave no trace."""
    assert chunks.mask is not None
    assert chunks.columns is not None
    length, others = chunks.mask.shape[1], outputs[0].ndim - 2
    padded = [
        F.pad(output, (0, 0) * others + (kept.start, length - kept.stop))
        for output, kept in zip(outputs, chunks.columns, strict=True)
    ]
    joined = take(torch.cat(padded), places)
    is_padding = (chunks.mask == 0).to(joined.device, non_blocking=chunks.mask.is_cpu)
    return joined.masked_fill_(is_padding[(..., *[None] * others)], pad_value)
