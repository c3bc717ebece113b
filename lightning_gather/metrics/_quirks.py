"""Stock metrics whose ``compute`` needs more than torchmetrics' own sync gives it."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torchmetrics import Metric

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
}


@functools.cache
def _repairs_for(cls: type) -> dict[str, _Repair]:
    names = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("torchmetrics."))
    return next((_REPAIRS[name] for name in names if name in _REPAIRS), {})
