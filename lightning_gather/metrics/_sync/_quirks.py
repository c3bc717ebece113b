"""Stock metrics whose ``compute`` needs more than torchmetrics' own sync gives it."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gather.metrics._sync._internals import is_stock

_Repair: TypeAlias = Callable[[Metric, Any], Any]


def repair_states(metric: Metric, states: dict[str, Any]) -> dict[str, Any]:
    """The joined ``states``, with any other attribute that must change while they are in place."""
    cls: type = type(metric)
    return states | {
        name: repair(metric, states.get(name, getattr(metric, name, None)))
        for name, repair in _repairs_for(cls).items()
    }


def _one_item(metric: Metric, state: Any) -> Any:
    return [state] if isinstance(state, Tensor) else state


def _item_per_row(metric: Metric, state: Any) -> Any:
    return list(state)


def _own_dtype(metric: Metric, dtype: Any) -> Any:
    return dtype or metric.dtype


def _any_tensor(metric: Metric, tensor: Any) -> Any:
    return torch.zeros((), device=metric.device) if tensor is None else tensor


def _no_lone_row(metric: Metric, state: Tensor) -> Tensor:
    return state.squeeze(0) if state.ndim == 2 else state


def _nonzero_scale(metric: Metric, scales: Tensor | None) -> Tensor | None:
    if scales is None or scales.ndim != 2:  # older releases have no such state
        return scales
    return scales.where(scales.any(0), 1)


# By name, since some of these classes exist only with an optional package.
_REPAIRS: dict[str, dict[str, _Repair]] = {
    # A "cat" state becomes a tensor, yet these go on to join it as a list.
    "CHRFScore": {"sentence_chrf_score": _one_item},
    "ExtendedEditDistance": {"sentence_eed": _item_per_row},
    "TranslationEditRate": {"sentence_ter": _one_item},
    # The first update sets these, and they do not enter the value.
    "FrechetInceptionDistance": {"orig_dtype": _own_dtype},
    "MemorizationInformedFrechetInceptionDistance": {"orig_dtype": _own_dtype},
    "RootMeanSquaredErrorUsingSlidingWindow": {"rmse_map": _any_tensor},
    # It takes a stack of one rank's states for the states themselves.
    "NormalizedRootMeanSquaredError": dict.fromkeys(
        ("total", "min_val", "max_val", "mean_val", "var_val", "target_squared"), _no_lone_row
    ),
    # These only guard against overflow, yet are 0 and give NaN if each rank has one sample.
    "PearsonCorrCoef": dict.fromkeys(("max_abs_dev_x", "max_abs_dev_y"), _nonzero_scale),
}


@functools.cache
def _repairs_for(cls: type) -> dict[str, _Repair]:
    names = (base.__name__ for base in cls.__mro__ if is_stock(base))
    return next((_REPAIRS[name] for name in names if name in _REPAIRS), {})
