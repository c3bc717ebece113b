"""Gathers the states of metrics ahead of their ``compute``, for many of them at once."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_gather._comm import CommContext, get_context
from lightning_gather.metrics._sync._joining import join_metrics
from lightning_gather.metrics._sync._joint_sync import (
    JointSync,
    call_name,
    compute_context,
    compute_gathers,
    read_states,
)


@contextlib.contextmanager
def fetched_by_group(call: str, metrics: Mapping[str, JointSync]) -> Iterator[None]:
    """Gather for all of ``metrics`` at once, so that their ``compute`` need not.

    That takes one gather for each process group among them. The keys are their paths.
    """
    by_group: dict[Any, dict[str, JointSync]] = {}
    for path, metric in metrics.items():
        if compute_gathers(metric) and _is_unfetched(metric):
            by_group.setdefault(metric.process_group, {})[path] = metric
    with contextlib.ExitStack() as stack:
        for group, members in by_group.items():
            if any(metric._computed is None for metric in members.values()):
                stack.enter_context(_fetched(get_context(group), call, members))
        yield


def fetched_alone(metric: JointSync) -> contextlib.AbstractContextManager[None]:
    """Around one metric's ``compute``. Unlike ``sync``, it leaves sharded states where they are."""
    if not _is_unfetched(metric) or metric._computed is not None:
        return contextlib.nullcontext()
    return _fetched(compute_context(metric), call_name(metric), {"": metric})


def _is_unfetched(metric: JointSync) -> bool:
    return metric._jointly_fetched is None and not metric._is_synced


@contextlib.contextmanager
def _fetched(comm: CommContext, call: str, members: Mapping[str, JointSync]) -> Iterator[None]:
    with comm.preparing(call):
        local = [
            read_states(metric, path, comm, metric._sharded_state_names)
            for path, metric in members.items()
        ]
    for metric, joined in zip(members.values(), join_metrics(comm, call, local), strict=True):
        vars(metric).update(_jointly_fetched=joined, _computed=None)
    try:
        yield
    finally:
        for metric in members.values():
            vars(metric).pop("_jointly_fetched", None)
