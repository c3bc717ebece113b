"""Exact evaluation for one call of a Trainer: shards its loaders and paces its loops."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext
from lightning_gather._lightning import (
    FetchedBatch,
    Layout,
    RunningLoop,
    evaluation_loaders_changed,
)
from lightning_gather.strategies._evaluation import _warnings
from lightning_gather.strategies._evaluation._sharding import equal_steps_layout, shard_exactly
from lightning_gather.strategies._evaluation._synchronizer import StepSynchronizer


class ExactEvaluation:
    """``warn`` takes a text and its topic, and gives one warning for each topic."""

    def __init__(
        self,
        trainer: Trainer,
        comm: CommContext,
        fuse_metrics: bool,
        warn: Callable[[str, str], None],
    ) -> None:
        self._trainer, self._comm = trainer, comm
        self._fuse_metrics, self._warn = fuse_metrics, warn
        self._synchronizer: StepSynchronizer | None = None
        self._running = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            evaluation_loaders_changed(self._trainer, self._comm.size, self._shard),
            self._running,
        ):
            yield

    def start_loop(self) -> None:
        """Call this just before the first step of validation, test or prediction."""
        self._running.close()  # of the loop before
        self._synchronizer = None
        trainer, loop = self._trainer, RunningLoop(self._trainer)
        layouts = [equal_steps_layout(loader) for loader in loop.loaders]
        for loader in loop.loaders:
            self._warn_once(_warnings.of_unsharded(loader, loop.stage))
        if loop.step_fetches:
            self._warn_once(_warnings.of_counted_stand_in(layouts, "takes dataloader_iter"))
            return
        if loop.combining_mode is not None:
            layouts = [self._combined_layout(loop, layouts)]
        synchronizer = StepSynchronizer(trainer, self._comm, loop, self._fuse_metrics, self._warn)
        batches = self._pace(loop, synchronizer, layouts)
        self._running.callback(batches.close)
        self._running.enter_context(loop.led_by(batches, synchronizer.run_step))
        self._synchronizer = synchronizer

    def announce(self, call: str) -> None:
        """See ``StepSynchronizer.announce``."""
        if self._synchronizer is not None:
            self._synchronizer.announce(call)

    def explain_failure(self) -> None:
        """Call this on an exception, which may come from code that expects at least one step."""
        if self._synchronizer is not None and self._synchronizer.has_sat_out:
            self._warn(
                f"ran no step of a loader on rank {self._trainer.global_rank}, which had no sample "
                "in it. If the error comes from that, as a division by a count of 0 would, keep "
                "the state in a torchmetrics metric, use fewer ranks, or pass exact_eval=False",
                "a rank with no step",
            )

    def _pace(
        self, loop: RunningLoop, synchronizer: StepSynchronizer, layouts: list[Layout | None]
    ) -> Generator[FetchedBatch, None, None]:
        yield from synchronizer.pace(layouts, loop.limits)
        for loader, limit in zip(loop.loaders, itertools.cycle(loop.limits), strict=False):
            if limit:
                self._warn_once(_warnings.of_ignored_batch_sampler(loader))

    def _shard(self, loader: Any, stage: str) -> Any:
        limit = getattr(self._trainer, f"limit_{'val' if stage == 'validate' else stage}_batches")
        return shard_exactly(loader, limit)

    def _combined_layout(self, loop: RunningLoop, layouts: list[Layout | None]) -> Layout | None:
        """Loaders that are laid out alike run out in the same step, and so act as one."""
        is_alike = all(layout == layouts[0] for layout in layouts)
        if all(self._comm.handshake("the start of a loop", is_alike)):
            return layouts[0]
        cause = "combines several loaders of different sizes"
        self._warn_once(_warnings.of_counted_stand_in(layouts, cause))
        self._warn_once(_warnings.of_combining(loop.loaders, layouts, loop.combining_mode))
        return None

    def _warn_once(self, text: str | None) -> None:
        if text is not None and self._trainer.is_global_zero:
            self._warn(text, text)
