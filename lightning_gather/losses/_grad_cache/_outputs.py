"""Joins the chunks' outputs. Unlike ``tree_concat``, it keeps the graph and allows constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather._precision import full_precision
from lightning_gather._tree import PLAIN_TYPES, child_paths, flatten_node, unflatten_node
from lightning_gather.losses._grad_cache._inputs import Chunks, take


def join_outputs(outputs: Sequence[Any], chunks: Chunks) -> Any:
    """One output in the inputs' order. What has no rows must be equal in all, and counts once."""
    places = None if chunks.order is None else chunks.order.argsort()
    with full_precision("cpu"):  # its autocast cannot join tensors of the other half dtype
        return _join(outputs, chunks, places, "output")


def _join(outputs: Sequence[Any], chunks: Chunks, places: Tensor | None, path: str) -> Any:
    first, nodes = outputs[0], [flatten_node(output) for output in outputs]
    if (node := nodes[0]) is not None:
        children = [other.children for other in nodes if other and other.keys == node.keys]
        if len(children) == len(outputs) and len(set(map(len, children))) == 1:
            parts = zip(zip(*children, strict=True), child_paths(path, node), strict=True)
            return unflatten_node(node, [_join(part, chunks, places, name) for part, name in parts])
    elif all(isinstance(output, Tensor) for output in outputs):
        shapes = [output.shape for output in outputs]
        if _is_per_token(shapes, chunks):
            raise ValueError(
                f"The encoder's {path} has values for each token, but chunk_mask has dropped "
                "columns of padding. Pool first: wrap the encoder in a function that returns only "
                "one embedding for each row."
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
    if chunks.lengths is None:
        return False
    if [shape[:2] for shape in shapes] != list(zip(chunks.sizes, chunks.lengths, strict=True)):
        return False
    # An embedding may happen to be as wide as every chunk is long.
    return len(shapes[0]) > 2 or len(set(chunks.lengths)) > 1
