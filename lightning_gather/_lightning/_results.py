"""What ``self.log`` has stored in one of Lightning's loops."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, cast

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gather._lightning._evaluation_loops import evaluation_loops
from lightning_gather._lightning._names import overridden, preceded, require, uses
from lightning_gather._torch_internals import never_compiled

uses(
    "sync_logs",
    "_results",
    "_logger_connector._callback_metrics",
    "_logger_connector._evaluation_epoch_end",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.epoch_end_reached",
    "_logger_connector.on_batch_end",
    "_logger_connector.on_epoch_end",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results.update_metrics",
    "fit_loop.epoch_loop.batch_progress.increment_processed",
    "test_loop._is_sequential",
    "test_loop._logged_outputs",
    "test_loop._results._forked_name",
    "test_loop._results.log",
    "test_loop._results.metrics",
    "test_loop._results.reset",
    "test_loop._results.dataloader_idx",
)


class LogOptions(NamedTuple):
    """The arguments of ``self.log`` with which another rank can register the same key."""

    hook: str
    name: str
    reduction: str  # "mean", "sum", "min" or "max"; "metric" for a metric object
    sync_dist: bool
    on_step: bool
    on_epoch: bool
    prog_bar: bool
    logger: bool
    add_dataloader_idx: bool
    metric_attribute: str | None


class LogEntry:
    """One key: a running total of tensors, or a metric object."""

    def __init__(self, entry: Any) -> None:
        require(entry, "_computed", "_forward_cache", "has_reset", "is_tensor", "meta")
        require(entry.meta.sync, "_fn")
        self._entry, meta = entry, entry.meta
        self.dataloader_idx: int | None = meta.dataloader_idx
        self.group = meta.sync.group
        self.is_rank_zero_only: bool = meta.sync.rank_zero_only
        self.options = LogOptions(
            meta.fx.partition(".")[0],
            meta.name,
            meta.reduce_fx.__name__ if entry.is_tensor else "metric",
            bool(meta.sync.should),
            bool(meta.on_step),
            bool(meta.on_epoch),
            bool(meta.prog_bar),
            bool(meta.logger),
            bool(meta.add_dataloader_idx),
            meta.metric_attribute,
        )

    @property
    def value(self) -> Any:
        """The metric object, or the reduced tensors; for a mean, their weighted sum."""
        return self._entry.value

    @property
    def weight(self) -> Tensor:
        """The sum of the batch sizes behind a mean."""
        return self._entry.cumulated_batch_size

    @property
    def is_live(self) -> bool:
        return not self._entry.has_reset

    def hide(self) -> None:
        """Leave the key out of all results until it is logged again."""
        self._entry.has_reset = True

    def set_epoch_value(self, value: Tensor) -> None:
        self._entry._computed, self._entry.has_reset = value, False

    @property
    def step_value(self) -> Tensor | None:
        return self._entry._forward_cache

    def set_step_value(self, value: Tensor | None) -> None:
        self._entry._forward_cache = value

    def step_synced_by(
        self, sync: Callable[[Tensor], Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        """A context in which ``sync`` makes the step's value, in place of the strategy."""
        return overridden(self._entry.meta.sync, "_fn", sync)

    @contextlib.contextmanager
    def total_kept(self) -> Iterator[None]:
        """Take back what an update adds to the epoch's value."""
        entry = self._entry
        earlier = entry.metric_state  # the update replaces these tensors
        yield
        for name, state in earlier.items():
            # The logged value sets the dtype, which must be that of the other ranks.
            setattr(entry, name, state.to(getattr(entry, name)))


class LoopResults:
    """The keys of one loop. Lightning's keys hold the hook, the name and the loader's index."""

    def __init__(self, trainer: Trainer, results: Any) -> None:
        self._trainer, self._results = trainer, results
        self._entries: dict[str, LogEntry] = {}
        self._adopted: list[str] = []
        self.stated_batch_size: int | None = None  # by the latest call of self.log

    @property
    def dataloader_idx(self) -> int | None:
        """That of the keys that a read would give now."""
        return self._results.dataloader_idx

    @property
    def is_running(self) -> bool:
        return self._trainer._results is self._results

    @property
    def is_training(self) -> bool:
        return bool(self._results.training)

    def __contains__(self, key: str) -> bool:
        return key in self._results

    def __getitem__(self, key: str) -> LogEntry:
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = LogEntry(self._results[key])
        return entry

    def publish_step_value(self, key: str, number: float, dtype: torch.dtype) -> None:
        """Also where Lightning has already copied this rank's own value."""
        entry, connector = self._results[key], self._trainer._logger_connector
        # A fill, since a copy from the host would wait for the device.
        value = torch.full((), number, dtype=dtype, device=entry.value.device)
        entry._forward_cache, entry.has_reset = value, False
        name, step_name = self._results._forked_name(entry, on_step=True)
        if self.is_training:
            connector._callback_metrics.update({name: value, step_name: value})
        if entry.meta.logger:
            connector._logged_metrics[step_name] = value
        if entry.meta.prog_bar:
            connector._progress_bar_metrics[step_name] = number

    def publish_epoch_value(self, key: str, value: Tensor) -> None:
        """For a key of a loader whose values Lightning has already collected."""
        entry, connector = self._results[key], self._trainer._logger_connector
        name, epoch_name = self._results._forked_name(entry, on_step=False)
        connector._callback_metrics.update({name: value, epoch_name: value})
        if entry.meta.logger:
            connector._logged_metrics[epoch_name] = value
            by_loader = cast(Any, self._trainer._active_loop)._logged_outputs
            by_loader[min(entry.meta.dataloader_idx or 0, len(by_loader) - 1)][epoch_name] = value

    def adopt(self, key: str, options: LogOptions, dataloader_idx: int | None, metric: Any) -> None:
        """Register a key that only other ranks have logged, until the epoch ends."""
        results, arguments = self._results, options._asdict()
        value = torch.zeros((), device=self._trainer.strategy.root_device)
        hook, reduction = arguments.pop("hook"), arguments.pop("reduction")
        with (
            overridden(results, "update_metrics", lambda *args: None),
            overridden(results, "dataloader_idx", dataloader_idx),
        ):
            results.log(
                hook,
                value=value if metric is None else metric,
                reduce_fx=reduction if metric is None else "mean",
                sync_dist_fn=self._trainer.strategy.reduce,
                batch_size=1,
                **arguments,
            )
        if metric is not None:
            results[key].value = metric
        self._adopted.append(key)

    @contextlib.contextmanager
    def observed(
        self,
        run_update: Callable[[Callable[[], None], str, int], None],
        before_read: Callable[[], None],
        after_reset: Callable[[], None],
    ) -> Iterator[None]:
        """``run_update`` gets an update, its key and batch size. A read is of an epoch's values."""
        results = self._results
        log, update, read, reset = (
            results.log,
            results.update_metrics,
            results.metrics,
            results.reset,
        )

        def note_and_log(*args: Any, **kwargs: Any) -> None:
            self.stated_batch_size = kwargs.get("batch_size")
            log(*args, **kwargs)

        def hand_over(key: str, value: Any, batch_size: int) -> None:
            run_update(lambda: update(key, value, batch_size), key, batch_size)

        def read_after(on_step: bool) -> Any:
            if not on_step:
                before_read()
            return read(on_step)

        def reset_and_tell(*args: Any, **only: Any) -> None:
            reset(*args, **only)
            if not (args or only):
                self._forget_adopted()
                after_reset()

        with (
            overridden(results, "log", never_compiled(note_and_log)),
            overridden(results, "update_metrics", hand_over),
            overridden(results, "metrics", read_after),
            overridden(results, "reset", reset_and_tell),
        ):
            try:
                yield
            finally:
                self._forget_adopted()

    def _forget_adopted(self) -> None:
        """This rank may yet log such a key itself, with arguments of its own."""
        while self._adopted:
            key = self._adopted.pop()
            del self._results[key]
            self._entries.pop(key, None)


def loop_results(trainer: Trainer) -> list[LoopResults]:
    loops = trainer.fit_loop.epoch_loop, *evaluation_loops(trainer)
    return [LoopResults(trainer, loop._results) for loop in loops]


def step_keys(trainer: Trainer) -> set[str]:
    """The keys of ``callback_metrics`` that hold the value of one training step."""
    metas = [entry.meta for entry in trainer.fit_loop.epoch_loop._results.values()]
    return {meta.forked_name(on_step=True) for meta in metas if meta.on_step}


def latest_logged_values(trainer: Trainer) -> dict[str, Any]:
    """``callback_metrics`` as it stands. To ask the Trainer would compute metrics."""
    return trainer._logger_connector._callback_metrics


def has_collected_all_loaders(trainer: Trainer) -> bool:
    """Whether the running evaluation has the logged values of each loader."""
    loop: Any = trainer._active_loop
    return len(loop._logged_outputs) >= (loop.num_dataloaders if loop._is_sequential else 1)


def monitors_this_step(trainer: Trainer) -> bool:
    """Whether a ``ModelCheckpoint`` may go by a logged value in ``on_train_batch_end``."""
    callbacks: list[Any] = trainer.checkpoint_callbacks
    for callback in (each for each in callbacks if hasattr(each, "best_k_models") and each.monitor):
        require(callback, "_every_n_train_steps", "_train_time_interval")
        every = callback._every_n_train_steps
        if callback._train_time_interval or (every and not trainer.global_step % every):
            return True
    return False


def is_logging_step(trainer: Trainer) -> bool:
    """Whether Lightning hands this training step's values to the loggers, by its count alone."""
    loop: Any = trainer.fit_loop
    if loop._should_accumulate() and trainer.lightning_module.automatic_optimization:
        return False
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return bool(every) and (loop.epoch_loop._batches_that_stepped + 1) % every == 0


class Moments(Protocol):
    """Where Lightning or a callback may read logged values next. All ranks get there."""

    def after_training_step(self) -> None:
        """After the optimizer, and before ``on_train_batch_end``."""

    def at_batch_end(self) -> None: ...

    def after_loader(self) -> None: ...

    def after_evaluation_loaders(self) -> None: ...

    def at_epoch_end(self) -> None:
        """After the hooks."""


@contextlib.contextmanager
def moments_told(trainer: Trainer, moments: Moments) -> Iterator[None]:
    connector, progress = trainer._logger_connector, trainer.fit_loop.epoch_loop.batch_progress
    with (
        preceded(progress, "increment_processed", moments.after_training_step),
        preceded(connector, "on_batch_end", moments.at_batch_end),
        preceded(connector, "epoch_end_reached", moments.after_loader),
        preceded(connector, "_evaluation_epoch_end", moments.after_evaluation_loaders),
        preceded(connector, "on_epoch_end", moments.at_epoch_end),
    ):
        yield
