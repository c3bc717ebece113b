"""Copies one loader's step outputs on one rank, and finds the place of each row."""

import abc
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_gather._comm import CommContext
from lightning_gather._sharding import Share
from lightning_gather._tree import flatten_node, map_columns, num_rows
from lightning_gather.callbacks._collecting._host_copy import ROOT, copy_to_host
from lightning_gather.callbacks._collecting._ordering import (
    PADDING,
    common_id_type,
    id_type,
    read_ids,
)
from lightning_gather.callbacks._collecting._sample_lists import SampleLists, possible_sizes

_ROWS_PER_ITEM = 2**30


class StepOutputs(NamedTuple):
    batch_idx: int
    outputs: Any  # a copy on the host; None for a step that gave nothing
    ids: NDArray[Any] | None = None
    sizes: Collection[int] = ()  # the number of samples is one of these
    positions: NDArray[np.int64] | None = None  # as in a `Share`
    item: int | None = None


class Selection(NamedTuple):
    """What to take from each step."""

    keys: Sequence[Any] | None
    id_key: str | None


class Collector(abc.ABC):
    """A failure is kept, not raised, so that all ranks can raise it together."""

    def __init__(self, selection: Selection, allow_pickle: bool = False) -> None:
        self.failure: Exception | None = None
        self.steps = self.kept_steps = 0  # of this run
        self.lists = SampleLists()
        self.id_type: str | None = None  # holds all ids so far
        self._keys, self._id_key = selection
        self._allow_pickle = allow_pickle

    def add(self, outputs: Any, batch: Any, batch_idx: int, share: Share) -> None:
        self.steps += 1
        if self.failure is not None:
            return
        try:
            outputs, ids = self._copy(outputs)
            sizes = _sizes(batch, share) if ids is None else (len(ids),)
            step = StepOutputs(
                batch_idx, outputs, ids, sizes, _as_array(share.positions), share.item
            )
            self._keep(step)
            self.kept_steps += step.outputs is not None
        except Exception as error:
            self.failure = error

    def compare(self, comm: CommContext, call: str) -> None:
        """Learn what the other ranks have seen. All raise if one has failed, or if they disagree.

        Every rank must call this.
        """
        with comm.preparing(call):
            if self.failure is not None:
                raise self.failure
            own = [self._describe(), self.lists.evidence, self.id_type]
        descriptions, evidence, id_types = zip(*comm.handshake(call, own), strict=True)
        for each in evidence:
            self.lists.merge(each)
        self.id_type = common_id_type(id_types)
        self._compare(comm, call, descriptions)

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of all that was kept."""

    @abc.abstractmethod
    def _keep(self, step: StepOutputs) -> None: ...

    @abc.abstractmethod
    def _describe(self) -> Any:
        """The types of the rows so far, as JSON."""

    @abc.abstractmethod
    def _compare(self, comm: CommContext, call: str, descriptions: Sequence[Any]) -> None:
        """Raise on every rank if the rows of the ranks cannot be joined."""

    def _survey(self, step: StepOutputs) -> None:
        self.lists.survey(step.outputs, step.sizes)
        if step.ids is not None and (kind := id_type(step.ids)) != self.id_type:
            self.id_type = common_id_type([self.id_type, kind])

    def _positions(self, step: StepOutputs, outputs: Any) -> NDArray[np.int64] | None:
        """Those of the batch's samples, where the step tells. ``outputs`` is in columns."""
        if step.item is None:
            return step.positions
        # Every process meets the same items, of any number of rows.
        rows = max(_count_first_rows(outputs) if step.ids is None else len(step.ids), 1)
        if step.item == PADDING:
            return np.full(rows, PADDING)
        return step.item * _ROWS_PER_ITEM + np.arange(rows)

    def _copy(self, outputs: Any) -> tuple[Any, NDArray[Any] | None]:
        """The outputs that are kept, and their ids."""
        # Lightning turns a training step's None into an empty dict.
        if outputs is None or (isinstance(outputs, dict) and not outputs):
            return None, None
        if self._id_key is None:
            if self._keys is not None:
                outputs = _pick(outputs, self._keys, "keys")
            return copy_to_host(outputs, self._allow_pickle), None
        with_ids = _pick(outputs, [self._id_key], "id_key")
        if self._keys is not None:
            outputs = with_ids | _pick(outputs, self._keys, "keys")
        outputs = copy_to_host(outputs, self._allow_pickle)
        ids = _pick(outputs, [self._id_key], "id_key")[self._id_key]
        ids = read_ids(ids, f"id_key {self._id_key!r}")
        return outputs if self._keys is None else _pick(outputs, self._keys, "keys"), ids


def _sizes(batch: Any, share: Share) -> Collection[int]:
    if share.positions is not None:
        return (len(share.positions),)
    return tuple(possible_sizes(batch)) if share.rows is None else (share.rows,)


def _as_array(positions: Any) -> NDArray[np.int64] | None:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, dtype=np.int64)
    return positions


def positions_of(positions: NDArray[np.int64] | None, rows: int) -> NDArray[np.int64]:
    """For rows that are not the batch's samples, the best guess is the batch's own place."""
    if positions is None:
        return np.zeros(rows, np.int64)
    return positions if len(positions) == rows else positions[:1].repeat(rows)


def _count_first_rows(outputs: Any) -> int:
    counts: list[int | None] = []
    map_columns(lambda _, column: counts.append(num_rows(column)), outputs, ROOT)
    return next((count for count in counts if count is not None), 1)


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
