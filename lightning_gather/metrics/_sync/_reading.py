"""Reads what a metric holds on this rank."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gather._comm import LOCAL, CommContext
from lightning_gather.metrics._sync._internals import is_stock
from lightning_gather.metrics._sync._joining import LocalStates

_SETTING_TYPES = (bool, int, float, str, type(None))


def read_local(
    metric: Metric,
    path: str,
    comm: CommContext,
    gather_names: Sequence[str],
    left_out: Sequence[str],
    averaged_updates: int,
) -> LocalStates:
    """``averaged_updates`` is the number of updates when ``forward`` last merged the states."""
    cls, own = type(metric), vars(metric)
    states: dict[str, Any] = metric.metric_state
    reductions: dict[str, Any] = {
        name: reduction
        for name, reduction in metric._reductions.items()
        if name not in gather_names and comm is not LOCAL
    }
    for name in (*reductions, *gather_names):
        if not isinstance(states[name], (Tensor, list, tuple)):
            raise TypeError(
                f"The state {path}{name} must stay a tensor or a list, "
                f"but is a {type(states[name]).__name__}."
            )
    # States also arrive without an update, as from a checkpoint or `merge_state`.
    has_data = metric.update_called or not all(
        _is_default(state, metric._defaults[name]) for name, state in states.items()
    )
    settings = ", ".join(
        f"{name}={own[name]!r}"
        for name in _setting_names(cls)
        if name in own and isinstance(own[name], _SETTING_TYPES)
    )
    return LocalStates(
        path,
        f"{cls.__name__}[{', '.join(states)}]",
        f"{cls.__name__}({settings})" if settings else "",
        has_data,
        averaged_updates if averaged_updates == metric.update_count else 0,
        is_stock(cls),
        states,
        reductions,
        {name: states[name] for name in gather_names if name not in left_out},
    )


def _is_default(state: Any, default: Any) -> bool:
    if not isinstance(state, Tensor):
        return not state
    return isinstance(default, Tensor) and torch.equal(state, default.to(state.device))


@functools.cache
def _setting_names(cls: type[Metric]) -> tuple[str, ...]:
    """A stock metric's arguments. Those of other metrics may rightly differ by rank."""
    return tuple(inspect.signature(cls.__init__).parameters) if is_stock(cls) else ()
