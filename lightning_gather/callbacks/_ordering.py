"""Puts what the collectors of all ranks handed over into one process's order."""

from typing import Any, NamedTuple

from lightning_gather.callbacks._collector import PADDING, ROOT
from lightning_gather.collectives._columns import (
    Indices,
    count_rows,
    first_of_each_id,
    select_rows,
)
from lightning_gather.collectives._errors import shorten
from lightning_gather.collectives._structure import map_columns


class Ordered(NamedTuple):
    outputs: Any
    doubt: str | None = None  # what could not be put in order, for a warning


class _Order(NamedTuple):
    rows: Indices
    out_of: int


def put_in_order(gathered: dict[str, Any], ranks: int) -> Ordered:
    outputs, ids = gathered[ROOT], gathered["ids"]
    is_placed = all(gathered["is_placed"])
    if outputs is None or (ids is None and ranks == 1):
        return Ordered(outputs)
    if ids is None and not is_placed:
        return Ordered(
            outputs,
            "the loader's order cannot be known, so the outputs are in rank order and may hold "
            "repeated samples. Return an id for each sample and pass id_key",
        )
    if ids is None:
        of_samples = _by_position(gathered["positions"])
    else:
        of_samples = _Order(first_of_each_id(ids, "id_key"), len(ids))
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


def _by_position(positions: Indices) -> _Order:
    rows = first_of_each_id(positions, "positions")
    return _Order(rows[positions[rows] != PADDING], len(positions))
