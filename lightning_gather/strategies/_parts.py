"""Installs the parts that the strategy's options ask for, and calls them in order."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext
from lightning_gather._lightning import (
    MakeDealer,
    check_names,
    empty_ranks_kept_in_step,
    loaders_dealt,
    moments_told,
)
from lightning_gather.strategies import _evaluation, _logs, _training
from lightning_gather.strategies._run import Run, Warn


class Options(NamedTuple):
    exact_eval: bool
    exact_train: bool
    sync_logs: bool | None
    fuse_metrics: bool
    seed_draws: bool
    sync_batchnorm: bool


class Parts:
    def __init__(self, trainer: Trainer, comm: CommContext, options: Options, warn: Warn) -> None:
        is_fit = trainer.state.fn == "fit"
        is_exact_fit = is_fit and options.exact_train
        self._options, self._is_fit = options, is_fit
        self.run = run = Run(trainer, comm, options.seed_draws, warn)
        self.logs: _logs.Logs | None = None
        self.training: _training.Training | None = None
        self.evaluation: _evaluation.ExactEvaluation | None = None
        self._stack = contextlib.ExitStack()
        # Stand-in steps must add nothing to the logs, even where those are not joined.
        if is_exact_fit or options.exact_eval or options.sync_logs is not False:
            check_names(trainer, "sync_logs")
            self.logs = _logs.Logs(run, options.sync_logs, is_exact_fit)
        if is_exact_fit:
            assert self.logs is not None
            check_names(trainer, "exact_train")
            self.training = _training.Training(run, self.logs, options.sync_batchnorm)
        if options.exact_eval:
            check_names(trainer, "exact_eval")
            self.evaluation = _evaluation.ExactEvaluation(run, options.fuse_metrics)
        # A signal can wait only where the ranks are sure to meet again soon.
        run.meetings.defers_signals &= is_exact_fit if is_fit else options.exact_eval

    @property
    def refuses_global_batches(self) -> bool:
        return self._is_fit and self.training is None and self.run.trainer.training

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self.run.trainer
        makers: dict[str, MakeDealer] = {}
        with self._stack as stack:
            if self.training is not None:
                makers["train"] = self.training.make_dealer
                stack.enter_context(self.training.installed())
            if self.evaluation is not None:
                makers |= self.evaluation.makers
                stack.enter_context(self.evaluation.installed())
            elif self.logs is not None:
                stack.enter_context(empty_ranks_kept_in_step(trainer))
            if makers:
                stack.enter_context(loaders_dealt(trainer, makers))
            if self.run.meetings.defers_signals:
                stack.enter_context(self.run.meetings.installed())
            yield

    def finish_setup(self) -> None:
        """By now the Trainer has all its callbacks."""
        if self.training is not None:
            self.training.is_set_up = True
            self.training.steps.optimizers.note_frozen(self.run.trainer.strategy.model)
        if self.logs is not None:
            self._stack.enter_context(self.logs.installed())
            self._stack.enter_context(moments_told(self.run.trainer, self))

    def start_validation(self) -> None:
        if self.logs is not None:
            self.logs.before_validation()
        if self.training is not None:
            self.training.at_validation_start()

    def end_validation(self) -> None:
        if self.training is not None and not self.run.trainer.sanity_checking:
            self.run.meetings.meet("the end of a validation")
            self.run.meetings.handle_signals()

    def explain(self, error: BaseException) -> None:
        _logs.add_advice(error)
        _evaluation.add_advice(error)
        _training.add_advice(error, self._options.seed_draws)
        if self.evaluation is not None:
            self.evaluation.explain_failure()

    def after_training_step(self) -> None:
        assert self.logs is not None
        self.logs.after_training_step()
        if self.training is not None:
            self.training.after_step()

    def at_batch_end(self) -> None:
        assert self.logs is not None
        if self.training is not None and self.run.trainer.training:
            self.training.at_batch_end()
        self.logs.at_batch_end()

    def after_loader(self) -> None:
        assert self.logs is not None
        self.logs.after_loader()

    def after_evaluation_loaders(self) -> None:
        assert self.logs is not None
        self.logs.after_evaluation_loaders()

    def at_epoch_end(self) -> None:
        assert self.logs is not None
        self.logs.at_epoch_end()
        if self.training is not None and self.run.trainer.validating:
            self.training.after_validation()
