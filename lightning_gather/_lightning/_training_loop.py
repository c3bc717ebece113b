"""Takes charge of the steps of Lightning's training loop."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_gather._lightning._names import overridden, preceded, require, uses
from lightning_gather._lightning._progress import Position

uses(
    "fit_loop._combined_loader",
    "fit_loop._data_fetcher",
    "fit_loop._restarting",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.epoch_loop.advance",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.reset",
    "fit_loop.epoch_loop.restarting",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.batch_progress.increment_completed",
    "fit_loop.epoch_loop.automatic_optimization._training_step",
)


class Steps(Protocol):
    """One epoch's batches, in place of those that Lightning would fetch."""

    def start(self, first_step: int) -> None: ...

    def enter_next(self, scope: contextlib.ExitStack) -> tuple[Any, bool]:
        """The next batch and whether it is the last. ``scope`` ends after the step's hooks."""

    def finish_step(self) -> None:
        """A checkpoint that is saved here is like one from ``on_train_batch_end``."""


class TrainingLoop:
    """The training loop of a Trainer whose loaders are set up."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loop = cast(Any, trainer.fit_loop)
        self._combined, self._fetcher = self._loop._combined_loader, self._loop._data_fetcher
        require(self._combined, "_mode", "limits")
        require(self._fetcher, "done", "fetched", "length")
        self.loaders: list[Any] = self._combined.flattened
        self.datasets: list[Any] = [getattr(each, "dataset", None) for each in self.loaders]
        self.cycles_loaders: bool = self._combined._mode == "max_size_cycle"
        self.step_fetches = type(self._fetcher).__name__ == "_DataLoaderIterDataFetcher"
        self.epoch: int = self._loop.epoch_progress.current.processed

    @property
    def reads_ahead(self) -> bool:
        """Whether the loaders have already given the batch that comes next."""
        return self._fetcher.length is None

    @property
    def has_more(self) -> bool:
        return not self._fetcher.done

    def start_loaders(self, first_step: int = 0) -> None:
        """Iterate them anew. Their first batch counts as that of ``first_step``."""
        iter(self._fetcher)
        self._fetcher.fetched += first_step
        if self._fetcher.length is not None:
            self._fetcher.done = first_step >= self._fetcher.length

    def fetch(self) -> Any:
        """This rank's next batch. It raises ``StopIteration`` after the last."""
        return next(self._fetcher)[0]

    def set_lengths(self, lengths: Sequence[int]) -> None:
        """Plan this epoch for loaders whose lengths may have changed since their setup."""
        trainer, limit = self._trainer, self._trainer.limit_train_batches
        limits = [min(n, limit) if isinstance(limit, int) else int(n * limit) for n in lengths]
        if limits == self._combined.limits:
            return
        self._combined.limits = limits
        self._loop.max_batches = (min if self._combined._mode == "min_size" else max)(limits)
        if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
            every = int(self._loop.max_batches * trainer.val_check_interval)
            trainer.val_check_batch = max(1, every)

    def run(
        self,
        run: Callable[[Any], None],
        steps: Steps,
        *,
        is_deferred: bool,
        owes_step_end: bool,
        around: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """Run one epoch over ``steps``, which start the loaders themselves if ``is_deferred``.

        ``owes_step_end`` says that the epoch resumes between a step and its validation.
        ``around()`` encloses Lightning's own start of the loaders.
        """
        loop = self._loop.epoch_loop
        reset, on_run_start, advance = loop.reset, loop.on_run_start, loop.advance
        fetcher = _Fetcher(self._fetcher, steps)

        def reset_quietly() -> None:
            if not loop.batch_progress.current.ready:
                loop.restarting = False  # or with max_steps, it would end a step that never ran
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended")
                reset()

        def start(_: Any) -> None:
            with around():
                on_run_start(fetcher if is_deferred else self._fetcher)
            steps.start(loop.batch_progress.current.ready)

        def take_step(_: Any) -> None:
            if owes_step_end and loop.restarting:
                loop.restarting = False
                return
            with fetcher.scope:
                advance(fetcher)

        with (
            overridden(loop, "reset", reset_quietly if is_deferred else reset),
            overridden(loop, "on_run_start", start),
            overridden(loop, "advance", take_step),
            preceded(loop.batch_progress, "increment_completed", steps.finish_step),
        ):
            run(self._fetcher)

    def run_unchanged(self, run: Callable[[Any], None]) -> None:
        run(self._fetcher)

    def begin_as_uninterrupted(self, position: Position, monitored: dict[str, Any]) -> None:
        """Make up for what Lightning leaves out around the place where it resumes."""
        trainer: Any = self._trainer
        trainer.callback_metrics.update(monitored)
        for callback in trainer.callbacks if position.resumes_within else ():
            if isinstance(callback, GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer)
        if not (position.owes_epoch_end and trainer.lightning_module.automatic_optimization):
            return
        for each in trainer.lr_scheduler_configs:
            is_due = each.interval == "epoch" and (position.epoch + 1) % each.frequency == 0
            if is_due and each.reduce_on_plateau and each.monitor in monitored:
                trainer.lightning_module.lr_scheduler_step(each.scheduler, monitored[each.monitor])

    def end_as_uninterrupted(self) -> None:
        """Lightning skips plateau schedulers after a resumed epoch, for want of their metrics."""
        configs = self._trainer.lr_scheduler_configs
        monitors = {config.monitor for config in configs if config.reduce_on_plateau}
        if monitors and monitors <= self._trainer.callback_metrics.keys():
            self._loop._restarting = False


@contextlib.contextmanager
def training_epochs_run_by(
    trainer: Trainer, run_epoch: Callable[[Callable[[Any], None]], None]
) -> Iterator[None]:
    """Call ``run_epoch(run)`` for each epoch, after ``on_train_epoch_start``."""
    loop: Any = trainer.fit_loop.epoch_loop
    run = loop.run
    with overridden(loop, "run", lambda fetcher: run_epoch(run)):
        yield


@contextlib.contextmanager
def losses_withheld(
    trainer: Trainer, who_skipped: Callable[[], tuple[bool, bool]]
) -> Iterator[None]:
    """Hide a loss that stands for None. ``who_skipped()`` says if this rank did, and if all did."""
    optimization: Any = trainer.fit_loop.epoch_loop.automatic_optimization
    step = optimization._training_step

    def step_and_withhold(*args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        this_rank, all_ranks = who_skipped()
        if this_rank:
            require(result, "asdict", "loss")
            result.asdict = dict  # the outputs that the hooks see
        if all_ranks:
            result.loss = None  # a gradient scaler then skips its step, as in one process
        return result

    with overridden(optimization, "_training_step", step_and_withhold):
        yield


class _Fetcher:
    """Lightning's data fetcher in all but the batches that it gives, and its start."""

    def __init__(self, fetcher: Any, steps: Steps) -> None:
        vars(self).update(_fetcher=fetcher, _steps=steps, scope=contextlib.ExitStack(), done=False)

    def __iter__(self) -> "_Fetcher":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        batch, vars(self)["done"] = self._steps.enter_next(self.scope)
        return batch, 0, 0  # the training loop counts its own steps

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_fetcher"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher, name, value)
