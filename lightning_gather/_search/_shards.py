"""Embeddings that stay on their ranks, and what the ranks must know of each other's."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, short_name
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._precision import accumulation_dtype, full_precision
from lightning_gather._similarity import Tokens

Chunk = Tensor | Tokens  # a row is a vector, or a text with one for each token

_CPU = torch.device("cpu")


class _Summary(NamedTuple):
    """One rank's rows, as its peers learn of them."""

    chunks: int
    rows: int
    width: int
    is_double: bool
    peak: float  # the largest magnitude, or NaN
    device_type: str
    longest: int | None  # the most tokens in a row, if rows are texts


class Shard:
    """This rank's part of a matrix whose rows are spread over the ranks, in rank order.

    The part stays in the chunks that it came in, since joining them would double its memory.
    """

    def __init__(
        self, comm: CommContext, chunks: Sequence[Chunk], by_rank: Sequence[_Summary]
    ) -> None:
        self._chunks = [chunk.detach() for chunk in chunks if len(chunk)]
        self._chunk_starts = [0, *itertools.accumulate(map(len, self._chunks))]
        self.counts = [each.rows for each in by_rank]
        self.starts = [0, *itertools.accumulate(self.counts)]
        self.own = slice(self.starts[comm.rank], self.starts[comm.rank + 1])
        self.was_given = any(each.chunks for each in by_rank)  # if only with no rows
        self.width = max(each.width for each in by_rank)
        lengths = [each.longest for each in by_rank if each.longest is not None]
        self.longest = max(lengths, default=None)
        self.dtype = torch.float64 if any(each.is_double for each in by_rank) else torch.float32
        # Squares are summed, so values that would overflow there count as infinite.
        limit = math.sqrt(torch.finfo(self.dtype).max / max(1, self.width * (self.longest or 1)))
        self.spoiled_ranks = [
            rank for rank, each in zip(comm.ranks, by_rank, strict=True) if not each.peak < limit
        ]
        types = [each.device_type for each in by_rank]
        self.device = _own_device(comm, types, _first_accelerator(chunks))

    def __len__(self) -> int:
        return self.starts[-1]

    def take(self, rows: Tensor) -> Chunk:
        """Some of this rank's rows. ``rows`` counts from its first, rises, and is on the CPU."""
        first = bisect.bisect_right(self._chunk_starts, int(rows[0])) - 1
        last = bisect.bisect_right(self._chunk_starts, int(rows[-1]))
        starts = self._chunk_starts[first : last + 1]
        cuts = rows.numpy().searchsorted(starts).tolist()
        pieces: list[Any] = []
        for chunk, start, low, high in zip(self._chunks[first:last], starts, cuts, cuts[1:]):  # noqa: B905
            if isinstance(chunk, Tokens):
                pieces.append(chunk.take(rows[low:high] - start))
            elif high - low == len(chunk):
                pieces.append(chunk)
            elif high > low and rows[high - 1] - rows[low] == high - low - 1:
                pieces.append(chunk.narrow(0, int(rows[low]) - start, high - low))
            elif high > low:
                pieces.append(chunk.index_select(0, (rows[low:high] - start).to(chunk.device)))
        device = _first_accelerator(pieces)
        with full_precision("cpu"):  # its autocast cannot join tensors of the other half dtype
            if len(pieces) == 1:
                return pieces[0]
            if self.longest is not None:
                return Tokens.join(pieces)
            return torch.cat([each.to(device) for each in pieces])


def describe_shards(
    comm: CommContext, call: str, chunks: Mapping[str, Sequence[Chunk]], device: torch.device
) -> tuple[list[Shard], torch.device]:
    """A ``Shard`` for each list of chunks, and the device to search on. One exchange of headers.

    That is an accelerator if any rank has chunks on one, or names one as its ``device``.
    """
    with comm.preparing(call), full_precision("cpu"):
        own = [_summarise(short_name(call), name, each) for name, each in chunks.items()]
    by_rank = comm.handshake(call, [device.type, own])
    shards = []
    for index, (name, each) in enumerate(chunks.items()):
        summaries = [_Summary(*sides[index]) for _, sides in by_rank]
        shapes = [(rank, (x.rows, x.width)) for rank, x in zip(comm.ranks, summaries, strict=True)]
        _require_one_width(short_name(call), name, shapes, "rank")
        shards.append(Shard(comm, each, summaries))
    named = _own_device(comm, [device_type for device_type, _ in by_rank], device)
    return shards, next((each.device for each in shards if each.device != _CPU), named)


def check_widths(call: str, shards: Mapping[str, Shard]) -> None:
    if len({shard.width for shard in shards.values() if len(shard)}) > 1:
        widths = " but ".join(f"{name} have width {x.width}" for name, x in shards.items())
        raise ValueError(f"{call}: {widths}.")


def _summarise(call: str, name: str, chunks: Sequence[Chunk]) -> _Summary:
    _require_one_width(call, name, list(enumerate(tuple(each.shape) for each in chunks)), "update")
    filled = [each.detach() for each in chunks if len(each)]
    # Unlike `isfinite` on the whole, the extremes take no memory.
    extremes: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for chunk in filled:
        extremes.setdefault((chunk.device, chunk.dtype), []).extend(chunk.aminmax())
    peaks = [torch.stack(each).cpu().double().abs().max() for each in extremes.values()]
    return _Summary(
        len(chunks),
        sum(map(len, filled)),
        filled[0].shape[1] if filled else 0,
        accumulation_dtype(*(each.dtype for each in filled or chunks)) == torch.float64,
        float(torch.stack(peaks).max()) if peaks else 0,
        _first_accelerator(chunks).type,
        max((int(x.lengths.max()) for x in filled if isinstance(x, Tokens)), default=None),
    )


def _require_one_width(
    call: str, name: str, shapes: Sequence[tuple[int, tuple[int, ...]]], noun: str
) -> None:
    filled = [(source, shape) for source, shape in shapes if shape[0]]
    if len({shape[1] for _, shape in filled}) > 1:
        who = contrast(filled, noun)
        raise GatherMismatchError(f"{call}: {name} has shape {who}. Only dim 0 may differ.")


def _first_accelerator(chunks: Sequence[Chunk]) -> torch.device:
    return next((each.device for each in chunks if not each.is_cpu), _CPU)


def _own_device(comm: CommContext, types: Sequence[str], own: torch.device) -> torch.device:
    """A device of one type on all ranks, or their tensors would take different channels."""
    device_type = next((each for each in types if each != "cpu"), "cpu")
    return own if own.type == device_type else comm.device_for(device_type)
