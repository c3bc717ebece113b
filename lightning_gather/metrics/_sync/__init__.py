"""Joins the states of metrics over updates and ranks, in place of torchmetrics' own sync."""

from lightning_gather.metrics._sync._grouping import update_alike
from lightning_gather.metrics._sync._internals import check_private_names, has_stock_sync
from lightning_gather.metrics._sync._joining import JoinedStates
from lightning_gather.metrics._sync._joint_sync import (
    JointSync,
    NoDataError,
    allow_idle_rank,
    call_name,
    compute_context,
    no_data_message,
)
from lightning_gather.metrics._sync._lists import NestedListMetric, list_states
from lightning_gather.metrics._sync._prefetch import fetched_alone, fetched_together
from lightning_gather.metrics._sync._quirks import repair_states

__all__ = [
    "JoinedStates",
    "JointSync",
    "NestedListMetric",
    "NoDataError",
    "allow_idle_rank",
    "call_name",
    "check_private_names",
    "compute_context",
    "fetched_alone",
    "fetched_together",
    "has_stock_sync",
    "list_states",
    "no_data_message",
    "repair_states",
    "update_alike",
]
