"""Finds the metrics that a run updates, and takes a step's updates back."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning_gather.metrics import JointSync


def find_metrics(trainer: Trainer) -> list[Metric]:
    found = (module for root in metric_owners(trainer) for module in root.modules())
    return list({id(metric): metric for metric in found if isinstance(metric, Metric)}.values())


def metric_owners(trainer: Trainer) -> list[Module]:
    """The LightningModule, and what it or a callback holds without registering it as a child."""
    holders = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    values = (value for holder in holders for value in vars(holder).values())
    held = (item for value in values for item in _items(value))
    return [trainer.lightning_module, *(x for x in held if isinstance(x, Module))]


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


@contextlib.contextmanager
def updates_dropped(metrics: Sequence[Metric]) -> Iterator[None]:
    """Put back states and counters. Caches stay as the updates leave them, as on other ranks."""
    snapshots = _take_snapshots(metrics)
    yield
    for metric, snapshot in zip(metrics, snapshots, strict=True):
        if not isinstance(metric, JointSync) or metric.dist_sync_fn is not None:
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
