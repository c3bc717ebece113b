"""What ``self.log`` has stored in one of Lightning's loops."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gather._lightning._names import overridden, preceded, require, uses

uses(
    "_results",
    "_logger_connector.on_batch_end",
    "_logger_connector.on_epoch_end",
    "fit_loop.epoch_loop._results.update_metrics",
    "test_loop._results.log",
    "test_loop._results.metrics",
    "test_loop._results.reset",
    "test_loop._results.dataloader_idx",
    "test_loop._store_dataloader_outputs",
)


class LogOptions(NamedTuple):
    """The arguments of ``self.log`` with which another rank can register the same key."""

    hook: str
    name: str
    reduction: str  # "mean", "sum", "min" or "max"; "metric" for a metric object
    sync_dist: bool
    on_step: bool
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
        self.on_epoch: bool = meta.on_epoch
        self.dataloader_idx: int | None = meta.dataloader_idx
        self.group = meta.sync.group
        self.is_rank_zero_only: bool = meta.sync.rank_zero_only
        self.options = LogOptions(
            meta.fx.partition(".")[0],
            meta.name,
            meta.reduce_fx.__name__ if entry.is_tensor else "metric",
            bool(meta.sync.should),
            bool(meta.on_step),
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

    def clear_step_value(self) -> None:
        self._entry._forward_cache = None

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

    @property
    def dataloader_idx(self) -> int | None:
        """That of the keys that a read would give now."""
        return self._results.dataloader_idx

    @property
    def is_running(self) -> bool:
        return self._trainer._results is self._results

    def __contains__(self, key: str) -> bool:
        return key in self._results

    def __getitem__(self, key: str) -> LogEntry:
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = LogEntry(self._results[key])
        return entry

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
        update, read, reset = results.update_metrics, results.metrics, results.reset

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
    loops = trainer.fit_loop.epoch_loop, *_evaluation_loops(trainer)
    return [LoopResults(trainer, loop._results) for loop in loops]


def step_keys(trainer: Trainer) -> set[str]:
    """The keys of ``callback_metrics`` that hold the value of one training step."""
    metas = [entry.meta for entry in trainer.fit_loop.epoch_loop._results.values()]
    return {meta.forked_name(on_step=True) for meta in metas if meta.on_step}


@contextlib.contextmanager
def before_logs_are_read(
    trainer: Trainer,
    at_batch_end: Callable[[], None],
    at_loader_end: Callable[[], None],
    at_epoch_end: Callable[[], None],
) -> Iterator[None]:
    """Call these at the moments when Lightning collects the logged values on every rank."""
    connector = trainer._logger_connector
    with contextlib.ExitStack() as stack:
        stack.enter_context(preceded(connector, "on_batch_end", at_batch_end))
        stack.enter_context(preceded(connector, "on_epoch_end", at_epoch_end))
        for loop in _evaluation_loops(trainer):
            stack.enter_context(preceded(loop, "_store_dataloader_outputs", at_loader_end))
        yield


def _evaluation_loops(trainer: Trainer) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]
