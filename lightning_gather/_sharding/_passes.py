"""One epoch of a map-style loader: by a plan that all ranks know, or kept in step as it goes."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gather._comm import CommContext
from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Pass, Settings, Start, Steps
from lightning_gather._sharding._plan import EpochPlan
from lightning_gather._sharding._rounds import Item, Rounds, Sameness
from lightning_gather._sharding._step import Share, Step

_Load = Callable[[Iterator[tuple[Share, Any]], Start], Iterator[Any]]


class PlannedPass(Pass):
    """It does not communicate. ``place`` is the cursor but for the steps."""

    plan: EpochPlan

    def __init__(
        self, plan: EpochPlan, load: _Load, comm: CommContext, start: Start, place: Cursor
    ) -> None:
        self.plan, self.length, self.first_step = plan, len(plan), plan.first_step
        self._load, self._comm, self._start, self._place = load, comm, start, place
        self._finished = [plan.first_step] * comm.size

    def skip(self, finished: list[int]) -> None:
        """By rank, the steps that need not be taken. A rank that is ahead is idle until then."""
        self._finished, self.first_step = finished, min(finished)

    def steps(self, stop: int | None) -> Steps:
        stop = len(self.plan) if stop is None else min(stop, len(self.plan))
        own_first = min(self._finished[self._comm.rank], stop)
        for index in range(self.first_step, own_first):
            yield None, self._step(index, stop)
        steps = (self._step(index, stop) for index in range(own_first, stop))
        if own_first < stop:
            yield from self._load(((step.share, step) for step in steps), self._start)

    def cursor(self, steps: int, is_complete: bool) -> Cursor:
        return _at(self._place, steps, is_complete, self.plan)

    def _step(self, index: int, stop: int) -> Step:
        rank = self._comm.rank
        step = self.plan.step(index, rank)
        step.is_last, step.seed = index + 1 == stop, self._start.seed_for("step", index, rank)
        if step.first_uneven is not None and step.first_uneven >= stop:
            step.first_uneven = None
        if index < max(self._finished):
            pairs = zip(step.rows_by_rank, self._finished, strict=True)
            step.rows_by_rank = [0 if index < first else rows for rows, first in pairs]
            step.is_finished = index < self._finished[rank]
        return step


class OwnPass(Pass):
    """``length`` is this rank's. ``due_steps`` is for a loader that may drop batches."""

    def __init__(
        self,
        items: Iterator[Item],
        length: int | None,
        settings: Settings,
        start: Start,
        sameness: Sameness,
        place: Cursor,
        led_by: EpochPlan | None = None,
        due_steps: int = 0,
    ) -> None:
        self.first_step = 0 if start.cursor is None else start.cursor.steps
        self._rounds = Rounds(items, settings, start, sameness, first_step=self.first_step)
        self._place, self._led_by, self._due_steps = place, led_by, due_steps
        lengths = settings.comm.handshake("the start of a loader", length)
        self.length = None if None in lengths else max(lengths)

    def steps(self, stop: int | None) -> Steps:
        due_steps = self._due_steps if stop is None else min(self._due_steps, stop)
        for batch, step in self._rounds.steps(stop):
            step.due_steps = due_steps
            yield batch, step

    def cursor(self, steps: int, is_complete: bool) -> Cursor:
        cursor = _at(self._place, steps, is_complete, self._led_by)
        if cursor.batches is not None:
            cursor.batches += (steps - self.first_step) * (1 if cursor.is_own else cursor.ranks)
        return cursor


def _at(place: Cursor, steps: int, is_complete: bool, plan: EpochPlan | None) -> Cursor:
    rows = None if plan is None else plan.order.bounds[plan.batches_before(steps)]
    return dataclasses.replace(place, steps=steps, is_complete=is_complete, rows=rows)
