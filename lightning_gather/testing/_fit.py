"""One fit of the user's module in float64, on one rank and then on several."""

import importlib
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch
import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import BatchSampler, DataLoader

from lightning_gather._comm import get_context, place_in_world
from lightning_gather._errors import GatherMismatchError
from lightning_gather.samplers import GlobalBatchSampler
from lightning_gather.strategies import GatherDDPStrategy
from lightning_gather.testing._batch_norm import emulate_sync_batch_norm
from lightning_gather.testing._randomness import switch_off_dropout
from lightning_gather.testing._run import run_on_ranks
from lightning_gather.testing._trace import Difference, Report, Trace

_DEFAULTS: dict[str, Any] = {
    "max_epochs": 1,
    "num_sanity_val_steps": 0,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}


@dataclass(frozen=True)
class Job:
    make_module: Callable[[], LightningModule]
    make_strategy: Callable[[], Strategy] | None
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    samples: int  # the first so many of the dataset
    batch_size: int
    ranks: int
    timeout: float
    trainer_options: dict[str, Any]
    sync_batchnorm: bool
    keeps_dropout: bool = True


class FitResult(NamedTuple):
    reference: Report
    by_rank: list[Report]

    @property
    def difference(self) -> Difference | None:
        """The first on any rank."""
        found = [each.difference for each in self.by_rank if each.difference is not None]
        return min(found, key=lambda difference: difference.position, default=None)


def fit_both_ways(job: Job) -> FitResult:
    with tempfile.TemporaryDirectory() as folder:
        (reference,) = run_on_ranks(_fit, job, Path(folder), True, ranks=1, timeout=job.timeout)
        if not reference.optimizer_steps:
            raise ValueError(
                "The fit made no optimizer step with finite gradients, so there is nothing to "
                "compare."
            )
        by_rank = run_on_ranks(_fit, job, Path(folder), False, ranks=job.ranks, timeout=job.timeout)
    return FitResult(reference, by_rank)


def _fit(job: Job, folder: Path, is_reference: bool) -> Report:
    # The advice on workers and loggers is for the user's own Trainer.
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    torch.set_default_dtype(torch.float64)  # for metric states and logged values too
    seed_everything(0)
    module = job.make_module()
    package, default_strategy = _package_of(module)
    strategy = (job.make_strategy or default_strategy)()
    is_ours = getattr(strategy, "exact_train", False) and getattr(strategy, "exact_eval", False)
    if not is_ours and min(job.batch_size, job.samples) < job.ranks:
        raise ValueError(
            f"{type(strategy).__name__} needs a sample on every rank, so batch_size and the "
            f"dataset's length must be at least {job.ranks}."
        )
    # An older Trainer refuses a callback that is not of its own package.
    tracing, changing = (type(x.__name__, (x, package.Callback), {}) for x in (Trace, _Changes))
    trace, options = tracing(folder, is_reference), _DEFAULTS | job.trainer_options
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    trainer = package.Trainer(
        accelerator="cpu",
        devices=place_in_world()[1],
        strategy=strategy,
        precision="64-true",
        use_distributed_sampler=is_ours,
        # Not that of a cluster which the caller happens to run in.
        plugins=[
            environments.LightningEnvironment(),
            *_listed(options.pop("plugins", None)),
        ],
        callbacks=[changing(job), *_listed(options.pop("callbacks", None)), trace],
        **options,
    )
    validates = is_overridden("validation_step", module, package.LightningModule)
    try:
        trainer.fit(
            module, _make_loader(job, is_ours), _make_loader(job, is_ours) if validates else None
        )
    except GatherMismatchError:  # as when the replicas part after a difference, which says more
        if not any(get_context().handshake("the end of a fit", bool(trace.report.difference))):
            raise
        return trace.report
    trace.check_logs(trainer)
    return trace.report


class _Changes(Callback):
    def __init__(self, job: Job) -> None:
        self._job = job

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Layers may be made as late as ``configure_model``, and DDP must not see SyncBatchNorm."""
        set_up = trainer.strategy.setup

        def change_and_set_up(trainer: Trainer) -> None:
            emulate_sync_batch_norm(pl_module, self._job.sync_batchnorm, trainer.strategy)
            if not self._job.keeps_dropout:
                switch_off_dropout(pl_module)
            set_up(trainer)

        trainer.strategy.setup = change_and_set_up  # type: ignore[method-assign]


def _make_loader(job: Job, has_stand_ins: bool) -> DataLoader[Any]:
    drops_last = not has_stand_ins and job.samples % job.batch_size < job.ranks
    batches = GlobalBatchSampler(BatchSampler(range(job.samples), job.batch_size, drops_last))
    own = batches if has_stand_ins else list(batches)  # this rank's parts, for any strategy
    return DataLoader(job.dataset, batch_sampler=own, collate_fn=job.collate_fn)


def _package_of(module: object) -> tuple[Any, Callable[[], Strategy]]:
    """``lightning.pytorch`` or ``pytorch_lightning``, and our strategy for it."""
    if isinstance(module, LightningModule):
        return lightning.pytorch, GatherDDPStrategy
    if isinstance(module, getattr(sys.modules.get("pytorch_lightning"), "LightningModule", ())):
        strategies = importlib.import_module("lightning_gather.strategies.pl")
        return sys.modules["pytorch_lightning"], strategies.GatherDDPStrategy
    raise TypeError(
        f"make_module must return a LightningModule, but gave a {type(module).__name__}."
    )


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]
