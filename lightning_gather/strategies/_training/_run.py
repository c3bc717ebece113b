"""Leads the ranks through one fit together."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext, StepState, current_step, use_step
from lightning_gather._lightning import (
    TrainingLoop,
    overridden,
    shards_loaders,
    training_epochs_run_by,
    training_lengths_agreed,
    training_loaders_replaced,
)
from lightning_gather.strategies._stand_in_metrics import StandInMetrics
from lightning_gather.strategies._training._batches import checksum
from lightning_gather.strategies._training._checkpoints import Progress, Resume, restore_generators
from lightning_gather.strategies._training._counting import RowCounter
from lightning_gather.strategies._training._epoch import (
    Epoch,
    restore_dataset_epochs,
    restore_draws,
    restore_streams,
)
from lightning_gather.strategies._training._loaders import LoaderAgreement
from lightning_gather.strategies._training._sharding import fill_global_batches, shard_exactly
from lightning_gather.strategies._training._signals import SharedSignals
from lightning_gather.strategies._training._stand_ins import buffers_taken_from, statistics_kept
from lightning_gather.strategies._training._steps import Step
from lightning_gather.strategies._training._streams import StreamReader
from lightning_gather.strategies._training._weighting import ExactSteps, weighted_backward


class Training:
    """Gives Lightning's training loop its steps. ``warn`` says each text once."""

    def __init__(
        self, trainer: Trainer, comm: CommContext, is_exact: bool, warn: Callable[[str], None]
    ) -> None:
        self.resume: Resume | None = None  # until the loaders have been taken there
        self.progress: Progress | None = None
        self.counter = RowCounter(trainer.lightning_module, warn)
        self.signals = SharedSignals(trainer, comm)
        self._trainer, self._comm, self._is_exact = trainer, comm, is_exact
        self._warn_on_rank_0 = warn if trainer.is_global_zero else lambda text: None
        self._loaders = LoaderAgreement(comm, self._warn_on_rank_0)
        self._effects = contextlib.ExitStack()
        self._metrics: StandInMetrics | None = None  # within a stand-in step
        self._exact = ExactSteps(
            trainer, comm, self.counter, self.signals.handshake, self._become_stand_in
        )
        self._has_compared_batches = comm.size == 1
        self._epoch: Epoch
        self._steps: Iterator[Step]
        self._steps_taken = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer, strategy = self._trainer, self._trainer.strategy
        weighting: contextlib.AbstractContextManager[None]
        if self._is_exact:
            weighting = self._exact.installed()
        else:
            backward = functools.partial(weighted_backward, strategy.backward)
            weighting = overridden(strategy, "backward", backward)
        with (
            training_loaders_replaced(trainer, self._replace),
            training_lengths_agreed(trainer, self._agree, self._loaders.fetching),
            training_epochs_run_by(trainer, self._run_epoch),
            self.signals.installed(),
            weighting,
        ):
            yield

    def prepare_first_epoch(self) -> None:
        """Between epochs, leave the loaders as the saved one did, before the next one's hooks."""
        if (resume := self.resume) is None:
            return
        loop = TrainingLoop(self._trainer)
        loop.begin_as_uninterrupted(resume.position, resume.monitored)
        if resume.position.resumes_within:
            return
        self.resume = None
        if not self._trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            restore_dataset_epochs(loop, resume)
            restore_draws(loop, resume)
            if resume.snapshot is not None:
                reader = StreamReader(loop, saves_every=1)
                restore_streams(reader, resume)
                reader.forget_loaded_states()
        restore_generators(resume.generators, self._trainer.strategy.root_device)

    def metrics_as_counted(self) -> contextlib.AbstractContextManager[None]:
        """For a checkpoint, which may be saved within a stand-in step."""
        return contextlib.nullcontext() if self._metrics is None else self._metrics.as_counted()

    def start(self, first_step: int) -> None:
        self._steps, self._steps_taken = self._epoch.start(first_step), first_step
        if self.resume is not None:
            restore_generators(self.resume.generators, self._trainer.strategy.root_device)

    def enter_next(self, scope: contextlib.ExitStack) -> tuple[Any, bool]:
        with self._loaders.fetching():
            step = next(self._steps, None)
        self._steps_taken += step is not None
        if self.progress is not None and (step is None or step.is_last):
            self.progress.length = self._steps_taken
        if step is None:
            raise StopIteration
        if not self._has_compared_batches:
            self._compare_batches(step)
        scope.enter_context(use_step(StepState(loss_weight=step.loss_weight)))
        scope.enter_context(self._effects)
        assert self._trainer.model is not None
        scope.enter_context(buffers_taken_from(self._trainer.model, step.first_real_rank))
        if step.is_stand_in:
            self._become_stand_in()
        self.counter.samples = step.samples
        return step.batch, step.is_last

    def finish_step(self) -> None:
        self.signals.handle()

    def _replace(self, loader: Any) -> Any:
        filled = fill_global_batches(loader)
        if filled is not None or not self._is_exact:
            return filled
        may_shard = shards_loaders(self._trainer)
        return shard_exactly(loader, self._comm.size, may_shard, self._warn_on_rank_0)

    def _agree(self, loaders: list[Any], steps: list[float]) -> tuple[list[float], bool]:
        return self._loaders.compare(loaders, steps), self._is_exact or self._loaders.is_planned

    def _run_epoch(self, run: Callable[[Any], None]) -> None:
        loop, resume = TrainingLoop(self._trainer), self.resume
        is_deferred = self._is_exact or self._loaders.is_planned
        if loop.step_fetches and is_deferred:
            raise ValueError(
                "A training_step that takes dataloader_iter fetches its own batches, so it works "
                "with neither exact_train nor GlobalBatchSampler. Let it take a batch."
            )
        loaders = self._loaders
        is_known = loaders.is_even and (loaders.is_sharded or self._has_compared_batches)
        needs_no_help = self._comm.size == 1 or (is_known and not loaders.shares_draws)
        if loop.step_fetches or (needs_no_help and not is_deferred):
            loop.run_unchanged(run)
            return
        if self._is_exact:
            self.progress = Progress(loop.epoch, self._trainer.accumulate_grad_batches)
        self._epoch = Epoch(
            loop, self._comm, loaders, self.signals, self.progress, resume, self._warn_on_rank_0
        )
        owes_step_end = resume is not None and resume.position.owes_step_end
        with (
            self.signals.deferred() if self._epoch.meets_in_each_step else contextlib.nullcontext()
        ):
            around = loaders.fetching
            loop.run(run, self, is_deferred=is_deferred, owes_step_end=owes_step_end, around=around)
        if resume is not None:
            self.resume = None
            StreamReader(loop, saves_every=1).forget_loaded_states()
            loop.end_as_uninterrupted()

    def _become_stand_in(self) -> None:
        state = current_step()
        state.is_stand_in, state.loss_weight = True, 0.0
        if self._metrics is None:
            self._metrics = StandInMetrics(self._trainer)
            self._effects.callback(setattr, self, "_metrics", None)
            self._effects.enter_context(self._metrics.unchanged())
            module = self._trainer.lightning_module
            self._effects.enter_context(statistics_kept(module, self._exact.is_step_void))

    def _compare_batches(self, step: Step) -> None:
        self._has_compared_batches = True
        if self._loaders.is_sharded:
            return
        own = None if step.is_stand_in else checksum(step.batch)
        checksums = set(self._comm.handshake("the first training step", own))
        if len(checksums) == 1 and own is not None:
            self._warn_on_rank_0(
                "finds the same rows in every rank's first training batch, so each sample counts "
                "once for each rank, and a contrastive loss takes it for its own negative. Give "
                "each rank its own part of the data, as split_dataset_by_node does for a stream"
            )
