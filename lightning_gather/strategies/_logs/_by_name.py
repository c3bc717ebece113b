"""Sends each call of ``self.log`` to the right sync, and says when the ranks meet."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gather._comm import current_step, get_context
from lightning_gather._errors import GatherMismatchError
from lightning_gather._lightning import (
    LogEntry,
    has_collected_all_loaders,
    is_logging_step,
    loop_results,
    monitors_this_step,
    preceded,
    runs_user_code,
)
from lightning_gather._sharding import running_step
from lightning_gather.strategies._logs._epoch_values import EpochValues, Moment
from lightning_gather.strategies._logs._step_values import (
    STEP_CALL_END,
    StepValues,
    sync_step_value,
)
from lightning_gather.strategies._run import Run

_STEP, _HOOKS = "training_step", "the hooks of a training step"
_ADVICE = (
    " A key with on_step=True and sync_dist=True must be logged by every rank in the same steps "
    "and the same order. With on_step=False, ranks may log different keys."
)


class Logs:
    """For one call of a Trainer. ``sync_logs`` is the strategy's."""

    def __init__(self, run: Run, sync_logs: bool | None, is_training_exact: bool) -> None:
        self.batch_sizes: set[int] = set()  # that a training step has given to self.log
        self._run, self._trainer, self._comm = run, run.trainer, run.comm
        self._joins_steps = sync_logs is not False and run.comm.size > 1
        self._is_training_exact = is_training_exact
        loops = loop_results(run.trainer)
        self._epochs = [EpochValues(run, each, sync_logs) for each in loops]
        self._steps = [StepValues(run.comm, each) for each in loops]
        # A rank that lacks a key would wait in the backward pass, unaware of the ranks that sync
        # it. So the ranks meet after the step and after its hooks: in the first step of a fit,
        # and in all steps once a key has been synced there.
        self._meets_after = {_STEP, _HOOKS}
        self._syncs_in: set[str] = set()
        self._logger_takes: list[bool | None] = [None] * len(loops)  # by loop; rank 0's logger
        self._hooks_may_log = True  # at the end of the running epoch

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer: Any = self._trainer
        with contextlib.ExitStack() as stack:
            for values, steps in zip(self._epochs, self._steps, strict=True):
                update = functools.partial(self._run_update, values, steps)
                stack.enter_context(values.results.observed(update, values.on_read, values.reset))
            # These read in their hook: the bar on rank 0 alone, the others to decide together.
            monitors = [*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks]
            for monitor in [each for each in trainer.callbacks if each in monitors][:1]:
                sync = functools.partial(self._sync_hooks, Moment.MONITORS)
                stack.enter_context(preceded(monitor, "on_train_epoch_end", sync))
            if (bar := trainer.progress_bar_callback) is not None:
                stack.enter_context(preceded(bar, "on_train_epoch_end", self._sync_for_bar))
            yield

    def export(self) -> dict[str, Any]:
        """The training epoch's totals so far, for a checkpoint. Every rank must call this."""
        return self._epochs[0].export()

    def join_latest_step(self) -> None:
        """So that a checkpoint holds what a monitor would read next. Every rank must call this."""
        if self._joins_steps:
            self._steps[0].join()
        if running_step() is not None and self._trainer.training:
            _ = self._trainer.callback_metrics  # Lightning copies them only as the step ends

    def carry_over(self, totals: dict[str, Any]) -> None:
        self._epochs[0].carry_over(totals)

    def end_training_step(self) -> None:
        """Call this between the module's step and the backward pass."""
        if not self._is_training_exact:  # which has an exchange of its own there
            self._meet_after(_STEP)

    def after_training_step(self) -> None:
        if self._joins_steps and monitors_this_step(self._trainer):
            self._steps[0].join()

    def at_batch_end(self) -> None:
        trainer, at = self._trainer, self._running()
        if trainer.training:
            self._meet_after(_HOOKS)
            self._meets_after = self._syncs_in
        step = running_step()
        if not self._joins_steps or at is None or not (trainer.training or step):
            return
        if self._logger_takes[at] is None:
            if not (trainer.training or trainer.sanity_checking or (step and step.has_idle)):
                has_keys, has_logger = self._steps[at].join(bool(trainer.loggers))
                self._logger_takes[at] = has_keys and has_logger
            elif trainer.training:
                self._logger_takes[at] = self._steps[at].join(bool(trainer.loggers))[1]
        elif self._takes_step_values(at):
            self._steps[at].join()
        self._steps[at].end_step()

    def before_validation(self) -> None:
        """Monitors may go by the latest training step's value there."""
        if (
            self._joins_steps
            and self._trainer.state.fn == "fit"
            and not self._trainer.sanity_checking
        ):
            self._steps[0].join()

    def after_loader(self) -> None:
        if self._trainer.sanity_checking or (at := self._running()) is None:
            return  # the sanity check computes nothing here
        trainer = self._trainer
        if not trainer.training and has_collected_all_loaders(trainer):
            return  # Lightning asks once more
        stage = "train" if trainer.training else "test" if trainer.testing else "validation"
        may_log = runs_user_code(trainer, f"on_{stage}_epoch_end", "on_outputs_gathered")
        own = [may_log, self._steps[at].reports() if self._joins_steps and trainer.training else {}]
        flags, reports = zip(*self._epochs[at].sync(Moment.LOADER_END, own), strict=True)
        self._steps[at].take_in(reports)
        self._hooks_may_log = any(flags)
        if trainer.training:
            self._logger_takes[at] = None

    def after_evaluation_loaders(self) -> None:
        if (at := self._running()) is not None:
            self._epochs[at].compute_postponed()

    def at_epoch_end(self) -> None:
        if (at := self._running()) is not None and (
            self._hooks_may_log or self._trainer.sanity_checking
        ):
            self._epochs[at].sync(Moment.EPOCH_END)

    def _takes_step_values(self, at: int) -> bool:
        trainer = self._trainer
        if not trainer.training:
            return bool(self._logger_takes[at]) and not trainer.sanity_checking
        stops = self._is_training_exact and trainer.should_stop
        if self._logger_takes[at] and (stops or is_logging_step(trainer)):
            return True
        return any(
            x.reduce_on_plateau and x.interval == "step" for x in trainer.lr_scheduler_configs
        )

    def _running(self) -> int | None:
        return next((at for at, each in enumerate(self._epochs) if each.results.is_running), None)

    def _meet_after(self, stretch: str) -> None:
        if stretch in self._meets_after:
            self._comm.handshake(f"the end of {stretch}")

    def _sync_for_bar(self) -> None:
        self._sync_hooks(Moment.PROGRESS_BAR)
        _ = self._trainer.callback_metrics  # the keys that are left to Lightning

    def _sync_hooks(self, moment: Moment) -> None:
        if self._hooks_may_log:
            self._epochs[0].sync(moment)

    def _run_update(
        self,
        values: EpochValues,
        steps: StepValues,
        update: Callable[[], None],
        key: str,
        batch_size: int,
    ) -> None:
        entry, stated = values.results[key], values.results.stated_batch_size
        options, is_ours = entry.options, self._is_among_all_ranks(entry)
        if stated is not None and options.hook == _STEP:
            self.batch_sizes.add(int(stated))
        is_of_step = is_ours and options.on_step
        is_synced = is_of_step and options.sync_dist and options.reduction != "metric"
        if is_synced:
            update = functools.partial(self._update_together, update, entry, batch_size)
        if current_step().is_stand_in:
            with entry.total_kept():
                update()
            if key not in values.keys_with_data and entry.is_rank_zero_only:
                entry.hide()  # a mean of nothing would be NaN
            elif not (is_ours and options.on_step and options.sync_dist):
                entry.set_step_value(None)
        else:
            update()
            values.keys_with_data.add(key)
            if is_of_step and not is_synced and self._joins_steps:
                steps.note(key, stated)
        if is_ours and options.on_epoch:
            values.unsent_keys[key] = None

    def _update_together(
        self, update: Callable[[], None], entry: LogEntry, batch_size: int
    ) -> None:
        if self._trainer.training:  # a hook may run before the step or after it
            self._syncs_in.update([_STEP] if entry.options.hook == _STEP else [_STEP, _HOOKS])
        sync = functools.partial(sync_step_value, self._comm, entry.options, batch_size)
        with entry.step_synced_by(sync):
            update()

    def _is_among_all_ranks(self, entry: LogEntry) -> bool:
        """Values for rank 0 alone or for another process group are left to Lightning."""
        if entry.is_rank_zero_only:
            return False
        if entry.group is None or not entry.options.sync_dist:
            return True
        return get_context(entry.group).ranks == self._comm.ranks


def add_advice(error: BaseException) -> None:
    """Say what to do, if ``error`` comes from a step's key that the ranks did not all sync."""
    calls = error.calls if isinstance(error, GatherMismatchError) else ()
    if any(call.endswith(STEP_CALL_END) for call in calls):
        error.args = (str(error) + _ADVICE,)
