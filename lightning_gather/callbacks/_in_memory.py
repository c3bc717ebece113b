"""Keeps one loader's outputs in memory, and puts those of all ranks into one process's order."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gather.callbacks._collector import ROOT, Collector, Reading, Step
from lightning_gather.callbacks._ordering import PADDING, UNKNOWN_ORDER, in_order
from lightning_gather.collectives._assembly import join
from lightning_gather.collectives._columns import Indices, count_rows, select_rows
from lightning_gather.collectives._errors import shorten
from lightning_gather.collectives._structure import Rows, map_columns, map_leaves

SHAPE_HINT = "; wrap samples of different sizes in Rows, or leave this out with keys="


class MemoryCollector(Collector):
    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._kept: list[Step] = []
        self._per_batch: set[str] = set()
        self._unmatched: set[str] = set()

    def hand_over(self, call: str) -> dict[str, Any]:
        """Everything that was kept, as data for a gather. The collector lets go of it."""
        if self.failure is not None:
            raise self.failure
        steps, self._kept = self._kept, []
        outputs = [step.outputs for step in steps]
        ids = [step.ids for step in steps if step.ids is not None]
        if ids:
            positions = [step.positions_of(len(own)) for step, own in zip(steps, ids, strict=True)]
        else:
            positions = [step.positions for step in steps if step.positions is not None]
        is_placed = all(step.positions is not None for step in steps)
        return {
            ROOT: join(outputs, call=call, root=ROOT, noun="step", shape_hint=SHAPE_HINT),
            "ids": join(ids, call=call, root="id_key", noun="step"),
            "positions": np.concatenate(positions) if positions else None,
            "batch_positions": np.array([step.positions_of(1)[0] for step in steps], np.int64),
            "is_placed": [is_placed],
            "per_batch": sorted(self._per_batch),
            "unmatched": sorted(self._unmatched),
        }

    def close(self) -> None:
        self._kept = []

    def _keep(self, step: Step) -> None:
        samples = step.positions if step.ids is None else step.ids

        def keep_column(path: str, column: Any) -> Any:
            rows = count_rows(column)
            if rows is None:
                self._per_batch.add(path)
            elif samples is not None and rows != len(samples):
                self._unmatched.add(path)
            if isinstance(column, Rows):
                return map_leaves(_copy_to_host, column, path)
            return _copy_to_host(column)

        self._kept.append(step._replace(outputs=map_columns(keep_column, step.outputs, ROOT)))


class Ordered(NamedTuple):
    outputs: Any
    doubt: str | None = None  # what could not be put in order, for a warning


class _Order(NamedTuple):
    rows: Indices
    out_of: int


def put_in_order(gathered: dict[str, Any], ranks: int) -> Ordered:
    """Arrange what the collectors of all ranks handed over."""
    outputs, ids, positions = gathered[ROOT], gathered["ids"], gathered["positions"]
    is_placed = all(gathered["is_placed"])
    if outputs is None or (ids is None and ranks == 1):
        return Ordered(outputs)
    if ids is None and not is_placed:
        return Ordered(outputs, UNKNOWN_ORDER)
    if ids is None:
        of_samples = _by_position(positions)
    else:
        of_samples = _Order(in_order(ids, positions), len(ids))
    of_batches = _by_position(gathered["batch_positions"]) if is_placed else None
    per_batch, unmatched = set(gathered["per_batch"]), set(gathered["unmatched"])
    left: list[str] = []

    def arrange(path: str, column: Any) -> Any:
        order = of_batches if path in per_batch else of_samples
        if order is None:
            return column
        if path in unmatched or count_rows(column) != order.out_of:
            left.append(path)
            return column
        return select_rows(column, order.rows)

    outputs = map_columns(arrange, outputs, ROOT)
    if not left:
        return Ordered(outputs)
    return Ordered(
        outputs,
        f"the rows of {', '.join(shorten(left))} do not match the samples of each batch, so they "
        "are in rank order and may hold repeated samples. Return one row for each sample (a Rows, "
        "if sizes differ), or leave them out with keys=",
    )


def _by_position(positions: Any) -> _Order:
    rows = in_order(positions, positions)
    return _Order(rows[positions[rows] != PADDING], len(positions))


def _copy_to_host(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", copy=True)
    return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf
