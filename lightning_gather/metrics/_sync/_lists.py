"""Teaches ``torchmetrics.Metric`` to hold lists of nested data, at a constant cost per step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gather._tree import map_tensors, tree_map
from lightning_gather.metrics._sync._internals import check_private_names
from lightning_gather.metrics._sync._joint_sync import JointSync, set_states

# torchmetrics leaves these changed when `update` or `compute` raises inside `forward`.
_CHANGED_BY_FORWARD = (
    "_enable_grad",
    "_should_unsync",
    "_to_sync",
    "_update_count",
    "compute_on_cpu",
)


class _OwnList(list[Any]):
    """A list state that its owner may extend in place, though a compute group shares it."""

    owner = 0
    moved: tuple[torch.device | None, int] = (None, 0)  # so many items are on that device


class _Ungroupable(dict[str, Any]):
    """Defaults whose keys equal no others, which keeps a metric out of automatic compute groups.

    A collection would go on to compare the items as tensors, and only those of the first batch.
    """

    def keys(self) -> Any:
        return iter(self)


class NestedListMetric(JointSync):
    """A metric whose list states hold any nested data, and are never copied by a step.

    Its helpers have mangled names, so that a user's subclass cannot replace one by chance.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_private_names(self)
        self._defaults = _Ungroupable()

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Update the states, and return the value for this batch alone."""
        if self._is_synced:
            return super().forward(*args, **kwargs)  # which raises
        lengths = {name: len(items) for name, items in self.__own_lists().items()}
        before = self._copy_state_dict() | {x: getattr(self, x) for x in _CHANGED_BY_FORWARD}
        try:
            value = super().forward(*args, **kwargs)
        except BaseException:
            set_states(self, before)
            self.__truncate(lengths)
            raise
        if self.compute_on_cpu:
            self.__store_new_items(lengths)
        return value

    def reset(self) -> None:
        """Return every state to its default."""
        self.unsync(self._is_synced)
        set_states(self, {name: [] for name in list_states(self)})  # `forward` holds the old ones
        super().reset()

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Put the items of another metric, or of its ``metric_state``, before this one's."""
        states = incoming_state
        if isinstance(incoming_state, type(self)):
            states = incoming_state.metric_state
        if isinstance(states, dict) and len(list_states(self)) == len(self._defaults):
            self._reduce_states(states)  # lists join exactly, whatever `full_state_update` says
        else:
            super().merge_state(incoming_state)

    def __hash__(self) -> int:
        # torchmetrics hashes the states' items, and a dict or a list has no hash.
        return id(self)

    def __owns(self, state: Any) -> bool:
        return isinstance(state, _OwnList) and state.owner == id(self)

    def __own_lists(self) -> dict[str, _OwnList]:
        lists: dict[str, Any] = list_states(self)
        for name, items in lists.items():
            if not self.__owns(items):
                lists[name] = _OwnList(items)
                lists[name].owner = id(self)
        set_states(self, lists)
        return lists

    def _copy_state_dict(self) -> dict[str, Any]:
        return {
            name: state.detach().clone() if isinstance(state, Tensor) else state
            for name, state in self.metric_state.items()
        }

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        lists = {name: x for name, x in list_states(self).items() if name in incoming_state}
        super()._reduce_states(incoming_state | {name: [] for name in lists})
        for name, items in lists.items():
            earlier = incoming_state[name]
            joined = earlier if self.__owns(earlier) else list(earlier)
            joined.extend(items)
            setattr(self, name, joined)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(update)
        def update_then_store(*args: Any, **kwargs: Any) -> None:
            lengths = {name: len(items) for name, items in list_states(self).items()}
            try:
                update(*args, **kwargs)
                self.__store_new_items(lengths)
            except BaseException:
                self.__truncate(lengths)  # half an update would misalign the rows
                self._update_count -= 1
                raise

        return super()._wrap_update(update_then_store)

    def __truncate(self, lengths: dict[str, int]) -> None:
        for name, items in list_states(self).items():
            del items[lengths.get(name, 0) :]

    def __store_new_items(self, lengths: dict[str, int]) -> None:
        for name, items in list_states(self).items():
            if name in self._gather_state_names or self.compute_on_cpu:
                first = lengths.get(name, 0)
                items[first:] = [tree_map(self.__store, item, name) for item in items[first:]]

    def __store(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.copy() if isinstance(leaf, list) else leaf
        return leaf.detach().cpu() if self.compute_on_cpu else leaf.detach()

    def _move_list_states_to_cpu(self) -> None:
        """Each item was moved as it came."""

    def _apply(self, fn: Callable[..., Any], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        # Lightning moves a metric each time it is logged, so earlier items must not be revisited.
        device = _destination(fn, self.device)
        lists = self.__own_lists()
        starts = {name: self.__first_to_move(items, device) for name, items in lists.items()}
        # torchmetrics expects a flat list of tensors.
        set_states(self, {name: _tensors_in(lists[name][starts[name] :], name) for name in lists})
        try:
            super()._apply(fn, exclude_state)
            for name, items in lists.items():
                tensors = iter(getattr(self, name))
                items[starts[name] :] = _with_tensors(items[starts[name] :], tensors, name)
                items.moved = (None if self.compute_on_cpu else device), len(items)
        finally:
            set_states(self, lists)
        return self

    def __first_to_move(self, items: _OwnList, device: torch.device | None) -> int:
        if device is not None and self.compute_on_cpu:
            return len(items)
        return items.moved[1] if device is not None and items.moved[0] == device else 0


def list_states(metric: Metric) -> dict[str, list[Any]]:
    return {name: x for name, x in metric.metric_state.items() if isinstance(x, list)}


def _destination(fn: Callable[..., Any], present: torch.device) -> torch.device | None:
    """Where ``fn`` moves tensors to, or None if it changes dtypes too."""
    dtypes = [torch.float16, torch.float32]
    probes = [fn(torch.empty(0, dtype=dtype, device=present)) for dtype in dtypes]
    return probes[0].device if [probe.dtype for probe in probes] == dtypes else None


def _tensors_in(items: list[Any], name: str) -> list[Tensor]:
    tensors: list[Tensor] = []
    for item in items:
        map_tensors(tensors.append, item, name)
    return tensors


def _with_tensors(items: list[Any], tensors: Iterator[Tensor], name: str) -> list[Any]:
    return [map_tensors(lambda _: next(tensors), item, name) for item in items]
