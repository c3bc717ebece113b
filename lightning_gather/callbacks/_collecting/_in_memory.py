"""Keeps one loader's outputs in memory, and puts those of all ranks into one process's order."""

import functools
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gather._errors import shorten
from lightning_gather._tree import Indices, map_columns, num_rows, take_rows, tree_concat
from lightning_gather.callbacks._collecting._collector import ROOT, Collector, StepOutputs
from lightning_gather.callbacks._collecting._ordering import PADDING, UNKNOWN_ORDER, in_order

SHAPE_HINT = "; wrap samples of different sizes in Rows, or leave this out with keys="


class MemoryCollector(Collector):
    def hand_over(self, call: str) -> dict[str, Any]:
        """Everything that was kept, as data for a gather. The collector lets go of it."""
        if self.failure is not None:
            raise self.failure
        steps, survey = self._take_waiting(), _Survey()
        outputs = survey.read(steps)
        ids = [step.ids for step in steps if step.ids is not None]
        if ids:
            positions = [step.positions_of(len(own)) for step, own in zip(steps, ids, strict=True)]
        else:
            positions = [step.positions for step in steps if step.positions is not None]
        is_placed = all(step.positions is not None for step in steps)
        return {
            ROOT: tree_concat(outputs, call=call, root=ROOT, noun="step", shape_hint=SHAPE_HINT),
            "ids": tree_concat(ids, call=call, root="id_key", noun="step"),
            "positions": np.concatenate(positions) if positions else None,
            "batch_positions": np.array([step.positions_of(1)[0] for step in steps], np.int64),
            "is_placed": [is_placed],
            "per_batch": sorted(survey.per_batch),
            "unmatched": sorted(survey.unmatched),
        }


class _Survey:
    """Sorts the paths of the outputs by how their rows relate to each batch's samples."""

    def __init__(self) -> None:
        self.per_batch: set[str] = set()
        self.unmatched: set[str] = set()
        self._with_rows: set[str] = set()
        self._lone: set[str] = set()  # a value with no rows in a batch of one, so that sample's

    def read(self, steps: list[StepOutputs]) -> list[Any]:
        """Each step's outputs, fit to be joined."""
        for step in steps:
            samples = step.positions if step.ids is None else step.ids
            map_columns(functools.partial(self._note, samples), step.outputs, ROOT)
        if self._lone & self._with_rows:
            return [map_columns(self._unsqueeze, step.outputs, ROOT) for step in steps]
        return [step.outputs for step in steps]

    def _note(self, samples: Any, path: str, column: Any) -> None:
        if (rows := num_rows(column)) is None:
            is_lone = samples is not None and len(samples) == 1
            (self._lone if is_lone else self.per_batch).add(path)
        else:
            self._with_rows.add(path)
            if samples is not None and rows != len(samples):
                self.unmatched.add(path)

    def _unsqueeze(self, path: str, column: Any) -> Any:
        """``squeeze()`` takes the rows from a batch of one, which one process may never meet."""
        is_squeezed = isinstance(column, Tensor | np.ndarray) and not column.ndim
        return column[None] if is_squeezed and path in self._with_rows - self.per_batch else column


class Ordered(NamedTuple):
    outputs: Any
    order_warning: str | None = None  # what could not be put in order, for a warning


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
        if path in unmatched or num_rows(column) != order.out_of:
            left.append(path)
            return column
        return take_rows(column, order.rows)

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
