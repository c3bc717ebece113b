"""Replaces the sync of ``torchmetrics.Metric`` with one gather."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from lightning_gather.collectives._routing import ALONE, Route, find_route
from lightning_gather.metrics._joining import Joined, Local, join_metrics

_FLAG_TYPES = (bool, int, type(None))
_SETTING_TYPES = (*_FLAG_TYPES, float, str)


class NoDataError(RuntimeError, ValueError):
    """No rank has data. Stock metrics raise a ``ValueError`` for that."""


class JointSync(Metric):
    """A metric whose states travel in one gather, alone or with those of other metrics."""

    # Class attributes, since `fuse_sync` gives this base to metrics that are already made.
    _gather_states: Sequence[str] = ()
    _fetched: Joined | None = None  # by the collection or wrapper that is computing
    _synced_route = ALONE  # the ranks that hold the same joined states
    _has_data = True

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
            if self._gather_states:
                raise ValueError("Gather states take no dist_sync_fn; pass process_group instead.")
            super().sync(dist_sync_fn, process_group, should_sync, distributed_available)
            return
        is_across_ranks = should_sync and self._can_sync(distributed_available)
        if not (is_across_ranks or self._gather_states):
            return
        joined = self._fetched if is_across_ranks else None
        if joined is None:
            route = find_route(process_group or self.process_group) if is_across_ranks else ALONE
            (joined,) = join_metrics(route, self._call_name(), lambda: [self._local("", route)])
        states = self._finish_states(joined)
        cache = {name: getattr(self, name, None) for name in states}
        self._set_states(states)
        vars(self).update(
            _cache=cache, _is_synced=True, _synced_route=joined.route, _has_data=joined.has_data
        )

    def unsync(self, should_unsync: bool = True) -> None:
        """Bring back this rank's own states."""
        if not should_unsync:
            return
        if not self._is_synced or self._cache is None:
            raise TorchMetricsUserError("The Metric has already been un-synced.")
        self._set_states(self._cache)
        # The route goes too, since a process group cannot be pickled.
        vars(self).update(_cache=None, _is_synced=False, _synced_route=ALONE, _has_data=True)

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
        has_data = self._has_data
        try:
            yield
        except BaseException as error:
            self.unsync(self._is_synced)
            if not has_data and isinstance(error, Exception):
                raise NoDataError(self._no_data()) from error
            raise
        # `forward` clears `_should_unsync`, yet goes on to merge the states as its own.
        self.unsync(self._is_synced and (should_unsync or not self._should_unsync))
        if not has_data:
            warnings.warn(self._no_data(), stacklevel=2)

    def reset(self) -> None:
        """Return every state to its default."""
        self.unsync(self._is_synced)
        super().reset()

    def __setattr__(self, name: str, value: Any) -> None:
        # A module's search for parameters and submodules takes a third of a small metric's time.
        own = self.__dict__
        if name in own and (type(value) in _FLAG_TYPES or name in own.get("_defaults", ())):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def _finish_states(self, joined: Joined) -> dict[str, Any]:
        """The states as ``compute`` is to see them."""
        return joined.states

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return self._extend_compute(super()._wrap_compute(compute))

    def _extend_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute)
        def compute_on_any_rank(*args: Any, **kwargs: Any) -> Any:
            if self.update_called or not (self._gather_states or self._compute_gathers()):
                return compute(*args, **kwargs)
            with warnings.catch_warnings():  # a rank with no update is no mistake here
                warnings.filterwarnings("ignore", "The ``compute`` method of metric")
                return compute(*args, **kwargs)

        return compute_on_any_rank

    def _can_sync(self, distributed_available: Callable[[], bool] | None = None) -> bool:
        available = distributed_available or self.distributed_available_fn
        return bool(self._reductions) and callable(available) and available()

    def _compute_gathers(self) -> bool:
        return self._to_sync and not _is_custom(self.dist_sync_fn) and self._can_sync()

    def _local(self, path: str, route: Route) -> Local:
        cls, states = type(self), self.metric_state
        reductions: dict[str, Any] = {
            name: reduction
            for name, reduction in self._reductions.items()
            if name not in self._gather_states and route is not ALONE
        }
        # States also arrive without an update, as from a checkpoint or `merge_state`.
        updates = self.update_count or int(not all(map(self._is_at_default, states)))
        own = vars(self)
        settings = ", ".join(
            f"{name}={own[name]!r}"
            for name in _setting_names(cls)
            if name in own and isinstance(own[name], _SETTING_TYPES)
        )
        return Local(
            path,
            f"{cls.__name__}[{', '.join(states)}]",
            f"{cls.__name__}({settings})" if settings else "",
            updates,
            states,
            reductions,
            {name: states[name] for name in self._gather_states},  # type: ignore[misc]
        )

    def _is_at_default(self, name: str) -> bool:
        state, default = getattr(self, name), self._defaults[name]
        if not isinstance(state, Tensor):
            return len(state) == 0
        return isinstance(default, Tensor) and torch.equal(state, default.to(state.device))

    def _set_states(self, states: Mapping[str, Any]) -> None:
        for name, value in states.items():
            setattr(self, name, value)

    def _call_name(self) -> str:
        return f"{type(self).__name__}.compute"

    def _no_data(self) -> str:
        return f"{self._call_name()}: there is no data, as no rank has called update."


@contextlib.contextmanager
def fetched_together(call: str, metrics: Mapping[str, JointSync]) -> Iterator[None]:
    """Gather for all of ``metrics`` at once, so that their ``compute`` does not communicate.

    That takes one gather for each process group among them. The keys are their paths.
    """
    by_group: dict[Any, dict[str, JointSync]] = {}
    for path, metric in metrics.items():
        if metric._compute_gathers() and metric._fetched is None and not metric._is_synced:
            by_group.setdefault(metric.process_group, {})[path] = metric
    try:
        for group, members in by_group.items():
            if any(metric._computed is None for metric in members.values()):
                _fetch(find_route(group), call, members)
        yield
    finally:
        for members in by_group.values():
            for metric in members.values():
                vars(metric).pop("_fetched", None)


def _fetch(route: Route, call: str, members: Mapping[str, JointSync]) -> None:
    def read() -> list[Local]:
        return [metric._local(path, route) for path, metric in members.items()]

    for metric, joined in zip(members.values(), join_metrics(route, call, read), strict=True):
        vars(metric).update(_fetched=joined, _computed=None)


def _is_custom(dist_sync_fn: Callable[..., Any] | None) -> bool:
    return dist_sync_fn is not None and dist_sync_fn is not gather_all_tensors


@functools.cache
def _setting_names(cls: type[Metric]) -> tuple[str, ...]:
    """A stock metric's arguments. Those of other metrics may rightly differ by rank."""
    is_stock = cls.__module__.startswith("torchmetrics.")
    return tuple(inspect.signature(cls.__init__).parameters) if is_stock else ()
