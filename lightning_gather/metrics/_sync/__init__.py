"""Joins the states of metrics over updates and ranks, in place of torchmetrics' own sync."""

from lightning_gather.metrics._sync._checkpoints import (
    count_copied_states_once,
    count_loaded_states_once,
    joined_state_dict,
)
from lightning_gather.metrics._sync._grouping import update_alike
from lightning_gather.metrics._sync._internals import check_private_names, has_stock_sync
from lightning_gather.metrics._sync._joining import JoinedStates
from lightning_gather.metrics._sync._joint_sync import (
    JointSync,
    NoDataError,
    allow_idle_rank,
    call_name,
    compute_context,
    has_joint_sync,
    no_data_message,
)
from lightning_gather.metrics._sync._lists import NestedListMetric, list_states
from lightning_gather.metrics._sync._prefetch import fetched_alone, fetched_by_group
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
    "count_copied_states_once",
    "count_loaded_states_once",
    "fetched_alone",
    "fetched_by_group",
    "has_joint_sync",
    "has_stock_sync",
    "joined_state_dict",
    "list_states",
    "no_data_message",
    "repair_states",
    "update_alike",
]
