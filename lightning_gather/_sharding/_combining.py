"""Takes the steps of one loader, or of several whose batches go into one step."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Dealer, Pass, Settings, Start, Steps
from lightning_gather._sharding._map_style import MapDealer
from lightning_gather._sharding._reading import follows_its_sampler
from lightning_gather._sharding._rounds import first_dimension
from lightning_gather._sharding._sampling import Sampling
from lightning_gather._sharding._shown import unsharded
from lightning_gather._sharding._step import Step
from lightning_gather._sharding._streams import StreamDealer

_CURE = "Give the loaders drop_last=True, or as many rows and one batch size"


def make_dealer(loader: Any, settings: Settings) -> Dealer:
    loader = unsharded(loader)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return StreamDealer(loader, settings)
    sampling = Sampling(loader, settings.comm.size, settings.may_shard)
    # A loader's own __iter__ is left alone where there is no share to give it, nor padding to drop.
    is_left = sampling.is_lazy or (sampling.is_own and settings.is_training)
    if is_left and not follows_its_sampler(loader):
        return StreamDealer(loader, settings)
    return MapDealer(loader, sampling, settings)


@dataclasses.dataclass
class _Loader:
    dealer: Dealer
    start: Start
    running: Pass
    taken: int  # steps of the running pass
    steps: Steps | None = None
    has_ended: bool = False  # at least once


class Epoch:
    """``mode`` is a ``CombinedLoader``'s, and ``limit`` cuts a length as a Trainer does."""

    def __init__(
        self,
        dealers: Sequence[Dealer],
        start: Start,
        is_training: bool,
        mode: str = "min_size",
        limit: Callable[[int | None], int | None] = lambda length: length,
        cursors: Sequence[Cursor] | None = None,
        first_step: int = 0,
    ) -> None:
        self._mode, self._is_training, self.first_step = mode, is_training, first_step
        self._loaders: list[_Loader] = []
        for at, dealer in enumerate(dealers):
            cursor = None if cursors is None else cursors[at]
            own = dataclasses.replace(
                start,
                loader=start.loader + at,
                cycle=0 if cursor is None else cursor.cycle,
                cursor=cursor,
                is_combined=len(dealers) > 1,
            )
            running = dealer.start(own)
            self._loaders.append(_Loader(dealer, own, running, running.first_step))
            self._loaders[-1].has_ended = own.cycle > 0
        self.passes = [each.running for each in self._loaders]
        self.limits = [limit(each.length) for each in self.passes]
        known = [each for each in self.limits if each is not None]
        if mode == "min_size":
            self.length = min(known, default=None)
        else:
            self.length = max(known) if len(known) == len(self.limits) else None
        # Before each of the latest steps: every loader's pass, and its steps so far.
        self._marks: collections.deque[tuple[int, list[tuple[Pass, int]]]] = collections.deque(
            maxlen=(start.saves_every or 1) + 2
        )
        self._mark(first_step)
        if len(dealers) > 1:
            self._check_plans()

    def steps(self) -> Iterator[tuple[list[Any], Step]]:
        """Each step, with a batch of each loader."""
        if len(self._loaders) == 1:
            (loader,) = self._loaders
            for batch, step in loader.running.steps(self.length):
                loader.taken = step.index + 1
                self._mark(loader.taken)
                step.size = step.share.rows or first_dimension(batch)
                yield [batch], step
            return
        for index in itertools.count(self.first_step):
            if index == self.length or (taken := self._take_each()) is None:
                return
            self._mark(index + 1)
            yield self._join(index, taken)

    def cursors(self, steps: int, is_complete: bool) -> list[Cursor]:
        marks = [marks for index, marks in self._marks if index <= steps] or [self._marks[0][1]]
        return [running.cursor(taken, is_complete) for running, taken in marks[-1]]

    def _mark(self, steps: int) -> None:
        self._marks.append((steps, [(each.running, each.taken) for each in self._loaders]))

    def _take_each(self) -> list[tuple[Any, Step] | None] | None:
        taken = []
        for loader in self._loaders:
            if (fetched := self._take(loader)) is None:
                loader.has_ended = True
                if self._mode == "min_size" or all(each.has_ended for each in self._loaders):
                    return None
                if self._mode == "max_size_cycle":
                    cycle = loader.start.cycle + 1
                    loader.start = dataclasses.replace(loader.start, cycle=cycle, cursor=None)
                    loader.running, loader.steps = loader.dealer.start(loader.start), None
                    if (fetched := self._take(loader)) is None:
                        return None
            taken.append(fetched)
        return taken if any(taken) else None

    def _take(self, loader: _Loader) -> tuple[Any, Step] | None:
        if loader.steps is None:
            loader.steps = loader.running.steps(loader.running.length)
        if (fetched := next(loader.steps, None)) is not None:
            loader.taken = fetched[1].index + 1
        return fetched

    def _join(self, index: int, taken: list[tuple[Any, Step] | None]) -> tuple[list[Any], Step]:
        steps = [each[1] for each in taken if each is not None]
        check_shares([step.rows_by_rank for step in steps], self._is_training, self._mode)
        real = [step for step in steps if not step.is_stand_in] or steps
        ends = [
            loader.has_ended or (each is not None and each[1].is_last)
            for loader, each in zip(self._loaders, taken, strict=True)
        ]
        is_alike = all(step.share[1:] == steps[0].share[1:] for step in steps if step.is_split)
        uneven = [step.first_uneven for step in steps if step.first_uneven is not None]
        joined = dataclasses.replace(
            real[0],
            index=index,
            share=real[0].share
            if is_alike and all(x.is_split for x in steps)
            else real[0].share._replace(positions=None, item=None),
            rows_by_rank=[
                next((rows for rows in by_loader if rows != 0), 0)
                for by_loader in zip(*(step.rows_by_rank for step in steps), strict=True)
            ],
            is_last=index + 1 == self.length or (any if self._mode == "min_size" else all)(ends),
            is_split=all(step.is_split for step in steps),
            first_uneven=min(uneven, default=None),
        )
        batches = [
            None if each is None or each[1].is_stand_in > joined.is_stand_in else each[0]
            for each in taken
        ]
        joined.size = joined.share.rows or first_dimension(batches)
        return batches, joined

    def _check_plans(self) -> None:
        """Raise now for a later step, where the plans show it. Only uneven steps can fail."""
        plans = [each.plan for each in self.passes if each.plan is not None]
        if self.length is None or all(plan.first_uneven is None for plan in plans):
            return
        offsets = [each.first_step - self.first_step for each in self.passes if each.plan]
        for index in range(self.first_step, self.length):
            rows = []
            for plan, offset in zip(plans, offsets, strict=False):
                at = index + offset
                at = at % len(plan) if self._mode == "max_size_cycle" and len(plan) else at
                if plan.first_step <= at < len(plan):
                    rows.append(plan.step(at, 0).rows_by_rank)
            check_shares(rows, self._is_training, self._mode)


def check_shares(
    rows_by_loader: list[Sequence[int | None]], is_training: bool, mode: str = ""
) -> None:
    """Raise unless the batches of these loaders can go into one step."""
    idle = {tuple(rows == 0 for rows in by_rank) for by_rank in rows_by_loader}
    if len(idle) > 1 and (is_training or mode != "max_size"):
        cure = "" if is_training else ", or use the mode 'sequential' or 'max_size'"
        raise ValueError(
            "In a step of the combined loaders, some rank has rows of one loader and none of "
            f"another: by rank, {' and '.join(map(str, rows_by_loader))}. {_CURE}{cure}."
        )
    known: list[Any] = [by_rank for by_rank in rows_by_loader if None not in by_rank]
    for first, other in itertools.pairwise(known) if is_training else ():
        if any(a * sum(other) != b * sum(first) for a, b in zip(first, other, strict=True)):
            raise ValueError(
                "In a step of the combined loaders, the ranks' shares differ between the "
                f"loaders: by rank, {first} and {other} rows. No weight of a rank's loss then "
                f"gives one process's gradient. {_CURE}."
            )
