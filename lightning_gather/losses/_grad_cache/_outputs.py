"""Joins the chunks' outputs. Unlike ``tree_concat``, it keeps the graph and allows constants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._precision import full_precision
from lightning_gather._tree import PLAIN_TYPES, child_paths, flatten_node, unflatten_node
from lightning_gather.losses._grad_cache._inputs import Batch
from lightning_gather.losses._grad_cache._splitting import Chunk, take

ROOT = "output"  # what errors call the encoder's result


def select_output(output: Any, key: str | int | None) -> Any:
    """The part that ``chunk_output`` names: a key, a field or a position."""
    if key is None:
        return output
    node = flatten_node(output)
    if node is None:
        raise ValueError(
            f"chunk_output={key!r}, but the encoder returns a {type(output).__name__}."
        )
    names = list(node.keys or range(len(node.children)))
    if key in names:
        return node.children[names.index(key)]
    if isinstance(key, int) and -len(names) <= key < len(names):
        return node.children[key]
    raise ValueError(f"chunk_output={key!r} is not in the encoder's output, which has {names}.")


@dataclass
class Joiner:
    batch: Batch
    chunks: Sequence[Chunk]  # with any fillers last
    order: list[int] | None  # the batch's rows as the chunks hold them, if they were sorted
    pad_value: float | None
    # By an output's path, whether its shape was seen to follow the number of columns. The trial
    # does not see what the encoder returns only in training.
    per_token: Mapping[str, bool]

    def join(self, outputs: Sequence[Any]) -> Any:
        """One output in the inputs' order. What has no rows must be equal in all chunks."""
        with full_precision("cpu"):  # its autocast cannot join tensors of the other half dtype
            return self._join(outputs, ROOT)

    def _join(self, outputs: Sequence[Any], path: str) -> Any:
        first, nodes = outputs[0], [flatten_node(output) for output in outputs]
        if (node := nodes[0]) is not None:
            children = [other.children for other in nodes if other and other.keys == node.keys]
            if len(children) == len(outputs) and len(set(map(len, children))) == 1:
                parts = zip(zip(*children, strict=True), child_paths(path, node), strict=True)
                return unflatten_node(node, [self._join(*part) for part in parts])
        elif all(isinstance(output, Tensor) for output in outputs):
            if (mask := self.batch.mask) is not None and self._is_per_token(outputs, path):
                return self._join_tokens(outputs, mask, path)
            shapes = [output.shape for output in outputs]
            if shapes == [(chunk.rows, *first.shape[1:]) for chunk in self.chunks]:
                return self._join_rows(outputs)
            if len(set(shapes)) == 1 and all(torch.allclose(x, first, 0, 0, True) for x in outputs):
                return first
        elif isinstance(first, PLAIN_TYPES) and all(output == first for output in outputs):
            return first
        raise ValueError(
            f"chunked_forward cannot join the encoder's {path}: it must be a tensor with one row "
            "for each row of the chunk, or else the same in every chunk. Name the part that you "
            "need in chunk_output, or wrap the encoder in a function that returns only that."
        )

    def _join_rows(self, outputs: Sequence[Tensor]) -> Tensor:
        """A filler's rows stay in the graph, so that its backward pass runs too."""
        joined = torch.cat(list(outputs))
        if self.order is not None:
            return take(joined, torch.tensor(self.order, device="cpu").argsort())
        return joined[: self.batch.rows] if self.chunks[-1].is_filler else joined

    def _is_per_token(self, outputs: Sequence[Tensor], path: str) -> bool:
        others = outputs[0].shape[2:]
        if [x.shape for x in outputs] != [(x.rows, x.length, *others) for x in self.chunks]:
            return False
        if len({chunk.length for chunk in self.chunks}) > 1:
            return True
        # An embedding may happen to be as wide as every chunk is long.
        return self.per_token.get(path, bool(others))

    def _join_tokens(self, outputs: Sequence[Tensor], mask: Tensor, path: str) -> Tensor:
        length, others = mask.shape[1], outputs[0].ndim - 2
        place = next(index for index, tensor in enumerate(self.batch.tensors) if tensor is mask)
        if outputs[0] is self.chunks[0].tensors[place]:  # a SentenceTransformer hands it back
            return mask
        if self.pad_value is None:
            if all(chunk.length == length for chunk in self.chunks):
                return self._join_rows(outputs)
            raise ValueError(
                f"The encoder's {path} has values for each token, but chunk_mask has dropped "
                "columns of padding. Pool inside the encoder, name the pooled part in "
                "chunk_output, or pass chunk_pad_value=0 to get the values back in their columns."
            )
        padded = [
            F.pad(output, (0, 0) * others + (chunk.columns.start, length - chunk.columns.stop))
            for output, chunk in zip(outputs, self.chunks, strict=True)
        ]
        joined = self._join_rows(padded)
        # The padding that a chunk has kept is filled too, so the result does not show the chunks.
        is_padding = (mask == 0).to(joined.device, non_blocking=mask.is_cpu)
        return joined.masked_fill_(is_padding.view(*mask.shape, *[1] * others), self.pad_value)
