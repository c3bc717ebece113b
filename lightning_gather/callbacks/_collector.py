"""Reads one loader's step outputs on one rank, and finds the place of each row."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_gather._loaders import Shard
from lightning_gather.callbacks._ordering import PADDING, copy_ids
from lightning_gather.collectives._packing import pack
from lightning_gather.collectives._structure import take_apart

ROOT = "outputs"


class Step(NamedTuple):
    outputs: Any  # still the step's own, on its device
    ids: NDArray[Any] | None
    positions: NDArray[np.int64] | None  # of the batch's samples, where the loader tells

    def positions_of(self, rows: int) -> NDArray[np.int64]:
        """For rows that are not the batch's samples, the best guess is the batch's own place."""
        if self.positions is None:
            return np.zeros(rows, np.int64)
        return self.positions if len(self.positions) == rows else self.positions[:1].repeat(rows)


class Reading(NamedTuple):
    """What to take from each step, and how the loader's samples are laid out."""

    shard: Shard | None
    keys: Sequence[Any] | None
    id_key: str | None


class Collector(abc.ABC):
    """A failure is kept, not raised, so that all ranks can raise it together."""

    def __init__(self, reading: Reading) -> None:
        self.failure: Exception | None = None
        self.steps = self.kept_steps = self._samples = 0
        self._shard, self._keys, self._id_key = reading

    def add(self, outputs: Any) -> None:
        positions = self._next_positions()
        # Lightning turns a training step's None into an empty dict.
        if self.failure or outputs is None or (isinstance(outputs, dict) and not outputs):
            return
        try:
            self._keep(self._read(outputs, positions))
            self.kept_steps += 1
        except Exception as error:
            self.failure = error

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of all that was kept."""

    @abc.abstractmethod
    def _keep(self, step: Step) -> None:
        """Take a copy, since a step may write its next output into the same memory."""

    def _next_positions(self) -> NDArray[np.int64] | None:
        self.steps += 1
        if self._shard is not None and self.steps > len(self._shard.batch_sizes):
            self._shard = None  # the loader makes batches that its sampler does not
        if self._shard is None:
            return None
        shard = self._shard
        first = shard.rank + self._samples * shard.ranks
        self._samples += shard.batch_sizes[self.steps - 1]
        end = shard.rank + self._samples * shard.ranks
        positions = np.arange(first, end, shard.ranks, dtype=np.int64)
        if end > shard.samples:
            positions[positions >= shard.samples] = PADDING
        return positions

    def _read(self, outputs: Any, positions: NDArray[np.int64] | None) -> Step:
        ids = None
        if self._id_key is not None:
            ids = _pick(outputs, [self._id_key], "id_key")[self._id_key]
            ids = copy_ids(ids, f"id_key {self._id_key!r}")
        if self._keys is not None:
            outputs = _pick(outputs, self._keys, "keys")
        if not self.kept_steps:
            pack(outputs, ROOT)  # refuse what cannot travel now, not after the whole epoch
        return Step(outputs, ids, positions)


def _pick(outputs: Any, keys: Sequence[Any], argument: str) -> dict[Any, Any]:
    branch = take_apart(outputs)
    if branch is None or branch.keys is None:
        raise TypeError(
            f"{argument} needs the step to return a dict, not a {type(outputs).__name__}."
        )
    named = dict(zip(branch.keys, branch.children, strict=True))
    if missing := [key for key in keys if key not in named]:
        raise ValueError(f"{argument} names {missing}, but the step returned {list(named)}.")
    return {key: named[key] for key in keys}
