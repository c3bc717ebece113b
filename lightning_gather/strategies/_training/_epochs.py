"""Leads the ranks through the epochs of one fit."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import SequentialSampler

from lightning_gather._comm import get_world_context
from lightning_gather._lightning import (
    Fetched,
    TrainingLoop,
    buffers_taken_from,
    limited,
    loader_states_left_out,
    runs_user_code,
)
from lightning_gather._sharding import Dealer, Epoch, Start, draw_seed, global_seed, make_dealer
from lightning_gather.strategies._logs import Logs
from lightning_gather.strategies._run import Run
from lightning_gather.strategies._training._checkpoints import Progress, Resume, read_checkpoint
from lightning_gather.strategies._training._replicas import check_replicas
from lightning_gather.strategies._training._steps import ExactSteps

# The hooks that come after a step's exchange, and so may set should_stop unseen.
_LATE_HOOKS = (
    *("on_before_zero_grad", "on_before_backward", "backward", "on_after_backward"),
    *("on_before_optimizer_step", "optimizer_step", "lr_scheduler_step", "on_train_batch_end"),
)


class Training:
    def __init__(self, run: Run, logs: Logs, joins_batch_norm: bool) -> None:
        self.progress: Progress | None = None  # of the latest epoch
        self.is_set_up = False  # before that, the module asks for the number of steps
        self._run, self._trainer, self._logs = run, run.trainer, logs
        self._loop = TrainingLoop(run.trainer)
        self.steps = ExactSteps(run, self._loop, logs, joins_batch_norm)
        self._resume: Resume | None = None  # until the loaders have been taken there
        self._saved: Progress | None = None
        self._seed: int | None = None
        self._salt: int | None = None
        self._has_started = self._has_stepped = self._meets_late = False
        self._first_accumulation = run.trainer.accumulate_grad_batches

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        keeps_sigterm = not self._run.meetings.defers_signals
        with (
            self._loop.installed(self._run_epoch, keeps_sigterm),
            loader_states_left_out(self._trainer),
            self.steps.installed(),
        ):
            yield
            if self.progress is not None:
                self.progress.settle(self._loop.steps_processed)

    def make_dealer(self, loader: Any, shard: Callable[[Any], Any]) -> tuple[Dealer, int | None]:
        settings = dataclasses.replace(self._run.settings(is_training=True), shard_by_host=shard)
        dealer = make_dealer(loader, settings)
        is_dealt = dealer.shown is not dealer.original and self._run.comm.size > 1
        if is_dealt and _is_in_order(dealer.original) and not self._trainer.overfit_batches:  # type: ignore[attr-defined]
            self._run.tell(
                "keeps a training loader in order, as one device does, where Lightning's DDP "
                "shuffles it. To shuffle, pass shuffle=True to the DataLoader"
            )
        cursors = self._resume.cursors if self._resume else []
        start = self._start(cursor=cursors[0] if len(cursors) == 1 else None)
        return dealer, dealer.count_steps(start, may_read=not (self.is_set_up or self._resume))

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """Call this before Lightning restores its counters from ``checkpoint``."""
        if self._has_started:  # a tuner goes back to where it began
            self.progress = self._saved
        elif "loops" in checkpoint:
            resume = self._resume = read_checkpoint(checkpoint, self._trainer)
            self.progress = Progress.of(resume)
            self._seed, self._salt = self.progress.seed, self.progress.salt

    def save(self, checkpoint: dict[str, Any], alone: bool) -> None:
        self._saved = self.progress
        if self.progress is not None:
            if not alone:
                self._logs.join_latest_step()
            self.progress.add_to(checkpoint, self._trainer, alone, self._loop, self._logs)

    def start(self) -> None:
        """When resuming at an epoch's start, restore the loaders before its hooks."""
        self._has_started, resume = True, self._resume
        if resume is None:
            return
        self._trainer.callback_metrics.update(resume.monitored)
        if resume.owes_plateau_step:
            self._loop.step_plateau_schedulers(resume.position.epoch)
        if not resume.position.resumes_within:
            self._resume = None
            if not self._trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
                self._catch_up(resume)
            resume.restore_generators(self._trainer.strategy.root_device)

    def check_replicas(self) -> None:
        if self._has_stepped:
            check_replicas(self._run.comm, self._trainer.strategy.model)

    def after_step(self) -> None:
        self._has_stepped = True
        if self.progress is not None:
            self.progress.owes_step_end = self.progress.owes_validation = True

    def at_batch_end(self) -> None:
        if self._meets_late:
            self._run.meetings.meet("the end of a training step's hooks")

    def at_validation_start(self) -> None:
        if self.progress is not None and self.progress.owes_validation:
            self.progress.keep_generators(self._trainer.strategy.root_device)

    def after_validation(self) -> None:
        if self.progress is not None:
            self.progress.owes_validation, self.progress.generators = False, None

    def _start(self, epoch: int = 0, **more: Any) -> Start:
        if self._seed is None or self._salt is None:
            own = [global_seed(torch.initial_seed()), draw_seed()]
            seed, self._salt = get_world_context().handshake("the seed of a fit", own)[0]
            self._seed = seed if self._seed is None else self._seed
        return Start(self._seed, epoch, salt=self._salt, **more)

    def _run_epoch(self) -> None:
        trainer, loop, meetings = self._trainer, self._loop, self._run.meetings
        resume, self._resume = self._resume, None
        is_late = runs_user_code(trainer, *_LATE_HOOKS)
        is_late |= not trainer.lightning_module.automatic_optimization
        self._meets_late = any(meetings.meet("the start of a training epoch", is_late))
        meetings.handle_signals()
        self.check_replicas()  # not at an epoch's end, so that its checkpoint is saved first
        loop.begin_epoch(resumes=resume is not None)
        with contextlib.ExitStack() as stack:
            if resume is not None:
                stack.enter_context(resume.within_epoch(trainer, self._first_accumulation))
            progress = self._start_epoch(resume)
            if resume is not None:
                self._logs.carry_over(resume.logs)
                resume.restore_generators(trainer.strategy.root_device)
            has_steps = progress.running is not None
            if progress.owes_step_end:
                self._end_step(progress)
            while has_steps and not loop.is_done:
                if has_steps := (fetched := loop.fetch()) is not None and self._step(fetched):
                    meetings.handle_signals()
                    self._end_step(progress)
            progress.end(loop.steps_processed, is_cut_short=has_steps)

    def _start_epoch(self, resume: Resume | None) -> Progress:
        trainer, loop = self._trainer, self._loop
        self.steps.start_epoch()
        if resume is not None and resume.position.is_complete:
            self._catch_up(resume)
            assert self.progress is not None
            return self.progress
        cursors, first_step = None, 0
        if resume is not None:
            resume.restore_dataset_epochs(loop.dealers)
            cursors, first_step = resume.cursors_for(loop.dealers), resume.position.steps
        accumulation = trainer.accumulate_grad_batches
        start = self._start(loop.epoch, saves_every=accumulation)
        limit = functools.partial(limited, limit=trainer.limit_train_batches)
        epoch = Epoch(loop.dealers, start, True, loop.mode, limit, cursors, first_step)
        loop.feed_from(epoch)
        self.progress = Progress.at_start(
            start, epoch, loop.dealers, self._first_accumulation, self.progress, resume
        )
        return self.progress

    def _catch_up(self, resume: Resume) -> None:
        resume.restore_dataset_epochs(self._loop.dealers)
        for at, (dealer, cursor) in enumerate(
            zip(self._loop.dealers, resume.cursors, strict=False)
        ):
            dealer.catch_up(self._start(resume.position.epoch, loader=at, cursor=cursor))

    def _step(self, fetched: Fetched) -> bool:
        assert self.progress is not None
        if fetched.step.is_last:
            self.progress.length = fetched.step.index + 1
        fetched = self.steps.spare.in_place_of_none(fetched)
        self._loop.feed.replace(fetched)
        rows = enumerate(fetched.step.rows_by_rank)
        first_real = next((rank for rank, count in rows if count != 0), 0)
        with (
            self._run.running(fetched.step),
            buffers_taken_from(self._trainer.strategy.model, first_real),
            self.steps.taking(fetched),
        ):
            if self._loop.feed.step_fetches or fetched.batch is None:
                self._run.end_transfer()
            return self._loop.take_step()

    def _end_step(self, progress: Progress) -> None:
        self._loop.end_step(validates=progress.owes_validation)
        progress.owes_step_end = progress.owes_validation = False
        progress.generators = None


def _is_in_order(loader: Any) -> bool:
    """A loader with a batch sampler of its own has a ``SequentialSampler`` that it never reads."""
    reads_sampler = loader.batch_size is not None or loader.batch_sampler is None
    return reads_sampler and type(loader.sampler) is SequentialSampler
