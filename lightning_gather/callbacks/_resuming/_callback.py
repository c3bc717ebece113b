"""The hooks by which a writer skips the batches that an interrupted run has finished."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_gather._comm import LOCAL, get_world_context
from lightning_gather._lightning import (
    DealtEvaluation,
    check_names,
    dealt_evaluation,
    keeps_predictions,
    loaders_dealt,
)
from lightning_gather._sharding import Cursor, Dealer, Epoch, PlannedPass, Settings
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

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_resumption"}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not self.resume:
            return
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        writers = [
            x for x in callbacks if isinstance(x, CollectingCallback) and "predict" in x.stages
        ]
        _check_trainer(trainer, pl_module, writers)
        if self is not writers[0] or stage != "predict":
            return
        if (evaluation := dealt_evaluation(trainer)) is None:  # one device, under any strategy
            check_names(trainer, "exact_eval")
            evaluation = DealtEvaluation(trainer, Settings(LOCAL, False, self._warn, self._warn))
            self._installed.enter_context(evaluation.installed())
            self._installed.enter_context(loaders_dealt(trainer, evaluation.makers))
        evaluation.resumer = _Resumer(writers, trainer)

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.resume:
            super().on_predict_epoch_start(trainer, pl_module)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """The writers' own checks do not count as the step's collectives."""
        resumer: Any = getattr(dealt_evaluation(trainer), "resumer", None)
        with contextlib.nullcontext() if resumer is None else resumer.not_watching(dataloader_idx):
            super().on_predict_batch_end(
                trainer, pl_module, outputs, batch, batch_idx, dataloader_idx
            )

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now have all writers made their files."""
        self._end_resumption(remove=True)

    def _start_resumed(
        self, trainer: Trainer, dealers: list[Dealer], epochs: list[Epoch]
    ) -> Resumption:
        self._resumption = resumption = Resumption(dealers, epochs)
        self._installed.callback(self._end_resumption, remove=False)
        self._start("predict", trainer, trainer.lightning_module)
        return resumption

    def _end_resumption(self, *, remove: bool) -> None:
        if (resumption := vars(self).pop("_resumption", None)) is not None:
            resumption.close(remove=remove)

    def _is_check(self, step: int) -> bool:
        return super()._is_check(step) or (self.resume and step % _MOST_STEPS_APART == 0)


class _Resumer:
    """Takes a prediction to the place that all its writers have reached."""

    def __init__(self, writers: list[Any], trainer: Trainer) -> None:
        self._writers, self._trainer = writers, trainer
        self._resumptions: list[Resumption] = []
        self._counts: list[int | None] = []

    def start(
        self, dealers: list[Dealer], epochs: list[Epoch], restart: Callable[[int, Cursor], Epoch]
    ) -> None:
        trainer, first = self._trainer, self._writers[0]
        # The whole world, since a sharded model's steps communicate beyond the data-parallel ranks.
        comm = get_world_context() if trainer.world_size > 1 else LOCAL
        self._resumptions = [x._start_resumed(trainer, dealers, epochs) for x in self._writers]
        call, skipped, total = first._call("predict", "resume"), 0, 0
        for index, epoch in enumerate(epochs):
            kept = [each.kept[index] for each in self._resumptions]
            place = min((each.agree(comm, call) for each in kept), key=lambda x: x.rows or x.steps)
            resumed = restart(index, place) if place.steps else epoch
            running, total = resumed.passes[0], total + (resumed.length or 0)
            finished = [place.steps] * comm.size
            with comm.preparing(call):
                own = min(each.count_own_steps(running, place) for each in kept)
            if isinstance(running, PlannedPass) and comm.size == running.plan.ranks:
                running.skip(finished := comm.handshake(call, own))
            with comm.raise_together(call):
                for each in kept:
                    each.replay(place, finished[comm.rank])
            skipped += finished[0]
        if skipped and trainer.is_global_zero:
            count = f"{skipped:,} of {total:,}" if total else f"{skipped:,}"
            folder = self._resumptions[0].folder
            trainer.lightning_module.print(
                f"Resuming after {count} batches. To start anew, delete {folder}",
                file=sys.stderr,
            )
        if skipped and keeps_predictions(trainer):
            first._warn("trainer.predict() will return only the batches that were missing")

    @contextlib.contextmanager
    def watching(self, dataloader_idx: int) -> Iterator[None]:
        self._counts = _count_by_group()
        yield
        self._note_collectives(dataloader_idx)

    @contextlib.contextmanager
    def not_watching(self, dataloader_idx: int) -> Iterator[None]:
        self._note_collectives(dataloader_idx)
        yield
        self._counts = _count_by_group()

    def _note_collectives(self, dataloader_idx: int) -> None:
        counts = _count_by_group()
        for each in self._resumptions if None in counts or counts != self._counts else ():
            each.kept[dataloader_idx].spool.communicates = True


def _count_by_group() -> list[int | None]:
    return list(map(count_collectives, process_groups()))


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
