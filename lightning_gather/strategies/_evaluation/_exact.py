"""Decides in evaluation whether an idle rank sits a step out, and when the ranks meet."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gather._comm import DirectCall, get_world_context, watch_collectives
from lightning_gather._errors import GatherMismatchError
from lightning_gather._lightning import DealtEvaluation, Fetched, overridden, sync_buffers
from lightning_gather._sharding import Step
from lightning_gather.strategies._evaluation._side_effects import UserState, handles_stand_ins
from lightning_gather.strategies._metrics import (
    count_paired_items,
    drop_cached_result,
    find_metrics,
    has_cached_result,
    name_metrics,
    needs_equal_updates,
)
from lightning_gather.strategies._run import Run
from lightning_gather.strategies._sharded_models import is_model_sharded
from lightning_gather.strategies._stand_in_metrics import StandInMetrics

_END = "the end of dataloader"
_SECONDS_APART = 1.0  # between the meetings at which signals are handled
_ADVICE = (
    " Here a hook communicates in a step for which some rank has no batch. In prediction, gather "
    "in predict_step, not in on_predict_batch_end."
)


class ExactEvaluation(DealtEvaluation):
    """Idle ranks wait for a vote, which the others cast before their first collective, or else
    after the step. So they stand in only if a partner is needed.
    """

    def __init__(self, run: Run, fuse_metrics: bool) -> None:
        super().__init__(run.trainer, run.settings(is_training=False))
        self._run, self._fuse_metrics = run, fuse_metrics
        self._is_model_sharded = self._has_sat_out = self._meets_at_end = False
        self._has_stepped: set[int] = set()  # the ranks, in the running loader
        self._pace = _Pace()

    def agree_on_seed(self, own: int) -> int:
        self._is_model_sharded = is_model_sharded(self._trainer.strategy)
        self._has_stepped, self._pace = set(), _Pace()
        metrics = find_metrics(self._trainer, fuse=self._fuse_metrics)
        seeds, counts = zip(*self._meet("the start of a loop", [own, len(metrics)]), strict=True)
        self._meets_at_end = any(counts)
        if self._comm.size < self._trainer.world_size:  # tensor-parallel ranks must draw alike
            seeds = tuple(get_world_context().handshake("the start of a loop", own))
        return int(seeds[0])

    def run_step(self, run: Callable[[], None], fetched: Fetched) -> None:
        step = fetched.step
        if self._pace.is_due():
            self._pace.adapt(max(self._meet("a step of evaluation", self._pace.seconds())))
        if len(self._has_stepped) < self._comm.size:
            if step.has_idle and not self._has_stepped:
                sync_buffers(self._trainer.strategy.model)  # or DDP's forward would need all ranks
            rows = enumerate(step.rows_by_rank)
            self._has_stepped.update(rank for rank, count in rows if count != 0)
        self._meets_at_end |= step.has_idle
        if step.is_finished:
            self._vote(False)
        elif step.is_stand_in:
            self._stand_in_if_needed(run, step)
        elif step.has_idle:
            self._run_and_vote(run, step)
        elif step.may_be_uneven and (step.is_split or self._run.watches_ready_batches(step)):
            with self._run.running(step), watch_collectives(self._check):
                run()
        else:
            with self._run.running(step):
                run()

    def end_loader(self, index: int) -> None:
        """A metric that this loader has updated on some ranks must be computed anew on all."""
        self._has_sat_out |= bool(self._has_stepped) and self._comm.rank not in self._has_stepped
        self._has_stepped = set()
        if not self._meets_at_end:
            return
        metrics = name_metrics(self._trainer, fuse=self._fuse_metrics)
        cached = [name for name, metric in metrics.items() if has_cached_result(metric)]
        items = {name: n for name, each in metrics.items() if (n := count_paired_items(each))}
        cached_by_rank, items_by_rank = zip(
            *self._meet(f"{_END} {index}", [cached, items]), strict=True
        )
        for name in set(cached).difference(set(cached).intersection(*cached_by_rank)):
            drop_cached_result(metrics[name])
        names = dict.fromkeys(name for each in items_by_rank for name in each)
        if unequal := [x for x in names if len({each.get(x) for each in items_by_rank}) > 1]:
            self._run.warn_on_rank_0(
                f"has given the ranks different numbers of items in {', '.join(unequal)}, on which "
                "torchmetrics' own sync aborts or hangs. Leave fuse_metrics on and the metric's "
                "sync as it is, or pass exact_eval=False to pad the batches with repeated samples"
            )

    def explain_failure(self) -> None:
        """Call this on an exception, which may come from code that expects at least one step."""
        if self._has_sat_out:
            self._run.warn(
                f"ran no step of a loader on rank {self._trainer.global_rank}, which had no sample "
                "in it. If the error comes from that, as a division by a count of 0 would, keep "
                "the state in a torchmetrics metric, use fewer ranks, or pass exact_eval=False",
                "a rank with no step",
            )

    def _meet(self, call: str, own: Any) -> list[Any]:
        by_rank = self._run.meetings.meet(call, own)
        self._run.meetings.handle_signals()
        return by_rank

    def _run_and_vote(self, run: Callable[[], None], step: Step) -> None:
        has_voted = False

        def vote_once(is_needed: bool) -> None:
            nonlocal has_voted
            if not has_voted:
                has_voted = True
                self._vote(is_needed)

        def vote_and_check(call: DirectCall | None) -> None:
            vote_once(True)
            self._check(call)

        if self._is_model_sharded:
            vote_once(True)
        may_stay_empty = step.is_last and len(self._has_stepped) < self._comm.size
        before = UserState(self._trainer) if may_stay_empty else None
        try:
            with self._run.running(step), watch_collectives(vote_and_check):
                run()
        except Exception:
            with contextlib.suppress(RuntimeError):  # a rank may be gone already
                vote_once(True)  # the same step is likely to raise the same error there
            raise
        # Code such as `torch.cat(self.outputs)` would fail on a rank that never took a step.
        vote_once(before is not None and UserState(self._trainer).is_filled_since(before))

    def _stand_in_if_needed(self, run: Callable[[], None], step: Step) -> None:
        has_stepped = self._comm.rank in self._has_stepped
        metrics = find_metrics(self._trainer, fuse=self._fuse_metrics)
        if self._vote(any(needs_equal_updates(metric, has_stepped) for metric in metrics)):
            with self._standing_in(step, has_stepped), watch_collectives(self._check):
                run()

    def _vote(self, is_needed: bool) -> bool:
        return any(self._comm.handshake("a step for which a rank has no batch", is_needed))

    def _check(self, call: DirectCall | None) -> None:
        # A sharded model gathers its parameters in every step.
        if call is not None and not self._is_model_sharded:
            self._run.has_direct_calls |= self._run.direct_calls.check(call)

    @contextlib.contextmanager
    def _standing_in(self, step: Step, has_stepped: bool) -> Iterator[None]:
        """``self.log``, the gathers and this package's callbacks ask ``current_step()``."""
        trainer: Any = self._trainer
        metrics, before = StandInMetrics(trainer), UserState(trainer, copies=True)
        with contextlib.ExitStack() as stack:
            state = stack.enter_context(self._run.running(step))
            stack.enter_context(metrics.unchanged())
            if trainer.predicting:
                stack.enter_context(self.predictions_dropped())
                # This hook writes predictions. In the other stages it must run, to log.
                for owner in [trainer.lightning_module, *trainer.callbacks]:
                    if not handles_stand_ins(owner):
                        stack.enter_context(overridden(owner, "on_predict_batch_end", _do_nothing))
            yield
        if not state.has_gathered_rows:
            before.put_back(keeps_forms=not has_stepped)
        if changed := UserState(trainer).changes_since(before):
            self._run.warn(
                f"cannot take a stand-in step out of {', '.join(changed)}, so a sample is repeated "
                "there. Keep such state in a torchmetrics metric, collect outputs with "
                "GatherOutputs, or change nothing while trainer.strategy.in_stand_in_step is true",
                "side effects of a stand-in",
            )


class _Pace:
    """Spaces the meetings about a second apart, in steps, which all ranks count alike."""

    def __init__(self) -> None:
        self._apart = self._left = 4
        self._since = time.monotonic()

    def is_due(self) -> bool:
        self._left -= 1
        return not self._left

    def seconds(self) -> float:
        return time.monotonic() - self._since

    def adapt(self, seconds: float) -> None:
        fitting = int(self._apart * _SECONDS_APART / max(seconds, 1e-6))
        self._apart = self._left = max(1, min(fitting, 4 * self._apart))
        self._since = time.monotonic()


def add_advice(error: BaseException) -> None:
    """Say what to do, if ``error`` comes from a hook that an idle rank left out."""
    calls = error.calls if isinstance(error, GatherMismatchError) else ()
    if any(call.startswith(_END) for call in calls):
        error.args = (str(error) + _ADVICE,)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
