"""Persistent states in a checkpoint: joined over the ranks, and counted once after loading."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_mean

from lightning_gather._comm import CommContext, get_context
from lightning_gather._tree import map_tensors
from lightning_gather.metrics._sync._joining import LocalStates, join_metrics
from lightning_gather.metrics._sync._joint_sync import can_sync
from lightning_gather.metrics._sync._reading import read_local

_CALL = "save_checkpoint(metric states)"


def joined_state_dict(module: Module) -> dict[str, Any]:
    """The persistent states of the metrics in ``module``, joined over ranks, by ``state_dict`` key.

    Every rank must call this. It takes one gather for each process group among those metrics.
    """
    by_group: dict[Any, dict[str, Metric]] = {}
    for path, metric in _persistent_metrics(module).items():
        if stacked := _stacked_states(metric):
            warnings.warn(
                f"The checkpoint holds only rank 0's share of {path}{stacked[0]}: a tensor state "
                "with dist_reduce_fx=None has no joined form that a later update could add to.",
                stacklevel=2,
            )
        else:
            by_group.setdefault(metric.process_group, {})[path] = metric
    entries = {}
    for group, metrics in by_group.items():
        comm = get_context(group)
        with comm.preparing(_CALL):
            local = [_read_persistent(metric, path, comm) for path, metric in metrics.items()]
        for path, joined in zip(metrics, join_metrics(comm, _CALL, local), strict=True):
            for name, state in joined.states.items():
                is_list = isinstance(state, list)
                entries[path + name] = list(map(_copy, state)) if is_list else _copy(state)
    return entries


def count_loaded_states_once(module: Module) -> None:
    """Call this on every rank after each has loaded the same states. It does not communicate."""
    for metric in _persistent_metrics(module).values():
        _keep_on_first_rank(metric)


def count_copied_states_once(module: Module, checksum: Callable[[Any], int | None]) -> None:
    """The same for states that are alike on all ranks with no update, as after ``load_state_dict``.

    Every rank must call this.
    """
    for metric in _persistent_metrics(module).values():
        states = [getattr(metric, name) for name in _persistent_names(metric)]
        own = None if metric.update_count else checksum(states)
        by_rank = get_context(metric.process_group).handshake("the check of metric states", own)
        if own is not None and len(set(by_rank)) == 1:
            _keep_on_first_rank(metric)


def _keep_on_first_rank(metric: Metric) -> None:
    metric._computed = None
    for name in _persistent_names(metric) if get_context(metric.process_group).rank else ():
        default = metric._defaults[name]
        if not isinstance(default, Tensor):
            setattr(metric, name, [])
        elif metric._reductions[name] is not dim_zero_mean:  # of which each rank needs a copy
            setattr(metric, name, default.to(metric.device, copy=True))


def _persistent_metrics(module: Module) -> dict[str, Metric]:
    """Those whose states are shares of one whole, by the prefix of their keys."""
    metrics = {}
    for path, child in module.named_modules(remove_duplicate=False):
        if isinstance(child, MetricCollection):
            child.values(copy_state=False)  # hands each group's states to all its members
        elif isinstance(child, Metric) and _persistent_names(child):
            metrics[path and f"{path}."] = child
    return {
        path: metric
        for path, metric in metrics.items()
        if metric.sync_on_compute and can_sync(metric) and not metric._is_synced
    }


def _persistent_names(metric: Metric) -> list[str]:
    return [name for name, is_persistent in metric._persistent.items() if is_persistent]


def _stacked_states(metric: Metric) -> list[str]:
    return [
        name
        for name in _persistent_names(metric)
        if metric._reductions[name] is None and isinstance(metric._defaults[name], Tensor)
    ]


def _read_persistent(metric: Metric, path: str, comm: CommContext) -> LocalStates:
    """Lists keep their items, so that they stay lists that an update can append to."""
    local = read_local(metric, path, comm, (), (), getattr(metric, "_updates_at_merge", 0))
    reductions = {
        name: local.reductions[name] if isinstance(local.ordinary[name], Tensor) else None
        for name in _persistent_names(metric)
    }
    return local._replace(reductions=reductions)


def _copy(item: Any) -> Any:
    """The joined tensors are views of the gather's buffers, or this rank's own states."""
    return map_tensors(lambda tensor: tensor.detach().clone(), item)
