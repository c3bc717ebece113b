"""Replaces the sync of ``torchmetrics.Metric`` with one gather."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from lightning_gather._comm import LOCAL, CommContext, get_context
from lightning_gather.metrics._sync._internals import is_stock
from lightning_gather.metrics._sync._joining import JoinedStates, LocalStates, join_metrics
from lightning_gather.metrics._sync._reading import read_local

_FLAG_TYPES = (bool, int, type(None))


class NoDataError(RuntimeError, ValueError):
    """No rank has data. Stock metrics raise a ``ValueError`` for that."""


class JointSync(Metric):
    """A metric whose states travel in one gather, alone or with those of other metrics.

    It stands in front of users' own classes, so it adds few names, and none that they may use.
    """

    # Class attributes, since `fuse_sync` gives this base to metrics that are already made.
    _gather_state_names: Sequence[str] = ()
    _sharded_state_names: Sequence[str] = ()  # gather states that `compute` sees unjoined
    _jointly_fetched: JoinedStates | None = None  # ahead of `compute`
    _synced_comm = LOCAL  # the ranks that hold the same joined states
    _synced_has_data = True
    _updates_at_merge = 0

    def sync(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any | None = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        """Replace the states with their joined values, until ``unsync``.

        Every rank must call this, unless ``should_sync`` is false.
        """
        if self._is_synced:
            if should_sync:
                raise TorchMetricsUserError("The Metric has already been synced.")
            return
        if _is_custom(dist_sync_fn):
            if self._gather_state_names:
                raise ValueError("Gather states take no dist_sync_fn; pass process_group instead.")
            super().sync(dist_sync_fn, process_group, should_sync, distributed_available)
            return
        joined = self._jointly_fetched if should_sync or self._sharded_state_names else None
        is_across_ranks = should_sync and (bool(joined) or can_sync(self, distributed_available))
        if not (is_across_ranks or self._gather_state_names):
            return
        if joined is None:
            comm = get_context(process_group or self.process_group) if is_across_ranks else LOCAL
            with comm.preparing(call_name(self)):
                local = read_states(self, "", comm)
            (joined,) = join_metrics(comm, call_name(self), [local])
        states = self._finish_joined_states(joined)
        if is_across_ranks and not is_stock(type(self)):
            states = states | _empty_cat_states(self, states)
        cache = {name: getattr(self, name, None) for name in states}
        set_states(self, states)
        vars(self).update(
            _cache=cache,
            _is_synced=True,
            _synced_comm=joined.comm,
            _synced_has_data=joined.has_data,
        )

    def unsync(self, should_unsync: bool = True) -> None:
        """Bring back this rank's own states."""
        if not should_unsync:
            return
        if not self._is_synced or self._cache is None:
            raise TorchMetricsUserError("The Metric has already been un-synced.")
        set_states(self, self._cache)
        own = vars(self)
        own.update(_cache=None, _is_synced=False)
        own.pop("_synced_comm", None)  # a pickle must not hold these
        own.pop("_synced_has_data", None)

    @contextlib.contextmanager
    def sync_context(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any | None = None,
        should_sync: bool = True,
        should_unsync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> Iterator[None]:
        """As in torchmetrics, but the local states come back after an exception too."""
        self.sync(dist_sync_fn, process_group, should_sync, distributed_available)
        has_data = self._synced_has_data
        try:
            yield
        except BaseException as error:
            self.unsync(self._is_synced)
            if not has_data and isinstance(error, Exception):
                raise NoDataError(no_data_message(self)) from error
            raise
        # `forward` clears `_should_unsync`, yet goes on to merge the states as its own.
        self.unsync(self._is_synced and (should_unsync or not self._should_unsync))
        if not has_data:
            warnings.warn(no_data_message(self), stacklevel=2)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        """Return every state to its default."""
        self.unsync(self._is_synced)
        vars(self).pop("_updates_at_merge", None)
        return super().reset(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        # A module's search for parameters and submodules takes a third of a small metric's time.
        own = self.__dict__
        if name in own and (type(value) in _FLAG_TYPES or name in own.get("_defaults", ())):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _finish_joined_states(self, joined: JoinedStates) -> dict[str, Any]:
        """The states as ``compute`` is to see them."""
        return joined.states

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        has_states = any(prefix + name in state_dict for name in self._defaults)
        super()._load_from_state_dict(state_dict, prefix, *args)
        if has_states and self.device.type != "cpu":  # torchmetrics leaves them where they were
            self.to(self.device)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        super()._reduce_states(incoming_state)
        vars(self)["_updates_at_merge"] = self.update_count

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return allow_idle_rank(self, super()._wrap_compute(compute))


def allow_idle_rank(metric: JointSync, compute: Callable[..., Any]) -> Callable[..., Any]:
    """``compute``, without torchmetrics' warning on a rank that has no update."""

    @functools.wraps(compute)
    def compute_on_any_rank(*args: Any, **kwargs: Any) -> Any:
        if metric.update_called or not (metric._gather_state_names or compute_gathers(metric)):
            return compute(*args, **kwargs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")
            return compute(*args, **kwargs)

    return compute_on_any_rank


def has_joint_sync(metric: object) -> bool:
    """Whether a sync of ``metric`` is our gather."""
    return isinstance(metric, JointSync) and not _is_custom(metric.dist_sync_fn)


def compute_gathers(metric: JointSync) -> bool:
    return metric._to_sync and has_joint_sync(metric) and can_sync(metric)


def compute_context(metric: JointSync) -> CommContext:
    """The ranks whose states ``compute`` joins."""
    return get_context(metric.process_group) if compute_gathers(metric) else LOCAL


def set_states(metric: Metric, states: Mapping[str, Any]) -> None:
    if type(metric).__setattr__ is JointSync.__setattr__ and states.keys() <= vars(metric).keys():
        vars(metric).update(states)
        return
    for name, value in states.items():
        setattr(metric, name, value)


def call_name(metric: object) -> str:
    return f"{type(metric).__name__}.compute"


def no_data_message(metric: Metric) -> str:
    return f"{call_name(metric)}: there is no data, as no rank has called update."


def read_states(
    metric: JointSync, path: str, comm: CommContext, left_out: Sequence[str] = ()
) -> LocalStates:
    names = metric._gather_state_names
    return read_local(metric, path, comm, names, left_out, metric._updates_at_merge)


def _empty_cat_states(metric: Metric, states: Mapping[str, Any]) -> dict[str, Any]:
    """torchmetrics' sync makes a tensor of a "cat" list even if no update appended to it."""
    return {
        name: torch.empty(0, dtype=metric.dtype, device=metric.device)
        for name, reduction in metric._reductions.items()
        if reduction is dim_zero_cat and isinstance(states.get(name), list) and not states[name]
    }


def can_sync(metric: Metric, distributed_available: Callable[[], bool] | None = None) -> bool:
    available = distributed_available or metric.distributed_available_fn
    return bool(metric._reductions) and callable(available) and available()


def _is_custom(dist_sync_fn: Callable[..., Any] | None) -> bool:
    return dist_sync_fn is not None and dist_sync_fn is not gather_all_tensors
