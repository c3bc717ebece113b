"""Keeps one loader's outputs in memory, and puts those of all ranks into one process's order."""

import functools
import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gather._comm import CommContext
from lightning_gather._errors import GatherMismatchError, shorten
from lightning_gather._tree import (
    Indices,
    flatten_node,
    map_columns,
    num_rows,
    take_rows,
    tree_concat,
)
from lightning_gather.callbacks._collecting._collector import (
    Collector,
    Selection,
    StepOutputs,
    positions_of,
)
from lightning_gather.callbacks._collecting._host_copy import ROOT
from lightning_gather.callbacks._collecting._ordering import (
    PADDING,
    UNKNOWN_ORDER,
    as_id_type,
    in_order,
)

_SHAPE_HINT = (
    "; pass pad_value= to pad the others, wrap samples of different sizes in Rows, or leave this "
    "out with keys="
)
_STAGED_BYTES = 2**26


class Ordered(NamedTuple):
    outputs: Any
    order_warning: str | None = None  # what could not be put in order


class MemoryCollector(Collector):
    """Joins one step of each form as it goes, so that what cannot be joined fails early."""

    def __init__(
        self, selection: Selection, name: str, pad_value: float | None, allow_pickle: bool
    ) -> None:
        super().__init__(selection, allow_pickle)
        self._name, self._pads = name, pad_value is not None
        self._options: dict[str, Any] = {
            "pad_value": pad_value,
            "allow_pickle": allow_pickle,
            "shape_hint": _SHAPE_HINT,
        }
        self._steps: list[StepOutputs] = []
        self._examples: dict[Hashable, StepOutputs] = {}  # by form
        self._compared: Sequence[Any] = ()

    def gather(self, comm: CommContext, call: str, dst: int | None) -> Ordered | None:
        """All ranks' outputs, or None off ``dst``. Every rank must call this after ``compare``."""
        with comm.preparing(call):
            own = self._join_all()
        self.close()
        gathered = self._gather(comm, call, own, dst=dst)
        del own
        if gathered is None:
            return None
        outputs, order_warning = _put_in_order(gathered, comm.size)
        return Ordered(self.lists.as_returned(outputs), order_warning)

    def close(self) -> None:
        self._steps, self._examples = [], {}

    def _keep(self, step: StepOutputs) -> None:
        if step.outputs is None:
            return
        self._survey(step)
        self._steps.append(step)
        form = _form(self.lists.as_columns(step.outputs), self._pads)
        if self._examples.setdefault(form, step) is step:
            try:
                self._join(list(self._examples.values()))
            except GatherMismatchError:
                self._join(self._steps)  # for an error with the steps' own numbers
                raise

    def _describe(self) -> int:
        return zlib.crc32(ascii(sorted(map(ascii, self._examples))).encode())

    def _compare(self, comm: CommContext, call: str, descriptions: Sequence[Any]) -> None:
        if len(set(descriptions)) > 1 and descriptions != self._compared:
            with comm.preparing(call):
                examples = {ROOT: self._join(list(self._examples.values()))}
            self._gather(comm, call, examples, dst=comm.ranks[0])
            self._compared = descriptions

    def _gather(self, comm: CommContext, call: str, data: Any, dst: int | None) -> Any:
        # With NCCL alone the outputs travel through the GPU, which may not hold them all.
        chunk_bytes = _STAGED_BYTES if comm.host is None else None
        return comm.all_gather(call, data, dst=dst, chunk_bytes=chunk_bytes, **self._options)

    def _place(self, steps: list[StepOutputs]) -> list["_Placed"]:
        columns = [self.lists.as_columns(step.outputs) for step in steps]
        return [
            _Placed(outputs, step.ids, self._positions(step, outputs))
            for step, outputs in zip(steps, columns, strict=True)
        ]

    def _join(self, steps: list[StepOutputs]) -> Any:
        return self._concat(_Survey().read(self._place(steps)))

    def _concat(self, outputs: list[Any]) -> Any:
        return tree_concat(outputs, call=self._name, root=ROOT, noun="step", **self._options)

    def _join_all(self) -> dict[str, Any]:
        steps, survey = self._place(self._steps), _Survey()
        ids = [as_id_type(step.ids, self.id_type) for step in steps if step.ids is not None]
        if ids:
            pairs = zip(steps, ids, strict=True)
            positions = [positions_of(step.positions, len(own)) for step, own in pairs]
        else:
            positions = [step.positions for step in steps if step.positions is not None]
        firsts = [positions_of(step.positions, 1)[0] for step in steps]
        return {
            ROOT: self._concat(survey.read(steps)),
            "ids": tree_concat(ids, call=self._name, root="id_key", noun="step"),
            "positions": np.concatenate(positions) if positions else None,
            "batch_positions": np.array(firsts, np.int64),
            "is_placed": [all(step.positions is not None for step in steps)],
            "per_batch": sorted(survey.per_batch),
            "unmatched": sorted(survey.unmatched),
        }


def _form(value: Any, pads: bool) -> tuple[Any, ...]:
    """All that decides whether two steps can be joined."""
    if isinstance(value, Tensor | np.ndarray):
        is_text = isinstance(value, np.ndarray) and value.dtype.kind in "SU"
        dtype = value.dtype.kind if is_text else value.dtype  # type: ignore[union-attr]
        widths = () if pads else value.shape[1:]
        return dtype, value.ndim, widths, value.shape[:1] == (0,)
    if (branch := flatten_node(value)) is None or branch.kind == "Rows":
        return type(value), num_rows(value) == 0
    children = tuple(_form(child, pads) for child in branch.children)
    return branch.kind, tuple(branch.keys or ()), children


class _Placed(NamedTuple):
    outputs: Any
    ids: Any
    positions: Any


class _Survey:
    """Sorts the paths of the outputs by how their rows relate to each batch's samples."""

    def __init__(self) -> None:
        self.per_batch: set[str] = set()
        self.unmatched: set[str] = set()
        self._with_rows: set[str] = set()
        self._lone: set[str] = set()  # a value with no rows in a batch of one, so that sample's

    def read(self, steps: list[_Placed]) -> list[Any]:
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
        if num_rows(column) is not None or path not in self._with_rows - self.per_batch:
            return column
        if isinstance(column, Tensor | np.ndarray):
            return column[None]
        return [column] if type(column) in (bool, int, float) else column  # from tolist()


class _Order(NamedTuple):
    rows: Indices
    out_of: int


def _put_in_order(gathered: dict[str, Any], ranks: int) -> Ordered:
    """Arrange what the collectors of all ranks have joined."""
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
