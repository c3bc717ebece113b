"""Teaches ``torchmetrics.Metric`` to hold lists of nested data.

Every private name of torchmetrics that the package uses is in this file.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from lightning_gather.collectives._routing import ALONE, Route, find_route
from lightning_gather.collectives._structure import map_leaves
from lightning_gather.metrics._ordinary_states import Reduction


class NestedStateMetric(Metric):
    """A metric whose states ``compute`` sees only through ``_joined_states``."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._nested_states: list[str] = []
        self._synced_route = ALONE  # the ranks that hold the same joined states

    def _joined_states(self, route: Route) -> dict[str, Any]:
        """New values for the states, made without changing the present ones."""
        raise NotImplementedError

    def _ordinary_reductions(self) -> dict[str, Reduction]:
        reductions: dict[str, Any] = self._reductions
        return {name: reductions[name] for name in reductions if name not in self._nested_states}

    def sync(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any | None = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        """Replace the states with their joined values, until ``unsync``.

        Every rank must call this, unless ``should_sync`` is false: that joins this rank's updates.
        """
        if self._is_synced:
            raise TorchMetricsUserError("The Metric has already been synced.")
        across_ranks = should_sync and (distributed_available or self.distributed_available_fn)()
        route = find_route(process_group or self.process_group) if across_ranks else ALONE
        joined = self._joined_states(route)
        self._cache = self.metric_state
        self._set_states(joined)
        self._is_synced, self._synced_route = True, route

    def unsync(self, should_unsync: bool = True) -> None:
        """Bring back this rank's own states."""
        super().unsync(should_unsync)
        if should_unsync:
            self._synced_route = ALONE  # a process group cannot be pickled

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
        try:
            yield
        except BaseException:
            self.unsync()
            raise
        # `forward` clears `_should_unsync`, yet goes on to merge the states as lists.
        self.unsync(should_unsync or not self._should_unsync)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Update the states, and return the value for this batch alone."""
        # Set aside, or torchmetrics would clone every earlier update on each call.
        earlier = {name: getattr(self, name) for name in self._nested_states}
        settings = {name: getattr(self, name) for name in _CHANGED_BY_FORWARD}
        ordinary = {name: _copy(getattr(self, name)) for name in self._ordinary_reductions()}
        self._set_states({name: [] for name in earlier})
        try:
            value = super().forward(*args, **kwargs)
        except BaseException:
            self._set_states(earlier | ordinary | settings)
            raise
        self._set_states({name: items + getattr(self, name) for name, items in earlier.items()})
        return value

    def reset(self) -> None:
        """Return every state to its default."""
        if self._is_synced:
            self.unsync()
        super().reset()

    def __hash__(self) -> int:
        # torchmetrics hashes the states' items, and a dict or a list has no hash.
        return id(self)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(update)
        def update_then_detach(*args: Any, **kwargs: Any) -> None:
            lengths = {name: len(getattr(self, name)) for name in self._nested_states}
            try:
                update(*args, **kwargs)
                for name, length in lengths.items():
                    items = getattr(self, name)
                    items[length:] = [map_leaves(self._store, x, name) for x in items[length:]]
            except BaseException:
                for name, length in lengths.items():  # half an update would misalign the rows
                    del getattr(self, name)[length:]
                raise

        return super()._wrap_update(update_then_detach)

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        wrapped = super()._wrap_compute(compute)

        @functools.wraps(compute)
        def compute_on_any_rank(*args: Any, **kwargs: Any) -> Any:
            if self.update_called:
                return wrapped(*args, **kwargs)
            with warnings.catch_warnings():  # a rank with no update is no mistake here
                warnings.filterwarnings("ignore", "The ``compute`` method of metric")
                return wrapped(*args, **kwargs)

        return compute_on_any_rank

    def _store(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.copy() if isinstance(leaf, list) else leaf
        return leaf.detach().cpu() if self.compute_on_cpu else leaf.detach()

    def _move_list_states_to_cpu(self) -> None:
        with self._tensors_laid_flat():
            super()._move_list_states_to_cpu()

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        with self._tensors_laid_flat():
            return super()._apply(fn, exclude_state)

    @contextlib.contextmanager
    def _tensors_laid_flat(self) -> Iterator[None]:
        """Show torchmetrics each nested state as the list of tensors that it expects."""
        nested = {name: getattr(self, name) for name in self._nested_states}
        self._set_states({name: _tensors_in(items, name) for name, items in nested.items()})
        try:
            yield
            nested = {
                name: _with_tensors(items, iter(getattr(self, name)), name)
                for name, items in nested.items()
            }
        finally:
            self._set_states(nested)

    def _set_states(self, states: dict[str, Any]) -> None:
        for name, value in states.items():
            setattr(self, name, value)


# torchmetrics leaves these changed when `update` or `compute` raises inside `forward`.
_CHANGED_BY_FORWARD = (
    "_enable_grad",
    "_should_unsync",
    "_to_sync",
    "_update_count",
    "compute_on_cpu",
)


def _copy(state: Tensor | list[Any]) -> Tensor | list[Any]:
    return state.clone() if isinstance(state, Tensor) else list(state)


def _tensors_in(items: list[Any], name: str) -> list[Tensor]:
    leaves: list[Any] = []
    for item in items:
        map_leaves(lambda leaf: leaves.append(leaf) or leaf, item, name)  # type: ignore[func-returns-value]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _with_tensors(items: list[Any], tensors: Iterator[Tensor], name: str) -> list[Any]:
    def swap(leaf: Any) -> Any:
        return next(tensors) if isinstance(leaf, Tensor) else leaf

    return [map_leaves(swap, item, name) for item in items]
