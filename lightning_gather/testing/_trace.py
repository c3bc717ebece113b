"""Records one process's fit in files, and compares a fit on ranks with it as it goes."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_gather._lightning import enclosed, step_keys
from lightning_gather.testing._batch_norm import local_batch_norms
from lightning_gather.testing._comparison import Mismatch, first_mismatch
from lightning_gather.testing._randomness import dropout_layers, generator_states

Kind = Literal["gradient", "parameter", "buffer", "logged value"]


class Difference(NamedTuple):
    position: int  # among the fit's comparisons
    step: int | None  # None before the first step and after the last
    kind: Kind
    mismatch: Mismatch


@dataclass
class Report:
    """What one rank saw."""

    difference: Difference | None = None  # the first
    losses: dict[int, float] = field(default_factory=dict)  # by step
    optimizer_steps: int = 0  # with finite gradients, since any NaN is like any other
    draws_random_numbers: bool = False
    dropouts: list[str] = field(default_factory=list)
    batch_norms: list[str] = field(default_factory=list)
    logs: dict[str, Tensor] = field(default_factory=dict)


class Trace(Callback):
    """With files, memory holds one step of a large model at a time."""

    def __init__(self, folder: Path, is_reference: bool) -> None:
        self.report = Report()
        self._folder, self._is_reference = folder, is_reference
        self._position, self._step = 0, -1
        self._generators: tuple[Any, ...] | None = None  # after the latest step
        self._patches = contextlib.ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check("parameter", None, _whole(pl_module.named_parameters()))
        watching = functools.partial(self._watching_draws, pl_module)
        self._patches.enter_context(enclosed(pl_module, "training_step", watching))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._step += 1
        if self._generators not in (None, generator_states()):  # a dataset that nothing seeds
            self.report.draws_random_numbers = True

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # Those of another optimizer may hold gradients that DDP has not averaged.
        owned = {id(each) for group in optimizer.param_groups for each in group["params"]}
        parameters = {name: p for name, p in pl_module.named_parameters() if id(p) in owned}
        gradients = _whole(
            (name, torch.zeros_like(p) if p.grad is None else p.grad)
            for name, p in parameters.items()
        )
        self.report.optimizer_steps += all(each.isfinite().all() for each in gradients.values())
        for name, expected in self._check("gradient", self._step, gradients).items():
            # Adam would blow rounding up until it looks like a fault.
            if type(gradient := parameters[name].grad) is Tensor and not gradient.is_sparse:
                gradient.copy_(expected)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        report = self.report
        if isinstance(outputs, Mapping) and "loss" in outputs and not _is_stand_in(trainer):
            report.losses[self._step] = float(outputs["loss"])
        self._generators = generator_states()
        report.batch_norms = report.batch_norms or local_batch_norms(pl_module, trainer.strategy)
        # DDP gives all ranks rank 0's buffers, and checkpoints hold those.
        self._check("buffer", self._step, _whole(pl_module.named_buffers()), trainer.is_global_zero)
        self._check("parameter", self._step, _whole(pl_module.named_parameters()))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._generators = None

    def check_logs(self, trainer: Trainer) -> None:
        """Call this after the fit."""
        of_steps = step_keys(trainer)
        logs = _whole(each for each in trainer.callback_metrics.items() if each[0] not in of_steps)
        self.report.logs = logs
        self._check("logged value", None, logs, may_lack=not trainer.is_global_zero)

    @contextlib.contextmanager
    def _watching_draws(self, module: LightningModule) -> Iterator[None]:
        before = generator_states()
        yield
        if generator_states() != before:
            self.report.draws_random_numbers = True
            self.report.dropouts = self.report.dropouts or dropout_layers(module)

    def _check(
        self,
        kind: Kind,
        step: int | None,
        tensors: dict[str, Tensor],
        counts: bool = True,
        may_lack: bool = False,
    ) -> dict[str, Tensor]:
        """One process's tensors, if these agree with them."""
        self._position += 1
        file = self._folder / f"{self._position} {kind}"
        if self._is_reference:
            torch.save(tensors, file)
        if self._is_reference or not counts or self.report.difference is not None:
            return {}
        expected = torch.load(file, weights_only=True) if file.exists() else {}
        if may_lack:
            expected = {name: each for name, each in expected.items() if name in tensors}
        if (mismatch := first_mismatch(tensors, expected, kind == "gradient")) is None:
            return expected
        self.report.difference = Difference(self._position, step, kind, mismatch)
        return {}


def _whole(named: Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
    """Dense and unsharded. Every rank must call this."""
    plain = ((name, torch.as_tensor(each).detach()) for name, each in named)
    return {name: getattr(each, "full_tensor", each.to_dense)() for name, each in plain}


def _is_stand_in(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "in_stand_in_step", False)
