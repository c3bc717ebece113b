"""What earlier runs kept of one loader, and the place from which the ranks go on.

Each record says which stretch of one process's rows it holds. The run goes on after the last step
up to which those stretches leave no gap, so the number of ranks may change.
"""

import dataclasses
import heapq
import pathlib
import re
from typing import Any

import numpy as np

from lightning_gather._comm import CommContext
from lightning_gather._sharding import Cursor, PlannedPass
from lightning_gather.callbacks._resuming._journal import Journal, JournaledSpool, Span


class Kept:
    """``spool`` appends to this rank's own journal. ``start`` is the loader's first cursor."""

    def __init__(
        self,
        spool: JournaledSpool,
        journal: Journal,
        index: int,
        start: Cursor,
        owner: int,
        goes_by_rows: bool,
    ) -> None:
        self.spool, self.journals = spool, [journal]
        self._index, self._start, self._owner = index, start, owner
        self._goes_by_rows = goes_by_rows
        self._spans: list[list[Span]] = []  # by journal
        self._communicates = False

    def agree(self, comm: CommContext, call: str) -> Cursor:
        """Every rank must call this."""
        own = self.journals[0]
        with comm.preparing(call):
            seen = sorted(_writers_in(own.folder, self._index))
        seen_by_rank = comm.handshake(call, seen)
        with comm.preparing(call):
            for writer in (each for each in seen if each >= comm.size):
                viewers = [rank for rank, theirs in enumerate(seen_by_rank) if writer in theirs]
                if viewers[writer % len(viewers)] == comm.rank:
                    self.journals.append(own.beside(journal_name(writer, self._index)))
            self._spans = [journal.scan() for journal in self.journals]
            spans = np.array([x for each in self._spans for x in each], np.int64).reshape(-1, 4)
            flags = [
                any(x.has_communicated for x in self.journals),
                [y for x in self.journals for y in x.keys],
            ]
        communicates, keys = zip(*comm.handshake(call, flags), strict=True)
        self._communicates = any(communicates)
        self.spool.earlier_keys = {tuple(each) for of_rank in keys for each in of_rank}
        steps, rows = _finished(comm.all_gather(call, spans))
        rows_done = rows if self._goes_by_rows else None
        return dataclasses.replace(
            self._start, steps=steps, rows=rows_done, first_batch_rows=None, batches=None
        )

    def count_own_steps(self, running: Any, place: Cursor) -> int:
        """Where steps do not communicate, a rank also keeps those that it is ahead by."""
        steps = place.steps
        if self._communicates or not (self._goes_by_rows and isinstance(running, PlannedPass)):
            return steps
        for span in (each for each in self._spans[0] if each.step >= place.steps):
            if span.step != steps or steps >= len(running.plan):
                break
            if span != Span.of(running.plan.step(steps, self._owner % running.plan.ranks)):
                break
            steps += 1
        return steps

    def replay(self, place: Cursor, own_steps: int) -> None:
        """Drop what will be computed again, and feed the rest to the spool."""
        for journal in self.journals:
            journal.drop_from(own_steps if journal is self.journals[0] else place.steps)
        records = heapq.merge(*(each.read() for each in self.journals), key=lambda x: x.span)
        self.spool.replay(records, self._communicates)


def journal_name(rank: int, loader: int) -> str:
    return f"rank{rank}-loader{loader}.steps"


def _writers_in(folder: pathlib.Path, loader: int) -> list[int]:
    names = (re.fullmatch(rf"rank(\d+)-loader{loader}\.steps", x.name) for x in folder.iterdir())
    return [int(each[1]) for each in names if each]


def _finished(spans: Any) -> tuple[int, int]:
    """The steps that are whole, and their rows."""
    start, stop, end_of_step, step = spans[np.argsort(spans[:, 0], kind="stable")].T
    follows = np.logical_and.accumulate(start == np.concatenate([[0], stop])[:-1])
    whole = np.flatnonzero(follows & (stop == end_of_step))
    return (int(step[whole[-1]]) + 1, int(stop[whole[-1]])) if len(whole) else (0, 0)
