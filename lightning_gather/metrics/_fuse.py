"""Converts stock metrics, collections and wrappers in place."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from torch.nn import Module
from torchmetrics import Metric, MetricCollection, wrappers
from torchmetrics.metric import CompositionalMetric

from lightning_gather.metrics._sync import (
    JoinedStates,
    JointSync,
    allow_idle_rank,
    call_name,
    check_private_names,
    fetched_by_group,
    has_stock_sync,
    repair_states,
    update_alike,
)

_ModuleT = TypeVar("_ModuleT", bound=Module)

# These call `compute` on every child and do not touch its states first, as `Running` does.
_PLAIN_PARENTS = frozenset(
    cls.compute
    for cls in (
        MetricCollection,
        CompositionalMetric,
        wrappers.BootStrapper,
        wrappers.ClasswiseWrapper,
        wrappers.MetricInputTransformer,
        wrappers.MinMaxMetric,
        wrappers.MultioutputWrapper,
        wrappers.MultitaskWrapper,
    )
)


def fuse_sync(metric: _ModuleT, *, keep_cache: bool = False) -> _ModuleT:
    """Make a metric sync all its states in one gather, whatever each rank has seen.

    Every rank must call ``compute``, each time. Ranks may have made different numbers of updates,
    or none. A metric keeps its ``process_group`` and ``sync_on_compute``, and one that has a
    ``dist_sync_fn`` or a sync method of its own goes on using it. A second call changes nothing.

    Args:
        metric: A metric, collection, wrapper or composition, or any module that holds some.
        keep_cache: Leave torchmetrics' cache as it is, so that one rank alone may read a result
            again. A rank must then update or reset whenever any other does.

    Returns:
        ``metric``, converted in place.

    Examples:
        >>> import torch
        >>> from torchmetrics import AUROC
        >>> auroc = fuse_sync(AUROC(task="binary"))
        >>> auroc.update(torch.tensor([0.1, 0.8, 0.6]), torch.tensor([0, 1, 0]))
        >>> auroc.compute()
        tensor(1.)
    """
    if not isinstance(metric, Module):
        raise TypeError(
            "metric must be a Metric, a MetricCollection or a module that holds them, "
            f"but got a {type(metric).__name__}."
        )
    for module in list(metric.modules()):
        if not isinstance(module, _Converted | JointSync):
            _convert(module)
        if isinstance(module, _FusedMetric) and not keep_cache:
            module.compute_with_cache, module._computed = False, None
        elif isinstance(module, _FusedCollection) and not keep_cache:
            module._members_keep_cache = False
    return metric


def fetched_together(
    call: str, metrics: Mapping[str, Module]
) -> contextlib.AbstractContextManager[None]:
    """Gather at once for the fused metrics that computing all of ``metrics`` is sure to reach.

    Every rank must enter this with the same metrics in the same order, and update none inside it.
    The keys name them in errors.
    """
    members: dict[int, tuple[str, JointSync]] = {}
    for name, metric in metrics.items():
        if isinstance(metric, JointSync) or _is_plain_parent(metric):
            members |= {id(each): (path, each) for path, each in _walk(metric, name and f"{name}.")}
    return fetched_by_group(call, dict(members.values()))


class _Converted:
    """An object whose class was made at run time, and so cannot be pickled by name."""

    def __init_subclass__(cls) -> None:
        """Keeps the new class from a user's hook, which may want keywords or register it."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[attr-defined]


class _FusedMetric(_Converted, JointSync):
    def _finish_joined_states(self, joined: JoinedStates) -> dict[str, Any]:
        return repair_states(self, joined.states)

    def merge_state(self, incoming_state: Any, *args: Any, **kwargs: Any) -> Any:
        """Take in the states of a metric of the same class, fused or not."""
        if type(incoming_state) is _stock_class(self):
            fused = object.__new__(type(self))  # torchmetrics wants an instance of this very class
            vars(fused).update(vars(incoming_state))
            incoming_state = fused
        return super().merge_state(incoming_state, *args, **kwargs)


class _FusedWrapper(_Converted, Metric):
    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return _fetch_first(self, super()._wrap_compute(compute))


class _FusedCollection(_Converted, MetricCollection):
    _members_keep_cache = True

    def compute(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Compute every member, after one gather for all."""
        with fetched_together(call_name(self), {"": self}):
            return super().compute(*args, **kwargs)

    def _equal_metric_states(self, metric1: Metric, metric2: Metric) -> bool:  # type: ignore[override]
        return update_alike(metric1, metric2) and super()._equal_metric_states(metric1, metric2)

    def add_module(self, name: str, module: Module | None) -> None:
        """A member that joins later is fused as the others were."""
        if module is not None:
            fuse_sync(module, keep_cache=self._members_keep_cache)
        super().add_module(name, module)


def _convert(module: Module) -> None:
    if isinstance(module, Metric | MetricCollection):
        check_private_names(module)
    if isinstance(module, MetricCollection):
        _give_base(module, _FusedCollection)
        if module._groups_checked and module._enable_compute_groups is True:
            module.values(copy_state=True)  # each member gets states of its own,
            module.add_metrics({})  # and the next update chooses the groups anew
    elif isinstance(module, Metric):
        if _is_plain_parent(module):
            _give_base(module, _FusedWrapper)
            vars(module)["compute"] = _fetch_first(module, module.compute)
        elif has_stock_sync(type(module)):
            _give_base(module, _FusedMetric)
            vars(module)["compute"] = allow_idle_rank(cast(JointSync, module), module.compute)


def _fetch_first(wrapper: Metric, compute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compute)
    def compute_after_one_gather(*args: Any, **kwargs: Any) -> Any:
        with fetched_together(call_name(wrapper), {"": wrapper}):
            return compute(*args, **kwargs)

    return compute_after_one_gather


def _is_plain_parent(module: Module) -> bool:
    return getattr(_stock_class(module), "compute", None) in _PLAIN_PARENTS


def _walk(module: Module, path: str) -> Iterator[tuple[str, JointSync]]:
    if isinstance(module, JointSync):
        yield path, module
    elif _is_plain_parent(module) or not hasattr(module, "compute"):
        if isinstance(module, MetricCollection):
            module.values(copy_state=False)  # hands each group's states to all its members
        # Not `named_children`, which hashes each metric, and so every item of its states.
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{path}{name}.")


def _stock_class(module: Module) -> type:
    return type(module).__bases__[1] if isinstance(module, _Converted) else type(module)


def _give_base(module: Module, base: type) -> None:
    stock: Any = type(module)
    object.__setattr__(module, "__class__", _subclass(base, stock))


@functools.cache
def _subclass(base: type, stock: Any) -> type:
    kept = ["__module__", "__qualname__", "__doc__"]
    if stock.__setattr__ is not Metric.__setattr__:
        kept.append("__setattr__")  # JointSync's shortcut must not pass it by
    return type(stock.__name__, (base, stock), {name: getattr(stock, name) for name in kept})


def _blank(base: type, stock: type) -> Any:
    """Pickles name this function and the bases above, so they must keep their names."""
    return object.__new__(_subclass(base, stock))
