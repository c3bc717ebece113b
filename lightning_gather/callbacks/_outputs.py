"""The callback that gathers what the steps return."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_gather._comm import CommContext
from lightning_gather.callbacks._collecting import CollectingCallback, MemoryCollector, Selection

_STAGES = ["train", "validate", "test", "predict"]


class GatherOutputs(CollectingCallback[MemoryCollector]):
    """Gathers what the steps return: once per sample, in one process's order, on the CPU.

    It works with any strategy and an unchanged dataset. A value with no rows, such as a loss, is
    kept once per batch. Read the outputs with ``result``, or give your LightningModule the hook
    ``on_outputs_gathered(self, outputs, stage, dataloader_idx)``. The hook runs on every rank at
    the end of the epoch, in the sanity check too, and may log wherever Lightning allows it.

    Args:
        stages: Any of ``"train"``, ``"validate"``, ``"test"`` and ``"predict"``.
        keys: Keep only these entries of the dict that a step returns.
        id_key: An entry with an id for each sample. The outputs are then sorted by it, with the
            first row of each id, whatever the loader.
        dst: The one global rank that gets the outputs, the others getting None. By default, all.
        pad_value: Join tensors and arrays whose other dimensions differ between batches, such as
            generated tokens, by padding them at the end with this value.
        allow_pickle: Let objects of any other class travel as pickles.
    """

    pad_value: float | None = None  # for a pickle of the first release
    allow_pickle = False

    def __init__(
        self,
        stages: str | Sequence[str] = ("validate", "test", "predict"),
        *,
        keys: str | Sequence[str] | None = None,
        id_key: str | None = None,
        dst: int | None = None,
        pad_value: float | None = None,
        allow_pickle: bool = False,
    ) -> None:
        super().__init__((stages,) if isinstance(stages, str) else stages, keys, id_key)
        if not self.stages or not set(self.stages) <= set(_STAGES):
            raise ValueError(f"stages must be among {_STAGES}, but got {stages!r}.")
        if not isinstance(pad_value, numbers.Real | None):
            raise TypeError(f"pad_value must be a number or None, but got {pad_value!r}.")
        self.dst, self.pad_value, self.allow_pickle = dst, pad_value, allow_pickle
        self._results: dict[str, list[Any]] = {}

    def result(self, stage: str, dataloader_idx: int = 0) -> Any:
        """The outputs of the stage's latest finished epoch, sanity check aside. None off ``dst``.

        They are held until the stage runs again. This call does not communicate.
        """
        if stage not in self.stages:
            raise ValueError(f"stage must be one of {list(self.stages)}, but got {stage!r}.")
        if stage not in self._results:
            raise RuntimeError(
                f"No {stage} epoch has finished in this process. Under a spawn or fork launcher "
                "the outputs stay in the child processes: take them in the LightningModule's "
                "on_outputs_gathered(self, outputs, stage, dataloader_idx)."
            )
        results = self._results[stage]
        if dataloader_idx not in range(len(results)):
            raise IndexError(f"dataloader_idx must be below {len(results)}, not {dataloader_idx}.")
        return results[dataloader_idx]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.dst is not None and self.dst not in range(trainer.world_size):
            raise ValueError(f"dst must be a rank below {trainer.world_size}, not {self.dst!r}.")
        super().setup(trainer, pl_module, stage)
        self._results.pop(stage, None)  # a run with no batch has no epoch that would

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The progress bar syncs logged values on rank 0 alone, which would hang any collective
        # that follows. So sync them on all ranks: first the steps' values, and then the hook's.
        _ = trainer.callback_metrics
        super().on_train_epoch_end(trainer, pl_module)
        _ = trainer.callback_metrics

    def _open(
        self, stage: str, trainer: Trainer, comm: CommContext, selections: list[Selection]
    ) -> list[MemoryCollector]:
        if not trainer.sanity_checking:
            self._results.pop(stage, None)
        options = type(self).__name__, self.pad_value, self.allow_pickle
        return [MemoryCollector(selection, *options) for selection in selections]

    def _deliver(
        self, stage: str, trainer: Trainer, comm: CommContext, collectors: Sequence[MemoryCollector]
    ) -> None:
        results = [
            self._gather(comm, self._call(stage, f"end of loader {index}"), collector)
            for index, collector in enumerate(collectors)
        ]
        if not trainer.sanity_checking:
            self._results[stage] = results
        if hook := getattr(trainer.lightning_module, "on_outputs_gathered", None):
            for dataloader_idx, outputs in enumerate(results):
                hook(outputs, stage, dataloader_idx)

    def _gather(self, comm: CommContext, call: str, collector: MemoryCollector) -> Any:
        if self.dst is not None and self.dst not in comm.ranks:
            return None  # another tensor-parallel replica delivers
        with torch.inference_mode(False):  # so that the outputs are ordinary tensors
            collector.compare(comm, call)
            gathered = collector.gather(comm, call, self.dst)
        if gathered is None:
            return None
        if self.dst is not None or comm.rank == 0:
            for warning in filter(None, [*collector.lists.warnings(), gathered.order_warning]):
                self._warn(warning)
        return gathered.outputs

    def _call(self, stage: str, moment: str) -> str:
        return super()._call(stage, f"{moment}, dst={self.dst}")
