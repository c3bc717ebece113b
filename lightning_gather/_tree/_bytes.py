"""Tensors of any dtype and layout as flat bytes, which every backend can carry.

A source is a tensor whose elements travel in row-major order. Its sink is a uint8 view of the
result with as many bytes, and is flat unless the result is padded or joined along an inner dim.
"""

import ctypes
import itertools
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

ALIGNMENT = 16  # the widest element
_NBYTES = operator.attrgetter("nbytes")
_CPU = torch.device("cpu")


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order: a view of a plain contiguous tensor, or else a copy."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    # Not `view(-1)`: a one-element tensor counts as contiguous with any stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def read_bytes(tensor: Tensor) -> bytes:
    """A CPU tensor's elements. By address where possible, as operators dominate a small gather."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) and tensor.data_ptr():
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
    return as_bytes(tensor).numpy().tobytes()


def tensor_from_bytes(raw: bytes, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A CPU tensor that owns its memory, which one from ``torch.frombuffer`` does not."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    address = tensor.data_ptr()
    assert len(raw) == (tensor.nbytes if address else 0)  # a fake tensor has no memory
    ctypes.memmove(address, raw, len(raw))
    return tensor


def wrap_bytes(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def fuse(sources: Sequence[Tensor], device: torch.device) -> Tensor:
    """The bytes of ``sources`` end to end. They are on ``device``."""
    if not sources:
        return torch.empty(0, dtype=torch.uint8, device=device)
    pieces = list(map(as_bytes, sources))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def unfuse(fused: Tensor, sinks: Sequence[Tensor]) -> None:
    """Deal the bytes of ``fused`` to ``sinks``."""
    sizes = [sink.nbytes for sink in sinks]
    if {(sink.ndim, sink.is_cpu) for sink in sinks} == {(1, fused.is_cpu)}:
        torch.split_with_sizes_copy(fused, sizes, out=list(sinks))  # one kernel on a GPU
        return
    for sink, piece in zip(sinks, fused.split_with_sizes(sizes), strict=True):
        sink.copy_(piece.view_as(sink))


def pour(source: Tensor, sink: Tensor) -> None:
    """Copy a source into its sink, with no buffer between them."""
    sink.view(source.dtype).view(source.shape).copy_(source)


def is_flat(sinks: Sequence[Tensor]) -> bool:
    """Whether a backend can write straight into ``sinks``."""
    return len(sinks) == 1 and sinks[0].ndim == 1


def as_one(tensors: Sequence[Tensor]) -> Tensor | None:
    """``tensors`` as one flat view, if they lie end to end in one allocation."""
    first = tensors[0]
    start = end = first.data_ptr()
    if not start:  # autograd has zeros that take no memory
        return None
    for tensor in tensors:
        if tensor.data_ptr() != end or tensor.dtype != first.dtype or not tensor.is_contiguous():
            return None
        if tensor.is_conj() or tensor.is_neg():
            return None
        end += tensor.nbytes
    if first.untyped_storage().data_ptr() != tensors[-1].untyped_storage().data_ptr():
        return None  # separate allocations that happen to touch
    return first.as_strided(((end - start) // first.itemsize,), (1,))


def count_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(map(_NBYTES, tensors))


def in_chunks(
    streams: Sequence[Sequence[Tensor]], limit: int
) -> Iterator[Sequence[Sequence[Tensor]]]:
    """The next chunk of every stream at each step, or nothing for one that has ended."""
    return itertools.zip_longest(*(_split(each, limit) for each in streams), fillvalue=())


def _split(tensors: Sequence[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Views of ``tensors``, in groups of at most ``limit`` bytes, or else of ``ALIGNMENT``.

    The cuts follow from the sizes in bytes alone, so sources and their sinks get the same ones.
    """
    limit = max(limit, ALIGNMENT)
    chunk: list[Tensor] = []
    room = limit
    for tensor in tensors:
        start, end, itemsize = 0, tensor.nbytes, tensor.itemsize
        while start < end:
            taken = end - start if end - start <= room else room - room % ALIGNMENT
            if taken:
                chunk += _elements(tensor, start // itemsize, (start + taken) // itemsize)
                start, room = start + taken, room - taken
            else:
                yield chunk
                chunk, room = [], limit
    if chunk:
        yield chunk


def _elements(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """Views that hold a range of the elements in row-major order."""
    if stop - start in (0, tensor.numel()):
        return [tensor] if stop > start else []
    if tensor.is_contiguous() or tensor.ndim == 1:
        return [tensor.view(-1)[start:stop]]
    width = tensor.numel() // len(tensor)
    (first, head), (last, tail) = divmod(start, width), divmod(stop, width)
    if first == last:
        return _elements(tensor[first], head, tail)
    views = _elements(tensor[first], head, width) if head else []
    if (whole_rows := tensor[first + bool(head) : last]).numel():
        views.append(whole_rows)
    return views + (_elements(tensor[last], 0, tail) if tail else [])
