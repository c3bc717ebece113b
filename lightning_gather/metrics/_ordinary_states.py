"""States from ``add_state`` as data for a gather, and back again through their reductions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat

from lightning_gather.collectives._structure import Rows

Reduction = Callable[[Any], Any] | None


def pack_state(state: Tensor | list[Any], reduction: Reduction) -> Any:
    if isinstance(state, Tensor):
        # As a row of its own, since a rank with no update holds the default's dtype and shape.
        return Rows([state])
    if reduction is dim_zero_cat:
        return dim_zero_cat(state) if state else None
    return Rows(state)


def reduce_state(gathered: Any, local: Tensor | list[Any], reduction: Reduction) -> Any:
    """What torchmetrics' own sync would leave in the state."""
    if not isinstance(local, Tensor):
        if not isinstance(gathered, Rows):
            return [] if gathered is None else gathered
        return reduction(list(gathered)) if reduction and gathered else list(gathered)
    if reduction is dim_zero_cat:
        return dim_zero_cat([state for state in gathered if state.numel()] or [local])
    stacked = torch.stack(torch.broadcast_tensors(*gathered))
    return reduction(stacked) if reduction else stacked
