"""The hooks by which a writer skips the batches that an interrupted run has finished."""

import functools
import inspect
import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_gather._lightning import DrawnLoader, first_batches_skipped, keeps_predictions
from lightning_gather._torch_internals import count_collectives, process_groups
from lightning_gather.callbacks._collecting import CollectingCallback
from lightning_gather.callbacks._files import Spool
from lightning_gather.callbacks._resuming._resumption import Resumption

# A rank that fails goes on until the ranks meet, and in the next run the others wait for it.
_MOST_STEPS_APART = 256


class ResumableCallback(CollectingCallback[Spool]):
    """With ``resume``, its epoch starts as the first batch is fetched, when the weights are set."""

    resume = False
    _resumption: Resumption | None = None  # while a prediction runs

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self.resume:
            callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
            ours = [each for each in callbacks if isinstance(each, CollectingCallback)]
            writers = [each for each in ours if "predict" in each.stages]
            _check_trainer(trainer, pl_module, writers)
            if self is writers[0]:
                count = functools.partial(_start_all, writers, trainer)
                self._installed.enter_context(first_batches_skipped(trainer, count))

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.resume:
            super().on_predict_epoch_start(trainer, pl_module)

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._resumption is not None and not self._resumption.spools[dataloader_idx].steps:
            self._collectives = _count_by_group()

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Any collective since the last call counts as the step's, since a hook may make it too."""
        if self._resumption is None:
            super().on_predict_batch_end(
                trainer, pl_module, outputs, batch, batch_idx, dataloader_idx
            )
            return
        spool, counts = self._resumption.spools[dataloader_idx], _count_by_group()
        spool.communicates |= None in counts or counts != self._collectives
        super().on_predict_batch_end(trainer, pl_module, outputs, batch, batch_idx, dataloader_idx)
        self._collectives = _count_by_group() if self._is_check(spool.steps) else counts

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now have all writers made their files."""
        if self._resumption is not None:
            self._end_resumption(remove=True)

    def _start_resumed(self, trainer: Trainer, loaders: list[DrawnLoader]) -> list[int]:
        self._resumption = Resumption(loaders)
        self._installed.callback(self._end_resumption, remove=False)
        self._start("predict", trainer, trainer.lightning_module)
        return self._resumption.agree(self._call("predict", "resume"), trainer)

    def _end_resumption(self, *, remove: bool) -> None:
        if (resumption := vars(self).pop("_resumption", None)) is not None:
            resumption.close(remove=remove)

    def _is_check(self, step: int) -> bool:
        return super()._is_check(step) or (self.resume and step % _MOST_STEPS_APART == 0)


def _count_by_group() -> list[int | None]:
    return list(map(count_collectives, process_groups()))


def _start_all(writers: list[Any], trainer: Trainer, loaders: list[DrawnLoader]) -> list[int]:
    """For each loader, the batches that every writer has."""
    by_writer = [writer._start_resumed(trainer, loaders) for writer in writers]
    skipped = [min(steps) for steps in zip(*by_writer, strict=True)]
    if any(skipped) and trainer.is_global_zero:
        total = sum(len(loader.batches) for loader in loaders)
        trainer.lightning_module.print(
            f"Resuming after {sum(skipped):,} of {total:,} batches. To start anew, delete "
            f"{writers[0]._resumption.folder}",
            file=sys.stderr,
        )
    if any(skipped) and keeps_predictions(trainer):
        writers[0]._warn("trainer.predict() will return only the batches that were missing")
    return skipped


def _check_trainer(trainer: Trainer, module: LightningModule, writers: list[Any]) -> None:
    if trainer.world_size > 1 and not getattr(trainer.strategy, "exact_eval", False):
        raise ValueError(
            "resume=True needs one device, or GatherDDPStrategy or its mixin with exact_eval=True, "
            f"but the Trainer runs {type(trainer.strategy).__name__} on {trainer.world_size} ranks."
        )
    if "dataloader_iter" in inspect.signature(module.predict_step).parameters:
        raise ValueError("resume=True cannot skip batches for a step that takes dataloader_iter.")
    if others := [each for each in writers if not getattr(each, "resume", False)]:
        raise ValueError(
            f"resume=True skips finished batches, which {type(others[0]).__name__} would then "
            "lack. Give every writer resume=True, and leave predict out of GatherOutputs' stages."
        )
