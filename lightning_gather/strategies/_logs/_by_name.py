"""Sends each call of ``self.log`` to the right sync, and says when the ranks meet."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext, current_step, get_context
from lightning_gather._errors import GatherMismatchError
from lightning_gather._lightning import (
    LogEntry,
    before_logs_are_read,
    empty_ranks_kept_in_step,
    loop_results,
    preceded,
)
from lightning_gather.strategies._logs._epoch_values import EpochValues, Moment
from lightning_gather.strategies._logs._step_values import STEP_CALL_END, sync_step_value

_STEP, _HOOKS = "training_step", "the hooks of a training step"
_ADVICE = (
    " A key with on_step=True and sync_dist=True must be logged by every rank in the same steps "
    "and the same order. With on_step=False, ranks may log different keys."
)


class LogsByName:
    """For one call of a Trainer. With ``sync_all`` every epoch-level value is reduced."""

    def __init__(self, trainer: Trainer, comm: CommContext, sync_all: bool) -> None:
        self._trainer, self._comm = trainer, comm
        self._loops = [EpochValues(trainer, comm, each, sync_all) for each in loop_results(trainer)]
        # A rank that lacks a key would wait in the backward pass, unaware of the ranks that sync
        # it. So the ranks meet after the step and after its hooks: in the first step of a fit,
        # and in all steps once a key has been synced there.
        self._meets_after = {_STEP, _HOOKS}
        self._syncs_in: set[str] = set()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(empty_ranks_kept_in_step(trainer))
            for values in self._loops:
                update = functools.partial(self._run_update, values)
                stack.enter_context(values.results.observed(update, values.on_read, values.reset))
            at_epoch_end = functools.partial(self._sync, Moment.EPOCH_END)
            stack.enter_context(
                before_logs_are_read(trainer, self._end_batch, self._end_loader, at_epoch_end)
            )
            # These read in their hook: the bar on rank 0 alone, the others to decide together.
            monitors = [*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks]
            first = [each for each in trainer.callbacks if each in monitors][:1]  # type: ignore[attr-defined]
            for monitor in first:
                sync = functools.partial(self._sync, Moment.MONITORS)
                stack.enter_context(preceded(monitor, "on_train_epoch_end", sync))
            if (bar := trainer.progress_bar_callback) is not None:
                stack.enter_context(preceded(bar, "on_train_epoch_end", self._sync_for_bar))
            yield

    def end_training_step(self) -> None:
        """Call this between the module's step and the backward pass."""
        self._meet_after(_STEP)

    def _end_batch(self) -> None:
        if self._trainer.training:
            self._meet_after(_HOOKS)
            self._meets_after = self._syncs_in

    def _meet_after(self, stretch: str) -> None:
        if stretch in self._meets_after:
            self._comm.handshake(f"the end of {stretch}")

    def _end_loader(self) -> None:
        if not self._trainer.sanity_checking:  # which computes nothing here
            self._sync(Moment.LOADER_END)

    def _sync_for_bar(self) -> None:
        self._sync(Moment.PROGRESS_BAR)
        _ = self._trainer.callback_metrics  # the keys that are left to Lightning

    def _sync(self, moment: Moment) -> None:
        for values in self._loops:
            if values.results.is_running:
                values.sync(moment)

    def _run_update(
        self, values: EpochValues, update: Callable[[], None], key: str, batch_size: int
    ) -> None:
        entry = values.results[key]
        options, is_ours = entry.options, self._is_among_all_ranks(entry)
        is_synced = is_ours and options.on_step and options.sync_dist
        if is_synced and options.reduction != "metric":
            update = functools.partial(self._update_together, update, entry, batch_size)
        if current_step().is_stand_in:
            with entry.total_kept():
                update()
            if key not in values.keys_with_data and entry.is_rank_zero_only:
                entry.hide()  # a mean of nothing would be NaN
            elif not is_synced:
                entry.clear_step_value()
        else:
            update()
            values.keys_with_data.add(key)
        if is_ours and entry.on_epoch:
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


def add_logging_advice(error: BaseException) -> None:
    """Say what to do, if ``error`` comes from a step's key that the ranks did not all sync."""
    calls = error.calls if isinstance(error, GatherMismatchError) else ()
    if any(call.endswith(STEP_CALL_END) for call in calls):
        error.args = (str(error) + _ADVICE,)
