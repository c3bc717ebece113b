"""The callback that gathers what the steps return."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_gather._loaders import Shard, find_shard
from lightning_gather.callbacks._collector import SHAPE_HINT, Collector
from lightning_gather.callbacks._ordering import put_in_order
from lightning_gather.collectives._agreement import agree
from lightning_gather.collectives._exchange import Options, exchange
from lightning_gather.collectives._routing import ALONE, Route, find_route

_LOADERS_OF = {
    "train": "train_dataloader",
    "validate": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}


def _hook(method: Callable[..., None], stage: str) -> Any:
    """One of Lightning's hooks, which are the same for every stage but for their names."""

    def hook(self: "GatherOutputs", *args: Any, **kwargs: Any) -> None:
        if stage in self.stages:
            method(self, stage, *args, **kwargs)

    return hook


class GatherOutputs(Callback):
    """Gathers what the steps return: once per sample, in one process's order, on the CPU.

    It works with any strategy and an unchanged dataset. A value with no rows, such as a loss, is
    kept once per batch. Read the outputs with :meth:`result`, or give your LightningModule the hook
    ``on_outputs_gathered(self, outputs, stage, dataloader_idx)``. The hook runs on every rank at
    the end of the epoch, in the sanity check too, and may log wherever Lightning allows it.

    Args:
        stages: Any of ``"train"``, ``"validate"``, ``"test"`` and ``"predict"``.
        keys: Keep only these entries of the dict that a step returns.
        id_key: An entry with an id for each sample. The outputs are then sorted by it, with the
            first row of each id, whatever the loader.
        dst: The one global rank that gets the outputs, the others getting None. By default, all.
    """

    def __init__(
        self,
        stages: str | Sequence[str] = ("validate", "test", "predict"),
        *,
        keys: str | Sequence[str] | None = None,
        id_key: str | None = None,
        dst: int | None = None,
    ) -> None:
        self.stages = (stages,) if isinstance(stages, str) else tuple(stages)
        if not self.stages or not set(self.stages) <= set(_LOADERS_OF):
            raise ValueError(f"stages must be among {list(_LOADERS_OF)}, but got {stages!r}.")
        self.keys = (keys,) if isinstance(keys, str) else keys
        self.id_key = id_key
        self.dst = dst
        self._collectors: dict[str, list[Collector]] = {}
        self._results: dict[str, list[Any]] = {}
        self._warned: set[str] = set()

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
        self._collectors.clear()  # of an epoch that an exception cut short

    def _start(self, stage: str, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collectors.pop(stage, None)
        if not trainer.sanity_checking:
            self._results.pop(stage, None)

    def _collect(
        self,
        stage: str,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        is_first = stage not in self._collectors
        if is_first:
            # Lightning gives no index where one batch combines several loaders.
            self._open(stage, trainer, is_combined=dataloader_idx is None)
        collector = self._collectors[stage][dataloader_idx or 0]
        collector.add(outputs)
        if is_first:  # a wrong key stops all ranks now, not after the epoch
            agree(_route(trainer), self._call(stage, "first batch"), failure=collector.failure)

    def _finish(self, stage: str, trainer: Trainer, pl_module: LightningModule) -> None:
        route = _route(trainer)
        if stage not in self._collectors:  # this rank had no batch
            self._open(stage, trainer, is_combined=False)
            agree(route, self._call(stage, "first batch"))
        if stage == "train":
            # The progress bar syncs logged values on rank 0 alone. Sync them on all ranks first.
            _ = trainer.callback_metrics
        results = [
            self._gather(route, self._call(stage, f"end of loader {index}"), collector)
            for index, collector in enumerate(self._collectors.pop(stage))
        ]
        if not trainer.sanity_checking:
            self._results[stage] = results
        if hook := getattr(pl_module, "on_outputs_gathered", None):
            for dataloader_idx, outputs in enumerate(results):
                hook(outputs, stage, dataloader_idx)

    def _open(self, stage: str, trainer: Trainer, is_combined: bool) -> None:
        loaders = CombinedLoader(getattr(trainer, _LOADERS_OF[stage])).flattened
        shards: list[Shard | None] = [
            find_shard(loader) if getattr(loader, "in_order", True) else None for loader in loaders
        ]
        if is_combined and len(shards) > 1:
            shards = [None]
        self._collectors[stage] = [Collector(shard, self.keys, self.id_key) for shard in shards]

    def _gather(self, route: Route, call: str, collector: Collector) -> Any:
        if self.dst is not None and self.dst not in route.ranks:
            return None  # another tensor-parallel replica delivers
        produce = functools.partial(collector.hand_over, type(self).__name__)
        with torch.inference_mode(False):  # so that the outputs are ordinary tensors
            gathered = exchange(route, call, produce, Options(dst=self.dst, shape_hint=SHAPE_HINT))
            if gathered is None:
                return None
            outputs, doubt = put_in_order(gathered, route.size)
        if doubt and doubt not in self._warned and (self.dst is not None or route.rank == 0):
            self._warned.add(doubt)
            warnings.warn(f"{type(self).__name__}: {doubt}.", stacklevel=1)
        return outputs

    def _call(self, stage: str, moment: str) -> str:
        return f"{type(self).__name__}({stage}, {moment}, dst={self.dst})"

    on_train_epoch_start = _hook(_start, "train")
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


def _route(trainer: Trainer) -> Route:
    # A one-device Trainer may run on a rank whose process group is still alive from an earlier one.
    return find_route() if trainer.world_size > 1 else ALONE
