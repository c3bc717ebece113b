"""Leads the ranks through their loaders together, also where their numbers of batches differ."""

import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext, DirectCall, watch_collectives
from lightning_gather._errors import GatherMismatchError
from lightning_gather._lightning import FetchedBatch, Layout, RunningLoop
from lightning_gather.strategies._evaluation import _warnings
from lightning_gather.strategies._evaluation._direct_calls import (
    check_stand_in_call,
    check_uneven_call,
)
from lightning_gather.strategies._evaluation._side_effects import StateSummary
from lightning_gather.strategies._evaluation._stand_ins import stand_in_step
from lightning_gather.strategies._metrics import (
    count_paired_items,
    drop_cached_result,
    find_metrics,
    has_cached_result,
    name_metrics,
    needs_equal_updates,
)
from lightning_gather.strategies._sharded_models import is_model_sharded

_END = "the end of dataloader"
_ADVICE = (
    " Here a step or one of its hooks communicates, but some ranks have no batch left for it. Give "
    "every rank the same number of batches (the strategy does so for a map-style dataset), or move "
    "the call to the end of the epoch. In prediction, gather in predict_step, not in "
    "on_predict_batch_end."
)


class StepSynchronizer:
    """For one run of a validation, test or prediction loop.

    In a short step, some ranks have no batch of their own. They wait for a vote, which the others
    cast just before their first collective, or else after the step. So they run a stand-in step
    only if a partner is needed.

    A rank that finishes a loader waits in a named call. Any call of this package in a longer
    stream's step meets that one, which is an error on all ranks instead of a hang.
    """

    def __init__(
        self,
        trainer: Trainer,
        comm: CommContext,
        loop: RunningLoop,
        fuse_metrics: bool,
        warn: Callable[[str, str], None],
    ) -> None:
        self._trainer, self._comm, self._loop = trainer, comm, loop
        self._fuse_metrics, self._warn = fuse_metrics, warn
        self._is_model_sharded = is_model_sharded(trainer.strategy)
        self.has_sat_out = False  # whether this rank took no step at all in some loader
        # Of the running loader:
        self._layout: Layout | None = None
        self._short_steps: collections.deque[int] = collections.deque()  # not yet voted on
        self._has_empty_ranks = self._is_borrowing = self._may_be_uneven = False

    def pace(
        self, layouts: Sequence[Layout | None], limits: Sequence[float]
    ) -> Generator[FetchedBatch, None, None]:
        """Hand on the loop's batches. A layout is None where the ranks' steps may differ."""
        batches = self._loop.batches()
        fetched = next(batches, None)
        for index, (layout, limit) in enumerate(zip(layouts, limits, strict=True)):
            self._layout, self._is_borrowing, steps = layout, False, 0
            if layout is None:
                own = fetched if fetched is not None and fetched.dataloader_idx == index else None
                yield from self._start_stream(own, index)
            else:
                self._short_steps.extend(step for step in layout.short_steps if step < limit)
                self._has_empty_ranks = len(self._short_steps) == min(len(layout.starts), limit)
            while fetched is not None and fetched.dataloader_idx == index:
                steps = fetched.batch_idx + 1
                yield fetched
                fetched = next(batches, None)
            loader = self._loop.loaders[index]
            if text := _warnings.of_dropped_batches(loader, layout, limit, steps):
                self._warn(text, text)
            self._end_loader(index)

    def run_step(self, step: Callable[[], None], batch_idx: int, dataloader_idx: int) -> None:
        """Run ``step``, which holds the hooks too, unless it is a stand-in that no rank needs."""
        layout = self._layout
        self._pass_short_steps(before=batch_idx)
        is_short = bool(self._short_steps) and self._short_steps[0] == batch_idx
        is_uneven = layout is not None and batch_idx in layout.uneven_steps
        if is_short and batch_idx == 0:
            self._loop.sync_buffers()  # or DDP's first forward pass would need every rank
        if is_short and (self._is_borrowing or (layout and layout.is_padding(batch_idx))):
            self._stand_in_if_needed(step, dataloader_idx)
        elif is_short:
            self._run_and_vote(step)
        elif is_uneven:
            with watch_collectives(self._check):
                step()
        else:
            self._run(step)

    def announce(self, call: str) -> None:
        """Make sure that all ranks are still stepping, before a collective that cannot tell."""
        if self._may_be_uneven:
            self._comm.handshake(call)

    def _run(self, step: Callable[[], None]) -> None:
        if self._is_model_sharded:
            self.announce("the forward pass of a sharded model")
        step()

    def _run_and_vote(self, step: Callable[[], None]) -> None:
        left = len(self._short_steps)

        def vote_once(is_needed: bool) -> None:
            if len(self._short_steps) == left:
                self._vote(is_needed)

        before = StateSummary(self._trainer) if self._has_empty_ranks else None
        try:
            with watch_collectives(lambda call: vote_once(True)):
                self._run(step)
        except Exception:
            with contextlib.suppress(RuntimeError):  # a rank may be gone already
                vote_once(True)  # the same step is likely to raise the same error there
            raise
        # Code such as `torch.cat(self.outputs)` would fail on a rank that never took a step.
        vote_once(before is not None and StateSummary(self._trainer).is_filled_since(before))

    def _stand_in_if_needed(self, step: Callable[[], None], dataloader_idx: int) -> None:
        metrics = find_metrics(self._trainer, fuse=self._fuse_metrics)
        has_updates = not self._has_empty_ranks
        is_needed = any(needs_equal_updates(metric, has_updates) for metric in metrics)
        if self._vote(is_needed or self._is_model_sharded):
            check = functools.partial(check_stand_in_call, self._comm, self._warn)
            with (
                stand_in_step(self._trainer, self._loop, self._warn),
                watch_collectives(lambda call: None if self._is_model_sharded else check(call)),
            ):
                self._run(step)
        else:
            self._loop.skip_step(dataloader_idx)
            self.has_sat_out |= self._has_empty_ranks and not self._short_steps

    def _vote(self, is_needed: bool) -> bool:
        self._short_steps.popleft()
        return any(self._comm.handshake("a step for which a rank has no batch", is_needed))

    def _pass_short_steps(self, before: float) -> None:
        """Vote on the steps that this rank's loader has left out, as after a resume."""
        while self._short_steps and self._short_steps[0] < before:
            self._vote(False)

    def _check(self, call: DirectCall | None) -> None:
        if call is not None:
            # A sharded model gathers its parameters in every step, which deserves no warning.
            check_uneven_call(self._comm, call, None if self._is_model_sharded else self._warn)

    def _start_stream(self, own: FetchedBatch | None, index: int) -> Iterator[FetchedBatch]:
        """Yield another rank's first batch on a rank that has none, in case it must stand in."""
        call = f"the start of dataloader {index}"
        has_batch = self._comm.handshake(call, own is not None)
        self._has_empty_ranks = any(has_batch) and not all(has_batch)
        self._may_be_uneven = True
        if self._has_empty_ranks:
            lender = has_batch.index(True)
            lent = own[:2] if own is not None and self._comm.rank == lender else None
            options = {"concat": False, "allow_pickle": True, "root": "batch"}
            batch, batch_idx = self._comm.all_gather(call, lent, **options)[lender]
            self._short_steps.append(batch_idx if own is None else own.batch_idx)
            self._is_borrowing = own is None
            if own is None:
                yield FetchedBatch(batch, batch_idx, index)

    def _end_loader(self, index: int) -> None:
        """A metric that this loader has updated on some ranks must be computed anew on all."""
        self._pass_short_steps(before=float("inf"))
        self._may_be_uneven = False
        metrics = name_metrics(self._trainer, fuse=self._fuse_metrics)
        cached = [name for name, metric in metrics.items() if has_cached_result(metric)]
        items = {name: n for name, each in metrics.items() if (n := count_paired_items(each))}
        replies = self._comm.handshake(f"{_END} {index}", [cached, items])
        cached_by_rank, items_by_rank = zip(*replies, strict=True)
        for name in set(cached).difference(set(cached).intersection(*cached_by_rank)):
            drop_cached_result(metrics[name])
        if self._comm.rank == 0 and (text := _warnings.of_unequal_lists(items_by_rank)):
            self._warn(text, "lists of unequal length")


def add_advice(error: BaseException) -> None:
    """Say what to do, if ``error`` comes from a rank that ran out of batches."""
    calls = error.calls if isinstance(error, GatherMismatchError) else ()
    if any(call.startswith(_END) for call in calls):
        error.args = (str(error) + _ADVICE,)
