"""Splits a batch into chunks of rows, and drops each chunk's padding."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather.losses._grad_cache._inputs import Batch


class Sides(NamedTuple):
    """Where a chunk may lose its columns of padding."""

    left: bool = False
    right: bool = False


class Chunk(NamedTuple):
    tensors: tuple[Tensor, ...]  # its piece of every tensor of the batch
    rows: int
    columns: slice  # those of the mask that it has kept
    is_filler: bool = False  # it repeats a row, so that the other ranks' chunks have a partner

    @property
    def length(self) -> int:
        return self.columns.stop - self.columns.start


def chunk_sizes(rows: int, chunk_size: int, count: int) -> list[int]:
    """``count`` sizes. A rank that needs fewer chunks spreads its rows over them."""
    if count == math.ceil(rows / chunk_size):
        return [min(chunk_size, rows - first) for first in range(0, rows, chunk_size)]
    return [rows // count + (index < rows % count) for index in range(count)]


def order_by_length(batch: Batch) -> list[int]:
    """Longest first, so that the later chunks fit into the memory that the first has freed."""
    negative_lengths = [start - end for start, end in batch.spans]
    return sorted(range(batch.rows), key=negative_lengths.__getitem__)


def split(batch: Batch, order: list[int] | None, sizes: list[int], sides: Sides) -> list[Chunk]:
    """Deal the rows in ``order``, or else all as they stand, to chunks of ``sizes`` rows.

    Padding between tokens stays, so that they keep their distances.
    """
    remaining = iter(range(batch.rows) if order is None else order)
    dealt = [list(itertools.islice(remaining, size)) for size in sizes]
    index = None if order is None else torch.tensor(order, dtype=torch.long, device="cpu")
    columns = [_columns_of(batch, rows, sides) for rows in dealt]

    def pieces_of(tensor: Tensor) -> Sequence[Tensor]:
        if (counts := batch.flat.get(id(tensor))) is not None:
            totals = [sum(counts[row] for row in rows) for rows in dealt]
            return take(tensor, _items_of(index, counts)).split(totals)
        if (counts := batch.offsets.get(id(tensor))) is not None:
            return [_offsets_of(rows, counts, tensor) for rows in dealt]
        if tensor.shape[:1] != (batch.rows,):
            return [tensor] * len(sizes)
        pieces = take(tensor, index).split(sizes)
        if batch.mask is None or tensor.shape[:2] != batch.mask.shape:
            return pieces
        return [piece[:, kept].contiguous() for piece, kept in zip(pieces, columns, strict=True)]

    tensors = zip(*map(pieces_of, batch.tensors), strict=True)
    return list(itertools.starmap(Chunk, zip(tensors, sizes, columns, strict=True)))


def take(tensor: Tensor, rows: Tensor | None) -> Tensor:
    """``tensor[rows]``, or all of it for None. ``rows`` is on the host."""
    if rows is None:
        return tensor
    return tensor.index_select(0, rows.to(tensor.device, non_blocking=True))


def _columns_of(batch: Batch, rows: list[int], sides: Sides) -> slice:
    if batch.mask is None:
        return slice(0, 0)
    length = batch.mask.shape[1]
    start = min((batch.spans[row][0] for row in rows), default=length)
    end = max((batch.spans[row][1] for row in rows), default=0)
    if start >= end:  # an encoder may not take a chunk with no columns
        return slice(0, length)
    return slice(start if sides.left else 0, end if sides.right else length)


def _items_of(rows: Tensor | None, counts: list[int]) -> Tensor | None:
    """Where the items of ``rows`` stand in a flat input."""
    if rows is None:
        return None
    sizes = torch.tensor(counts, dtype=torch.long, device="cpu")
    moves = sizes.cumsum(0)[rows] - sizes[rows].cumsum(0)
    moves = moves.repeat_interleave(sizes[rows])
    return moves + torch.arange(len(moves), device="cpu")


def _offsets_of(rows: list[int], counts: list[int], whole: Tensor) -> Tensor:
    bounds = list(itertools.accumulate((counts[row] for row in rows), initial=0))
    offsets = bounds if len(whole) > len(counts) else bounds[:-1]
    return torch.tensor(offsets, dtype=whole.dtype, device="cpu").to(
        whole.device, non_blocking=True
    )
