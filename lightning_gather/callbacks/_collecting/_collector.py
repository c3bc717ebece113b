"""Copies one loader's step outputs on one rank, and finds the place of each row.

A model's step leaves the caches cold, where each call costs ten times as much. So a step is only
copied as it arrives, and looked at later, among many.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_gather._lightning import Layout
from lightning_gather._tree import flatten_node, map_columns, num_rows, pack, tree_map
from lightning_gather.callbacks._collecting._ordering import PADDING, copy_ids

ROOT = "outputs"
_ROWS_PER_ITEM = 2**30


class StepOutputs(NamedTuple):
    outputs: Any  # a copy on the host
    ids: NDArray[Any] | None
    positions: NDArray[np.int64] | None  # of the batch's samples, where the loader tells

    def positions_of(self, rows: int) -> NDArray[np.int64]:
        """For rows that are not the batch's samples, the best guess is the batch's own place."""
        if self.positions is None:
            return np.zeros(rows, np.int64)
        return self.positions if len(self.positions) == rows else self.positions[:1].repeat(rows)


class Selection(NamedTuple):
    """What to take from each step, and how the loader's samples are laid out."""

    shard: Layout | None
    keys: Sequence[Any] | None
    id_key: str | None


class Collector:
    """A failure is kept, not raised, so that all ranks can raise it together."""

    def __init__(self, selection: Selection) -> None:
        self.failure: Exception | None = None
        self.steps = self.kept_steps = self._samples = 0
        self._shard, self._keys, self._id_key = selection
        self._waiting: list[tuple[Any, NDArray[Any] | None, range | None]] = []

    def add(self, outputs: Any) -> None:
        places = self._next_places()
        # Lightning turns a training step's None into an empty dict.
        if self.failure or outputs is None or (isinstance(outputs, dict) and not outputs):
            return
        try:
            ids = None
            if self._id_key is not None:
                ids = _pick(outputs, [self._id_key], "id_key")[self._id_key]
                ids = copy_ids(ids, f"id_key {self._id_key!r}")
            if self._keys is not None:
                outputs = _pick(outputs, self._keys, "keys")
            if not self.kept_steps:
                pack(outputs, ROOT)  # refuse what cannot travel now, not after the whole epoch
            self._keep(_copy_to_host(outputs), ids, places)
            self.kept_steps += 1
        except Exception as error:
            self.failure = error

    def close(self) -> None:
        """Let go of all that was kept."""
        self._waiting = []

    def _keep(self, outputs: Any, ids: NDArray[Any] | None, places: range | None) -> None:
        self._waiting.append((outputs, ids, places))

    def _take_waiting(self) -> list[StepOutputs]:
        waiting, self._waiting = self._waiting, []
        return [self._place(*each) for each in waiting]

    def _next_places(self) -> range | None:
        self.steps += 1
        # A loader may make batches that its sampler does not.
        if (shard := self._shard) is None or self.steps > len(shard.batch_sizes):
            return None
        first = shard.rank + self._samples * shard.ranks
        self._samples += shard.batch_sizes[self.steps - 1]
        return range(first, shard.rank + self._samples * shard.ranks, shard.ranks)

    def _place(self, outputs: Any, ids: NDArray[Any] | None, places: range | None) -> StepOutputs:
        if places is None or self._shard is None:
            return StepOutputs(outputs, ids, None)
        positions = np.arange(places.start, places.stop, places.step, dtype=np.int64)
        is_padding = positions >= self._shard.samples
        if self._shard.is_unbatched:  # every process meets the same items, of any number of rows
            rows = _count_first_rows(outputs) if ids is None else len(ids)
            positions = positions * _ROWS_PER_ITEM + np.arange(max(rows, 1))
        return StepOutputs(outputs, ids, np.where(is_padding, PADDING, positions))


def _count_first_rows(outputs: Any) -> int:
    counts: list[int | None] = []
    map_columns(lambda _, column: counts.append(num_rows(column)), outputs, ROOT)
    return next((count for count in counts if count is not None), 1)


def _copy_to_host(value: Any) -> Any:
    """A copy even on the host, since a step may write its next output into the same memory."""
    if type(value) is dict:  # this and a tensor are the usual cases, which skip the general walk
        return {key: _copy_to_host(child) for key, child in value.items()}
    return _copy_leaf(value) if type(value) is Tensor else tree_map(_copy_leaf, value, ROOT)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        detached = leaf.detach() if leaf.requires_grad else leaf
        return detached.clone() if detached.is_cpu else detached.cpu()
    return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf


def _pick(outputs: Any, keys: Sequence[Any], argument: str) -> dict[Any, Any]:
    named = outputs if type(outputs) is dict else _by_name(outputs, argument)
    try:
        return {key: named[key] for key in keys}
    except KeyError:
        missing = [key for key in keys if key not in named]
    raise ValueError(f"{argument} names {missing}, but the step returned {list(named)}.")


def _by_name(outputs: Any, argument: str) -> dict[Any, Any]:
    branch = flatten_node(outputs)
    if branch is None or branch.keys is None:
        raise TypeError(
            f"{argument} needs the step to return a dict, not a {type(outputs).__name__}."
        )
    return dict(zip(branch.keys, branch.children, strict=True))
