"""The last exchange of a loss: gradients to their owners, and a few totals to everyone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_gather.collectives._routing import Route
from lightning_gather.collectives._transport import reduce_everywhere, sum_to_owners

# Up to this size, copying the data to put the totals in it costs less than a second exchange.
_FUSED_BYTES = 2**21


def sum_with_totals(
    route: Route, flat: Tensor, sizes: Sequence[int], totals: Tensor
) -> tuple[Tensor, Tensor]:
    """``sum_to_owners`` of ``flat``, and the sum of ``totals``, of which all get the same bits."""
    if route.size == 1 or flat.nbytes + totals.nbytes * route.size**2 > _FUSED_BYTES:
        return sum_to_owners(route, flat, sizes), reduce_everywhere(route, totals)
    # A slot for each rank, because each owner's sum may run over the ranks in another order.
    slots = totals.new_zeros(route.size, len(totals))
    slots[route.rank] = totals
    pieces = [part for own in flat.split_with_sizes(list(sizes)) for part in (own, slots.view(-1))]
    summed = sum_to_owners(route, torch.cat(pieces), [size + slots.numel() for size in sizes])
    own_size = sizes[route.rank]
    return summed[:own_size], summed[own_size:].view_as(slots).clone().sum(0)
