"""Tensors of any dtype and layout as flat bytes, which every backend can carry."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order: a view of a plain contiguous tensor, or else a copy."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    # Not `view(-1)`: a one-element tensor counts as contiguous with any stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def fuse(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The bytes of ``tensors`` end to end on ``device``."""
    if not tensors:
        return torch.empty(0, dtype=torch.uint8, device=device)
    pieces = [as_bytes(tensor).to(device) for tensor in tensors]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def unfuse(fused: Tensor, sinks: Sequence[Tensor]) -> None:
    """Fill ``sinks`` from bytes that ``fuse`` made of tensors of their shapes."""
    pieces = fused.split_with_sizes([sink.nbytes for sink in sinks])
    for sink, piece in zip(sinks, pieces, strict=True):
        if piece.storage_offset() % sink.itemsize:
            piece = piece.clone()  # a view as a wider dtype must be aligned
        sink.copy_(piece.view(sink.dtype).view_as(sink))


def count_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def split_into_chunks(tensors: Sequence[Tensor], limit: int | None) -> list[list[Tensor]]:
    """Group views of ``tensors`` into chunks of at most ``limit`` bytes, or of one element.

    The cuts follow from shapes and dtypes alone, so sender and receiver make the same ones.
    """
    if limit is None:
        return [list(tensors)]
    chunks: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        for piece in _cut(tensor, limit):
            if piece.nbytes > room:
                chunks.append([])
                room = limit
            chunks[-1].append(piece)
            room -= piece.nbytes
    return chunks


def _cut(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    if tensor.nbytes <= limit or tensor.ndim == 0:
        yield tensor
    elif rows := limit // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor.unbind():
            yield from _cut(row, limit)
