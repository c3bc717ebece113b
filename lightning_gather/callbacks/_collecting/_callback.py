"""What both callbacks do until an epoch ends: follow the loaders, collect, and share failures."""

import abc
import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_gather._comm import LOCAL, CommContext, current_step, get_context
from lightning_gather._lightning import (
    check_names,
    empty_ranks_kept_in_step,
    is_dealt,
    running_loaders,
)
from lightning_gather._sharding import running_step
from lightning_gather.callbacks._collecting._collector import Collector, Selection
from lightning_gather.callbacks._collecting._stock_steps import StockSteps

_Collector = TypeVar("_Collector", bound=Collector)
_SHUFFLED_APART = (
    "each rank shuffles the loader in its own way, so some samples will be missing and others "
    "repeated. Turn shuffling off, seed all ranks alike, or use GatherDDPStrategy"
)
_DROPPED_BATCHES = (
    "a loader gave fewer batches than its sampler, so the outputs may be out of order and hold "
    "repeated samples. Return an id for each sample and pass id_key"
)


class _Epoch(NamedTuple):
    comm: CommContext
    collectors: Sequence[Any]  # by loader
    stock: list[StockSteps]  # by loader, unless the steps tell of themselves
    sure_steps: list[int]  # of those loaders, how many every rank is sure to take
    due_steps: list[int]  # by loader, this rank's fewest steps if the order is to be trusted


def _hook(method: Callable[..., None], stage: str) -> Any:
    """One of Lightning's hooks, which are the same for every stage but for their names."""

    def hook(self: "CollectingCallback[Any]", *args: Any, **kwargs: Any) -> None:
        if stage in self.stages:
            method(self, stage, *args, **kwargs)

    return hook


class CollectingCallback(Callback, abc.ABC, Generic[_Collector]):
    """Between an epoch's start and end, it communicates only at steps that every rank reaches."""

    handles_stand_ins = True  # so the strategy lets these hooks run in a stand-in step

    def __init__(
        self, stages: Sequence[str], keys: str | Sequence[str] | None, id_key: str | None
    ) -> None:
        self.stages = tuple(stages)
        self.keys = None if keys is None else (keys,) if isinstance(keys, str) else tuple(keys)
        if self.keys == ():
            raise ValueError("keys must name at least one entry; pass None to keep them all.")
        self.id_key = id_key
        self._epochs: dict[str, _Epoch] = {}
        self._warned: set[str] = set()
        self._installed = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is made during a run has no part in it."""
        return vars(self) | {"_epochs": {}, "_installed": contextlib.ExitStack()}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_names(trainer, "callbacks")
        self._installed.enter_context(empty_ranks_kept_in_step(trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._installed.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._installed.close()
        for stage in list(self._epochs):
            self._close(stage)

    @abc.abstractmethod
    def _open(
        self, stage: str, trainer: Trainer, comm: CommContext, selections: list[Selection]
    ) -> Sequence[_Collector]:
        """An epoch starts: make a collector for each selection. Every rank raises any error."""

    @abc.abstractmethod
    def _deliver(
        self, stage: str, trainer: Trainer, comm: CommContext, collectors: Sequence[_Collector]
    ) -> None:
        """The epoch is over. Every rank calls this."""

    def _start(self, stage: str, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(stage)
        comm, loaders = context_of(trainer), running_loaders(trainer)
        stock = [] if is_dealt(trainer) else [StockSteps(*each, comm) for each in loaders]
        call = self._call(stage, f"start of {len(loaders)} loaders")
        with comm.preparing(call):
            selections = [Selection(self.keys, self.id_key)] * len(loaders)
            collectors = self._open(stage, trainer, comm, selections)
        # Under DDP all ranks take the first training step.
        own_steps = [max(each.sure_steps, stage == "train") for each in stock]
        draws = [each.draws for each in stock]
        steps_by_rank, draws_by_rank = zip(*comm.handshake(call, [own_steps, draws]), strict=True)
        sure_steps = [min(steps) for steps in zip(*steps_by_rank, strict=True)]
        due_steps = [each.due_steps for each in stock] or [0] * len(loaders)
        self._epochs[stage] = _Epoch(comm, collectors, stock, sure_steps, due_steps)
        if stage != "train" and comm.rank == 0 and any(each != draws for each in draws_by_rank):
            self._warn(_SHUFFLED_APART)

    def _collect(
        self,
        stage: str,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if stage not in self._epochs:
            self._start(stage, trainer, pl_module)
        comm, collectors, stock, sure_steps, due_steps = self._epochs[stage]
        collector: Collector = collectors[dataloader_idx]
        had_failed, step = collector.failure is not None, None if stock else running_step()
        if step is None:
            # In a resumed training epoch, Lightning starts the loader anew.
            batch_idx = collector.steps if stage == "train" else batch_idx
            collector.add(outputs, batch, batch_idx, stock[dataloader_idx].share(batch_idx))
            taken, meets = collector.steps, collector.steps <= sure_steps[dataloader_idx]
        else:
            if not current_step().is_stand_in:
                collector.add(outputs, batch, step.index, step.share)
            taken, meets = step.index + 1, stage == "train" or not step.has_idle
            due_steps[dataloader_idx] = step.due_steps
        is_due = meets and self._is_check(taken)
        if collector.failure is not None and not had_failed and not is_due:
            if comm.size > 1:
                self._warn(f"an error will be raised once all ranks meet: {collector.failure}")
            # A fault in the very first output, such as a wrong key, strikes every rank that has
            # a batch. The others learn of it in their next call, whichever that is.
            is_alone = not (sure_steps[dataloader_idx] if stock else meets)
            is_due = comm.size == 1 or (is_alone and not collector.kept_steps)
        if is_due:
            collector.compare(comm, self._call(stage, f"a step of loader {dataloader_idx}"))

    def _is_check(self, step: int) -> bool:
        """Steps 1, 2, 4, 8, ...: few waits, and a late fault at most doubles the lost time."""
        return step.bit_count() == 1

    def _finish(self, stage: str, trainer: Trainer, pl_module: LightningModule) -> None:
        if stage not in self._epochs:  # training resumed at the very end of an epoch
            return
        comm, collectors, *_, due_steps = self._epochs[stage]
        needs_order = stage != "train" and comm.size > 1 and self.id_key is None
        if needs_order and any(
            each.steps < due for each, due in zip(collectors, due_steps, strict=True)
        ):
            self._warn(_DROPPED_BATCHES)
        try:
            self._deliver(stage, trainer, comm, collectors)
        finally:
            self._close(stage)

    def _close(self, stage: str) -> None:
        if epoch := self._epochs.pop(stage, None):
            for collector in epoch.collectors:
                collector.close()

    def _call(self, stage: str, moment: str) -> str:
        return f"{type(self).__name__}({stage}, {moment})"

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{type(self).__name__}: {message.rstrip('.')}.", stacklevel=1)

    # No on_train_epoch_start: after a resume, Lightning may skip it, or call it with no step left.
    on_train_batch_end = _hook(_collect, "train")
    on_train_epoch_end = _hook(_finish, "train")
    on_validation_epoch_start = _hook(_start, "validate")
    on_validation_batch_end = _hook(_collect, "validate")
    on_validation_epoch_end = _hook(_finish, "validate")
    on_test_epoch_start = _hook(_start, "test")
    on_test_batch_end = _hook(_collect, "test")
    on_test_epoch_end = _hook(_finish, "test")
    on_predict_epoch_start = _hook(_start, "predict")
    on_predict_batch_end = _hook(_collect, "predict")
    on_predict_epoch_end = _hook(_finish, "predict")


def context_of(trainer: Trainer) -> CommContext:
    if trainer.world_size == 1:  # the process group of an earlier Trainer may still be alive
        return LOCAL
    if (comm := get_context()) is LOCAL:
        raise RuntimeError(
            f"The Trainer has {trainer.world_size} ranks, but {type(trainer.strategy).__name__} "
            "made no process group, so their outputs cannot be gathered."
        )
    return comm
