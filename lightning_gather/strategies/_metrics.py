"""Finds and fuses the metrics that a run updates, and takes a step's updates back."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

from lightning_gather._lightning import require
from lightning_gather.metrics import fuse_sync, has_joint_sync
from lightning_gather.strategies._attributes import holders_of, walk_attributes


def find_metrics(trainer: Trainer, *, fuse: bool = False) -> list[Metric]:
    return list(name_metrics(trainer, fuse=fuse).values())


def name_metrics(trainer: Trainer, *, fuse: bool) -> dict[str, Metric]:
    """Every metric that the module, a callback or the datamodule leads to, once, by its path."""
    found: dict[int, tuple[str, Metric]] = {}
    for path, _, value in walk_attributes(trainer, holders_of(trainer)):
        if issubclass(type(value), Metric | MetricCollection):
            if fuse:
                fuse_for_trainer(value)
            for name, member in value.named_modules(prefix=".".join(map(str, path))):
                if isinstance(member, Metric):
                    found.setdefault(id(member), (name, member))
    named: dict[str, Metric] = {}
    for name, metric in found.values():  # two callbacks may be of one class
        named[name if name not in named else f"{name}#{len(named)}"] = metric
    return named


def fuse_for_trainer(owner: Module) -> None:
    fuse_sync(owner, keep_cache=True)  # existing code reads a result again on rank 0 alone


@contextlib.contextmanager
def fused_at_first_sync() -> Iterator[None]:
    """Fuse a metric that no search has found, such as a hook's local one, as it starts to sync."""
    stock: Any = Metric.sync_context

    def fuse_and_sync(metric: Metric, *args: Any, **kwargs: Any) -> Any:
        kind = type(metric)
        if kwargs.get("should_sync", True):
            fuse_for_trainer(metric)
        method = stock if type(metric) is kind else type(metric).sync_context
        return method(metric, *args, **kwargs)

    Metric.sync_context = fuse_and_sync  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Metric.sync_context = stock  # type: ignore[method-assign]


def unshare_states(metrics: Sequence[Metric]) -> None:
    """Spawned ranks get one shared copy of each tensor, and Lightning parts only the weights."""
    for metric in metrics:
        for state in metric.metric_state.values():
            if isinstance(state, Tensor) and state.is_cpu and state.is_shared():
                state.data = state.data.clone()  # a compute group's members hold this object


def has_cached_result(metric: Metric) -> bool:
    """Then its ``compute`` does not communicate, so all ranks must answer alike."""
    require(metric, "_computed")
    return metric._computed is not None


def drop_cached_result(metric: Metric) -> None:
    if has_cached_result(metric):
        metric._computed = None


def needs_equal_updates(metric: Metric, has_updates: bool) -> bool:
    """torchmetrics' own sync fails on lists of unequal length, and on states never shaped."""
    states = metric.metric_state.values()
    is_fragile = any(isinstance(state, list) or not has_updates for state in states)
    return is_fragile and metric.sync_on_compute and not has_joint_sync(metric)


def count_paired_items(metric: Metric) -> int:
    """The items of lists that torchmetrics' own sync gathers one by one, so ranks must agree."""
    if has_joint_sync(metric) or not metric.sync_on_compute:
        return 0
    require(metric, "_reductions")
    states = metric.metric_state.items()
    lists = ((name, state) for name, state in states if isinstance(state, list))
    return sum(len(state) for name, state in lists if metric._reductions[name] is not dim_zero_cat)


@contextlib.contextmanager
def updates_dropped(metrics: Sequence[Metric]) -> Iterator[None]:
    """Put back states and counters. Caches stay as the updates leave them, as on other ranks."""
    snapshots = _take_snapshots(metrics)
    yield
    for metric, snapshot in zip(metrics, snapshots, strict=True):
        if not has_joint_sync(metric):
            _add_hollow_items(metric, snapshot)
        for name, value in snapshot.items():
            setattr(metric, name, value)


def _take_snapshots(metrics: Sequence[Metric]) -> list[dict[str, Any]]:
    states = [metric.metric_state for metric in metrics]
    # One copy of each, since the members of a compute group share their states.
    unique = {id(state): state for named in states for state in named.values()}
    with torch.inference_mode(False):  # training goes on to update its own metrics in place
        copies = {
            key: state.detach().clone() if isinstance(state, Tensor) else copy.copy(state)
            for key, state in unique.items()
        }
    return [
        {name: count for name, count in vars(metric).items() if type(count) is int}
        | {name: copies[id(state)] for name, state in named.items()}
        for metric, named in zip(metrics, states, strict=True)
    ]


def _add_hollow_items(metric: Metric, snapshot: dict[str, Any]) -> None:
    """torchmetrics' own sync needs each rank's lists to agree in length and dtype."""
    for name, state in metric.metric_state.items():
        if isinstance(state, list):
            added = state[len(snapshot[name]) :]  # none, if a member of its group came first
            snapshot[name] += [torch.atleast_1d(x)[:0] for x in added if isinstance(x, Tensor)]
