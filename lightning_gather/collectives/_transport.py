"""Moves and sums tensors whose sizes the ranks have already agreed on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from lightning_gather.collectives import _fused, _pairwise
from lightning_gather.collectives._bytes import in_chunks
from lightning_gather.collectives._routing import Channel, Route


class _Algorithms(Protocol):
    """What the functions of these names below need of a backend, on the channel's device."""

    def gather_frames(self, channel: Channel, own: bytearray) -> bytes: ...

    def exchange_blocks(
        self,
        channel: Channel,
        sources: Sequence[Tensor],
        sinks: Sequence[Sequence[Tensor]],
        dst: int | None,
        is_chunk: bool,
    ) -> None: ...

    def sum_to_owners(self, channel: Channel, flat: Tensor, sizes: Sequence[int]) -> Tensor: ...

    def reduce_everywhere(self, channel: Channel, flat: Tensor, maximum: bool) -> Tensor: ...


def _algorithms(channel: Channel) -> _Algorithms:
    return _pairwise if channel.pairwise else _fused


@contextlib.contextmanager
def communicating(call: str) -> Iterator[None]:
    """Name the call in a failure of the backend."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RuntimeError(
            f"{call}: the exchange with the other ranks failed. A rank has died, or did not make "
            f"this call within the group's timeout. The backend said: {error}"
        ) from error


def gather_frames(channel: Channel, own: bytearray) -> bytes:
    """Every rank's ``own``, which has one size on all, end to end."""
    return _algorithms(channel).gather_frames(channel, own)


def exchange_blocks(
    channel: Channel,
    sources: Sequence[Tensor],
    sinks: Sequence[Sequence[Tensor]],
    dst: int | None = None,
    chunk_bytes: int | None = None,
) -> None:
    """Fill ``sinks[rank]`` from each rank's ``sources``, this rank's too.

    With ``dst`` only that member receives. The others read just the sizes of their sinks.
    """
    exchange = _algorithms(channel).exchange_blocks
    if chunk_bytes is None:
        if any(sinks):
            exchange(channel, sources, sinks, dst, False)
        return
    for source_chunk, *sink_chunks in in_chunks((sources, *sinks), chunk_bytes // len(sinks)):
        exchange(channel, source_chunk, sink_chunks, dst, True)


def sum_to_owners(route: Route, flat: Tensor, sizes: Sequence[int]) -> Tensor:
    """Sum ``flat`` over the ranks, and give each its own stretch, of ``sizes[rank]`` elements."""
    if route.size == 1 or not any(sizes):
        return flat
    if flat.is_complex():  # NCCL sums only real numbers
        reals = torch.view_as_real(flat.resolve_conj()).reshape(-1)
        total = sum_to_owners(route, reals, [2 * size for size in sizes])
        return torch.complex(total[0::2], total[1::2])
    channel = route.channel_for(flat.device.type)
    staged = flat.to(channel.device).contiguous()
    return _algorithms(channel).sum_to_owners(channel, staged, sizes).to(flat.device)


def reduce_everywhere(route: Route, flat: Tensor, *, maximum: bool = False) -> Tensor:
    """The sum, or the maximum, of ``flat`` over the ranks. All get the same bits."""
    if route.size == 1:
        return flat
    channel = route.channel_for(flat.device.type)
    staged = flat.to(channel.device).contiguous()
    return _algorithms(channel).reduce_everywhere(channel, staged, maximum).to(flat.device)
