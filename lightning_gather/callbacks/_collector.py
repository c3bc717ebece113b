"""Keeps one loader's step outputs on one rank, with the place of each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_gather._loaders import Shard
from lightning_gather.collectives._assembly import join
from lightning_gather.collectives._columns import count_rows, first_of_each_id
from lightning_gather.collectives._packing import pack
from lightning_gather.collectives._structure import map_columns, map_leaves, take_apart

ROOT = "outputs"
SHAPE_HINT = "; wrap samples of different sizes in Rows, or leave this out with keys="
PADDING = -1


class Collector:
    """A failure is kept, not raised, so that all ranks can raise it together."""

    def __init__(self, shard: Shard | None, keys: Sequence[str] | None, id_key: str | None) -> None:
        self.failure: Exception | None = None
        self._shard, self._keys, self._id_key = shard, keys, id_key
        self._steps = self._samples = 0
        self._outputs: list[Any] = []
        self._ids: list[Any] = []
        self._positions: list[Any] = []
        self._per_batch: set[str] = set()
        self._unmatched: set[str] = set()

    def add(self, output: Any) -> None:
        positions = self._next_positions()
        if output is None or self.failure is not None:
            return
        try:
            self._keep(output, positions)
        except Exception as error:
            self.failure = error

    def hand_over(self, call: str) -> dict[str, Any]:
        """Everything that was kept, as data for a gather. The collector lets go of it."""
        if self.failure is not None:
            raise self.failure
        outputs, self._outputs = self._outputs, []
        positions = self._positions if self._shard is not None else []
        return {
            ROOT: join(outputs, call=call, root=ROOT, noun="step", shape_hint=SHAPE_HINT),
            "ids": join(self._ids, call=call, root=str(self._id_key), noun="step"),
            "positions": np.concatenate(positions) if positions else None,
            "batch_positions": np.array([batch[0] for batch in positions], dtype=np.int64),
            "is_placed": [self._shard is not None or not outputs],
            "per_batch": sorted(self._per_batch),
            "unmatched": sorted(self._unmatched),
        }

    def _next_positions(self) -> Any:
        if self._shard is not None and self._steps == len(self._shard.batch_sizes):
            self._shard = None  # the loader makes batches that its sampler does not
        if self._shard is None:
            return None
        size = self._shard.batch_sizes[self._steps]
        own = np.arange(self._samples, self._samples + size, dtype=np.int64)
        self._steps, self._samples = self._steps + 1, self._samples + size
        positions = self._shard.rank + own * self._shard.ranks
        return np.where(positions < self._shard.samples, positions, PADDING)

    def _keep(self, output: Any, positions: Any) -> None:
        rows = None if positions is None else len(positions)
        if self._id_key is not None:
            ids = _to_host(_pick(output, [self._id_key], "id_key")[self._id_key])
            first_of_each_id(ids, f"id_key {self._id_key!r}")
            self._ids.append(ids)
            rows = len(ids)
        if self._keys is not None:
            output = _pick(output, self._keys, "keys")
        if not self._outputs:
            pack(output, ROOT)  # refuse what cannot travel now, not after the whole epoch

        def keep_column(path: str, column: Any) -> Any:
            count = count_rows(column)
            if count is None:
                self._per_batch.add(path)
            elif rows is not None and count != rows:
                self._unmatched.add(path)
            return map_leaves(_to_host, column, path)

        self._outputs.append(map_columns(keep_column, output, ROOT))
        self._positions.append(positions)


def _pick(output: Any, keys: Sequence[str], argument: str) -> dict[str, Any]:
    branch = take_apart(output)
    if branch is None or branch.keys is None:
        raise TypeError(
            f"{argument} needs the step to return a dict, not a {type(output).__name__}."
        )
    named = dict(zip(branch.keys, branch.children, strict=True))
    if missing := [key for key in keys if key not in named]:
        raise ValueError(f"{argument} names {missing}, but the step returned {list(named)}.")
    return {key: named[key] for key in keys}


def _to_host(leaf: Any) -> Any:
    """A copy, since a step may write its next output into the same memory."""
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", copy=True)
    return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf
