"""Keeps one loader's rows on this rank's own disk, and gives them back in order.

A model's step leaves the caches cold, where each call costs ten times as much. So a step is only
copied as it arrives. A thread encodes and stores it later, among many.
"""

import contextlib
import copy
import pathlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lightning_gather._comm import CommContext
from lightning_gather.callbacks._collecting import (
    PADDING,
    UNKNOWN_ORDER,
    Collector,
    Selection,
    StepOutputs,
    as_id_type,
    positions_of,
)
from lightning_gather.callbacks._files._columns import (
    OBJECT_BYTES,
    Columns,
    join_alike,
    named_columns,
    to_plain,
    weigh,
)
from lightning_gather.callbacks._files._formats import Format
from lightning_gather.callbacks._files._merging import Chunk, Keys
from lightning_gather.callbacks._files._records import (
    append_record,
    naming_the_folder,
    read_records,
    scratch_file,
)
from lightning_gather.callbacks._files._runs import SortedRuns
from lightning_gather.callbacks._files._types import ColumnType
from lightning_gather.callbacks._files._worker import Worker

_SORTED_AT_ONCE_BYTES = 2**24
_ENCODED_AT_ONCE_BYTES = 2**20  # with no ids to sort by, while the rows are still in the cache
_UNMATCHED = (
    "the rows that the steps return do not match the samples of each batch, so they are in rank "
    "order and may hold repeated samples. Return one row for each sample (a Rows, if sizes "
    "differ), or else an id for each row and pass id_key"
)


class Spool(Collector):
    """While it is open how a list is read, steps are stored as they are and encoded on trial."""

    def __init__(
        self, selection: Selection, format: Format, folder: pathlib.Path | None, loaders: int
    ) -> None:
        super().__init__(selection)
        self.format = format
        self.rows = self.nbytes = 0
        self.order_warning: str | None = None  # why the positions cannot be trusted
        self.folder, self._room = folder, _SORTED_AT_ONCE_BYTES // loaders
        if selection.id_key is None:
            self._room = min(self._room, _ENCODED_AT_ONCE_BYTES)
        self._waiting: list[StepOutputs] = []
        self._waiting_bytes = self._encoded_steps = 0
        self._runs = SortedRuns(format, folder, sorts=selection.id_key is not None)
        self._unsettled: IO[bytes] | None = None
        self._trial = format  # a copy, once there are unsettled steps
        self._settled_order_warning: str | None = None
        self._worker = Worker()  # while it runs, the types, the lists and the files are its own
        self._refused: StepOutputs | None = None  # the step that the format cannot hold

    def read(self) -> Iterator[Chunk]:
        """All rows, by id if there are ids and else as they arrived. Call ``compare`` first."""
        if self._unsettled is not None:
            self.order_warning = self._settled_order_warning
            for steps, _ in read_records(self._unsettled):
                self._store([StepOutputs(*step) for step in steps])
            self._unsettled.close()
        return self._runs.read(self.id_type)

    def close(self) -> None:
        self._worker.close()
        self._waiting = []
        self._runs.close()
        if self._unsettled is not None:
            with contextlib.suppress(OSError):  # a full disk refuses the buffer once more
                self._unsettled.close()

    def _keep(self, step: StepOutputs) -> None:
        self._keep_plain(step._replace(outputs=to_plain(step.outputs)))

    def _keep_plain(self, step: StepOutputs) -> None:
        if step.outputs is None:
            return
        self._waiting.append(step)
        nbytes = weigh(step.outputs) + (0 if step.ids is None else weigh(step.ids))
        self.nbytes += nbytes
        self._waiting_bytes += nbytes + 2 * OBJECT_BYTES
        if self._waiting_bytes >= self._room:
            self._flush(wait=not self._encoded_steps)
        elif len(self._waiting) >= self._encoded_steps:
            self._flush(wait=True)  # steps 1, 2, 4, ... show early whether the format holds them

    def _describe(self) -> ColumnType | None:
        self._flush(wait=True)
        return self._trial.type

    def _compare(self, comm: CommContext, call: str, descriptions: Sequence[Any]) -> None:
        self.lists.check_columns()
        joined = type(self.format)()
        joined.widen(*(ColumnType.from_json(each) for each in descriptions if each))

    def _flush(self, *, wait: bool) -> None:
        if steps := self._waiting:
            self._worker.start(self._take_in, steps)
            self._encoded_steps += len(steps)
            self._waiting, self._waiting_bytes = [], 0
        if wait:
            self._worker.wait()

    def _take_in(self, steps: list[StepOutputs]) -> None:
        format_before, id_type_before = copy.copy(self._trial), self.id_type
        try:
            for step in steps:
                self._survey(step)
            self.lists.check_columns()
            if self._unsettled is None and self.lists.is_settled:
                self._store(steps)
            else:
                self._store_on_trial(steps)
        except (TypeError, ValueError):
            self.id_type = id_type_before
            self._refused = self._first_refused(steps, format_before)
            raise

    def _store_on_trial(self, steps: list[StepOutputs]) -> None:
        if self._unsettled is None:
            self._unsettled, self._trial = scratch_file(self.folder), copy.copy(self.format)
            self._settled_order_warning = self.order_warning
        self._encode(steps, self._trial)
        with naming_the_folder(self.folder):
            append_record(self._unsettled, [tuple(step) for step in steps])

    def _first_refused(self, steps: list[StepOutputs], format: Format) -> StepOutputs:
        for step in steps:
            try:
                self._survey(step)
                self._encode([step], format)
            except (TypeError, ValueError):
                return step
        return steps[0]

    def _store(self, steps: list[StepOutputs]) -> None:
        if (chunk := self._encode(steps, self.format)) is not None:
            self._runs.add(chunk, self.id_type)
            self.rows += len(chunk)

    def _encode(self, steps: list[StepOutputs], format: Format) -> Chunk | None:
        if not (real := list(filter(None, map(self._real_rows, steps)))):
            return None
        columns, keys, positions = zip(*real, strict=True)
        table = format.concat([format.encode(alike) for alike in join_alike(columns)])
        return Chunk.of(format, np.concatenate(keys), np.concatenate(positions), table)

    def _real_rows(self, step: StepOutputs) -> tuple[Columns, Keys, NDArray[np.int64]] | None:
        """The columns without padding, with each row's key and position. None if none is left."""
        outputs = self.lists.as_columns(step.outputs)
        columns, rows = named_columns(outputs, step.ids)
        of_samples = self._positions(step, outputs)
        positions = positions_of(of_samples, rows)
        if step.ids is None and columns:
            if of_samples is None:
                self.order_warning = UNKNOWN_ORDER
            elif len(of_samples) != rows:
                self.order_warning = _UNMATCHED
            elif positions[-1] == PADDING:
                positions = positions[positions != PADDING]
                columns = {name: column[: len(positions)] for name, column in columns.items()}
        if not (columns and len(positions)):
            return None
        keys = positions if step.ids is None else as_id_type(step.ids, self.id_type)
        return columns, keys, positions
