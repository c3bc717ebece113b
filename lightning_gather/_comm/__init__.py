"""The only part that communicates. Everything goes through a ``CommContext``."""

from lightning_gather._comm._autograd import graph_anchor, keep_backward_in_order, note_result
from lightning_gather._comm._context import CommContext
from lightning_gather._comm._gather import gather_tree
from lightning_gather._comm._groups import (
    LOCAL,
    can_communicate,
    count_ranks,
    get_context,
    get_world_context,
    join_world,
    make_context,
    name_group,
    place_in_world,
    use_context,
    world_device,
)
from lightning_gather._comm._handshake import FREE, PartnerNeeded, short_name
from lightning_gather._comm._offers import Offer
from lightning_gather._comm._operators import gather_stacks
from lightning_gather._comm._planning import GatherOptions, check_layout_options
from lightning_gather._comm._step import StepState, current_step, use_step
from lightning_gather._comm._watching import DirectCall, watch_collectives

__all__ = [
    "FREE",
    "LOCAL",
    "CommContext",
    "DirectCall",
    "GatherOptions",
    "Offer",
    "PartnerNeeded",
    "StepState",
    "can_communicate",
    "check_layout_options",
    "count_ranks",
    "current_step",
    "gather_stacks",
    "gather_tree",
    "get_context",
    "get_world_context",
    "graph_anchor",
    "join_world",
    "keep_backward_in_order",
    "make_context",
    "name_group",
    "note_result",
    "place_in_world",
    "short_name",
    "use_context",
    "use_step",
    "watch_collectives",
    "world_device",
]
