"""Splits an encoder's arguments into chunks of rows, and drops each chunk's padding."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gather._tree import flatten_node


@dataclass
class Chunks:
    tensors: list[tuple[Tensor, ...]]  # for each chunk, its piece of every input tensor
    sizes: list[int]  # the rows in each chunk
    order: Tensor | None = None  # the input rows as the chunks hold them, if they were sorted
    mask: Tensor | None = None  # (rows, length), in the inputs' order
    columns: list[slice] | None = None  # those of the mask that each chunk has kept


def chunk_sizes(rows: int, chunk_size: int, count: int) -> list[int]:
    """``count`` sizes. A rank that needs fewer chunks spreads its rows over them."""
    size = chunk_size if count == math.ceil(rows / chunk_size) else math.ceil(rows / count)
    return [max(0, min(size, rows - index * size)) for index in range(count)]


def split_rows(tensors: Sequence[Tensor], sizes: list[int]) -> Chunks:
    rows = sum(sizes)
    pieces = [x.split(sizes) if x.shape[:1] == (rows,) else [x] * len(sizes) for x in tensors]
    return Chunks(list(zip(*pieces, strict=True)), sizes)


def split_by_length(tensors: Sequence[Tensor], sizes: list[int], mask: Tensor) -> Chunks:
    """Put rows of like length together, and cut each chunk to the columns that hold its tokens.

    ``mask`` is ``(rows, length)``. Padding between tokens stays, so that they keep their distances.
    """
    rows, length = mask.shape
    if not mask.numel():
        whole = [slice(0, length)] * len(sizes)
        return Chunks(split_rows(tensors, sizes).tensors, sizes, None, mask, whole)
    columns, is_token = torch.arange(length, device=mask.device), mask != 0
    starts = torch.where(is_token, columns, length).amin(1)
    ends = torch.where(is_token, columns + 1, 0).amax(1)
    spans, order = torch.stack([starts, ends]), None
    if max(sizes) < rows:
        # Longest first, so that the later chunks fit into the memory that the first has freed.
        order = (starts - ends).argsort(stable=True)
        spans = spans[:, order]
    chunks = split_rows([take(x, order) if x.shape[:1] == (rows,) else x for x in tensors], sizes)
    row_starts, row_ends = map(iter, spans.tolist())  # the one wait for the device
    has_tokens = [x.shape[:2] == mask.shape for x in tensors]
    trimmed, kept_columns = [], []
    for size, pieces in zip(sizes, chunks.tensors, strict=True):
        start = min(itertools.islice(row_starts, size), default=length)
        end = max(itertools.islice(row_ends, size), default=0)
        kept = slice(start, end) if start < end else slice(0, length)
        pairs = zip(pieces, has_tokens, strict=True)
        trimmed.append(tuple(x[:, kept].contiguous() if is_cut else x for x, is_cut in pairs))
        kept_columns.append(kept)
    return Chunks(trimmed, sizes, order, mask, kept_columns)


def take(tensor: Tensor, rows: Tensor | None) -> Tensor:
    """``tensor[rows]``, or all of it for None."""
    if rows is None:
        return tensor
    return tensor.index_select(0, rows.to(tensor.device, non_blocking=rows.is_cpu))


def count_rows(tensors: Sequence[Tensor]) -> int:
    for tensor in tensors:
        if tensor.ndim:
            return len(tensor)
    raise ValueError("chunked_forward needs a tensor with rows among the encoder's arguments.")


def find_mask(name: Any, encoder: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """The one input that is a keyword, a parameter, a key or a field called ``name``."""
    if not isinstance(name, str):
        raise TypeError(
            "chunk_mask must be the name of the padding mask, such as 'attention_mask', but got a "
            f"{type(name).__name__}."
        )
    if name.endswith("key_padding_mask"):
        raise ValueError(
            f"chunk_mask must name a mask that is 0 for padding, but in torch {name} is 0 for "
            "tokens. Wrap the encoder in a function that takes a mask of the tokens under another "
            "name."
        )
    named = [*_named_values((args, kwargs)), *_positional_names(encoder, args)]
    found = list({id(value): value for key, value in named if key == name}.values())
    if not found:
        names = sorted({str(key) for key, value in named if isinstance(value, Tensor)})
        raise ValueError(f"chunk_mask={name!r} is not among the named input tensors, {names}.")
    if len(found) > 1:
        raise ValueError(
            f"chunk_mask={name!r} names {len(found)} inputs. Encode each in a call of its own."
        )
    mask = found[0]
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        got = tuple(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"chunk_mask={name!r} must name a tensor of shape (rows, length), but got {got}."
        )
    return mask


def _named_values(data: Any) -> Iterator[tuple[Any, Any]]:
    if (node := flatten_node(data)) is not None:
        yield from zip(node.keys or (), node.children, strict=False)
        for child in node.children:
            yield from _named_values(child)


def _positional_names(encoder: Any, args: Sequence[Any]) -> list[tuple[str, Any]]:
    function = encoder.forward if isinstance(encoder, nn.Module) else encoder
    with contextlib.suppress(TypeError, ValueError):  # a built-in function may have no signature
        return list(inspect.signature(function).bind_partial(*args).arguments.items())
    return []
