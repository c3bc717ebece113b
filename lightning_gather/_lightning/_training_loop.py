"""Runs Lightning's training epochs step by step, over dealt loaders."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._lightning._loaders import (
    Feed,
    Fetched,
    combine,
    combining_mode,
    take_placeholders,
)
from lightning_gather._lightning._names import overridden, require, uses, wrapped
from lightning_gather._sharding import Dealer, Epoch

uses(
    "exact_train",
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._restarting",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.automatic_optimization._training_step",
    "fit_loop.epoch_loop.batch_progress.current.processed",
    "fit_loop.epoch_loop.on_advance_end",
    "fit_loop.epoch_loop.reset",
    "fit_loop.epoch_loop.restarting",
)
_SIGTERM_BROADCAST = "_broadcast_sigterm_tensor"  # Lightning 2.4 has none


class TrainingLoop:
    """Lightning's loop in parts. Its own way to restart an epoch guesses, so none of it runs."""

    def __init__(self, trainer: Trainer) -> None:
        self.dealers: list[Dealer] = []
        self.feed: Feed
        self._trainer = trainer
        self._fit: Any = trainer.fit_loop
        self._loop: Any = self._fit.epoch_loop
        self._length: float | None = None  # that Lightning was last told

    @contextlib.contextmanager
    def installed(self, run_epoch: Callable[[], None], keeps_sigterm: bool) -> Iterator[None]:
        """``run_epoch`` is called after ``on_train_epoch_start``."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._close_dealers)
            stack.enter_context(wrapped(self._fit, "setup_data", self._set_up))
            stack.enter_context(overridden(self._loop, "run", lambda fetcher: run_epoch()))
            if hasattr(self._loop, _SIGTERM_BROADCAST) and not keeps_sigterm:
                stack.enter_context(overridden(self._loop, _SIGTERM_BROADCAST, lambda: None))
            yield

    @property
    def epoch(self) -> int:
        return int(self._fit.epoch_progress.current.processed)

    @property
    def mode(self) -> str:
        return combining_mode(self._fit._combined_loader)

    @property
    def is_done(self) -> bool:
        return bool(self._loop.done)

    @property
    def steps_processed(self) -> int:
        return int(self._loop.batch_progress.current.processed)

    @property
    def is_within_step(self) -> bool:
        return bool(self._loop.batch_progress.current.ready > self.steps_processed)

    def begin_epoch(self, resumes: bool) -> None:
        """An epoch that ``resumes`` keeps the checkpoint's counters."""
        self._loop.restarting = self._fit._restarting = False
        if not resumes:
            self._loop.reset()

    def feed_from(self, epoch: Epoch) -> None:
        combined = self._fit._combined_loader
        batches = (Fetched(combine(combined, batches), step) for batches, step in epoch.steps())
        self.feed.begin(batches, epoch.length, epoch.first_step)
        self._set_length(math.inf if epoch.length is None else epoch.length)

    def fetch(self) -> Fetched | None:
        with self._trainer.profiler.profile(f"[{type(self._loop).__name__}].train_dataloader_next"):  # type: ignore[attr-defined]
            return self.feed.peek()

    def take_step(self) -> bool:
        """Up to ``on_train_batch_end``. False if the step or a hook has ended the epoch."""
        try:
            self._loop.advance(self._fit._data_fetcher)
        except StopIteration:
            return False
        return True

    def end_step(self, validates: bool = True) -> None:
        """A validation if one is due, and the plateau schedulers that go by steps."""
        with contextlib.ExitStack() as stack:
            if not validates:
                stack.enter_context(overridden(self._loop, "_should_check_val_fx", lambda _: False))
            self._loop.on_advance_end(self._fit._data_fetcher)

    def to_device(self, batch: Any) -> Any:
        """As Lightning prepares a batch for the step."""
        trainer, module = self._trainer, self._trainer.lightning_module
        require(module, "_on_before_batch_transfer")
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        return trainer.strategy.batch_to_device(batch)

    def step_plateau_schedulers(self, epoch: int) -> None:
        """Lightning saves at an epoch's end before these step, and leaves them out on resuming."""
        module, logged = self._trainer.lightning_module, self._trainer.callback_metrics
        for each in self._trainer.lr_scheduler_configs if module.automatic_optimization else ():
            is_due = each.interval == "epoch" and (epoch + 1) % each.frequency == 0
            if is_due and each.reduce_on_plateau and each.monitor in logged:
                module.lr_scheduler_step(each.scheduler, logged[each.monitor])

    def _set_up(self, set_up: Callable[[], None]) -> None:
        if not self.dealers:
            self._fit._combined_loader = None  # an earlier fit may have left its own
        set_up()
        if (placeholders := take_placeholders(self._fit)) is not None:
            self._close_dealers()
            self.dealers = [each.dealer for each in placeholders]
            self.feed, self._length = Feed(self._fit._data_fetcher), self._fit.max_batches

    def _close_dealers(self) -> None:
        for dealer in self.dealers:
            dealer.close()

    def _set_length(self, length: float) -> None:
        """Only when it has changed, since a callback may have made a change of its own."""
        if length == self._length:
            return
        trainer = self._trainer
        self._length = self._fit.max_batches = length
        if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
            every = length * trainer.val_check_interval
            trainer.val_check_batch = every if math.isinf(every) else max(1, int(every))


@contextlib.contextmanager
def loader_states_left_out(trainer: Trainer) -> Iterator[None]:
    """Dealers save their own. To ask a map-style ``StatefulDataLoader`` would start its workers."""
    loop: Any = trainer.fit_loop

    def save(stock: Callable[[], Any]) -> Any:
        with overridden(loop, "_combined_loader", None):
            return stock()

    with wrapped(loop, "on_save_checkpoint", save):
        yield


@contextlib.contextmanager
def losses_withheld(
    trainer: Trainer, who_skipped: Callable[[], tuple[bool, bool]]
) -> Iterator[None]:
    """Hide a loss that stands for None. ``who_skipped()`` says if this rank did, and if all did."""

    def step_and_withhold(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        this_rank, all_ranks = who_skipped()
        if this_rank:
            require(result, "asdict", "loss")
            result.asdict = dict  # the outputs that the hooks see
        if all_ranks:
            result.loss = None  # a gradient scaler then skips its step, as in one process
        return result

    optimization = trainer.fit_loop.epoch_loop.automatic_optimization
    with wrapped(optimization, "_training_step", step_and_withhold):
        yield


@contextlib.contextmanager
def step_run_by(module: Any, run: Callable[..., Any]) -> Iterator[None]:
    """The next call of ``training_step`` becomes ``run(training_step, *args)``.

    The patch is gone before the user's code runs, which may copy or pickle the module.
    """
    step, patch = module.training_step, contextlib.ExitStack()

    def unpatch_and_run(*args: Any) -> Any:
        patch.close()
        return run(step, *args)

    with patch:
        patch.enter_context(overridden(module, "training_step", unpatch_and_run))
        yield
