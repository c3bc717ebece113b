"""Sums over ranks of many tensors at once: the gradients of a gather, and the end of a loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_gather._comm._channels import Topology
from lightning_gather._comm._transport import all_reduce, reduce_scatter
from lightning_gather._precision import accumulation_dtype
from lightning_gather._tree import as_one, in_chunks

# Up to this size, copying the data to put the totals in it costs less than a second exchange.
_FUSED_BYTES = 2**21


def sum_pieces(
    comm: Topology, pieces: Sequence[Sequence[Tensor]], chunk_bytes: int | None
) -> list[Tensor]:
    """The pieces that this rank owns, ``pieces[comm.rank]``, each summed over the ranks.

    The sums run in at least float32, with one exchange for each device type and precision.
    """
    totals = [piece.new_empty(piece.shape) for piece in pieces[comm.rank]]
    # For each device type and precision: the totals, and then each owner's pieces.
    lanes: dict[tuple[str, torch.dtype], list[list[Tensor]]] = {}
    for stream, tensors in [*enumerate(pieces, 1), (0, totals)]:
        for tensor in filter(Tensor.numel, tensors):
            key = tensor.device.type, accumulation_dtype(tensor.dtype)
            if key not in lanes:
                lanes[key] = [[] for _ in range(1 + comm.size)]
            lanes[key][stream].append(tensor)
    for (_, dtype), lane in lanes.items():
        # A chunk is staged twice, as sent and as received.
        chunks = in_chunks(lane, chunk_bytes // (2 * comm.size)) if chunk_bytes else [lane]
        for sinks, *by_owner in chunks:
            _sum_into(sinks, comm, by_owner, dtype)
    return totals


def _sum_into(
    sinks: Sequence[Tensor],
    comm: Topology,
    by_owner: Sequence[Sequence[Tensor]],
    dtype: torch.dtype,
) -> None:
    pieces = [piece for owned in by_owner for piece in owned]
    flat = as_one(pieces)
    if flat is None:
        flat = torch.cat([piece.to(pieces[0].device, dtype).reshape(-1) for piece in pieces])
    sizes = [sum(map(Tensor.numel, owned)) for owned in by_owner]
    total = reduce_scatter(comm, flat.to(dtype), sizes).wait()
    for sink, summed in zip(
        sinks, total.split_with_sizes([*map(Tensor.numel, sinks)]), strict=True
    ):
        sink.copy_(summed.view_as(sink))


def reduce_scatter_with_totals(
    comm: Topology, flat: Tensor, sizes: Sequence[int], totals: Tensor
) -> tuple[Tensor, Tensor]:
    """``reduce_scatter`` of ``flat``, and the sum of ``totals``, of which all get the same bits."""
    if comm.size == 1 or flat.nbytes + totals.nbytes * comm.size**2 > _FUSED_BYTES:
        return reduce_scatter(comm, flat, sizes).wait(), all_reduce(comm, totals)
    # A slot for each rank, because each owner's sum may run over the ranks in another order.
    slots = totals.new_zeros(comm.size, len(totals))
    slots[comm.rank] = totals
    pieces = [part for own in flat.split_with_sizes(list(sizes)) for part in (own, slots.view(-1))]
    summed = reduce_scatter(
        comm, torch.cat(pieces), [size + slots.numel() for size in sizes]
    ).wait()
    own_size = sizes[comm.rank]
    return summed[:own_size], summed[own_size:].view_as(slots).clone().sum(0)
