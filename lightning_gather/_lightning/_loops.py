"""Takes charge of the steps of Lightning's validation, test and prediction loops.

Nothing here tests for a class of Lightning, since ``pytorch_lightning`` has its own copy of each.
"""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, cast

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.nn.parallel import DistributedDataParallel

from lightning_gather._lightning._loaders import combining_mode, running_loaders
from lightning_gather._lightning._names import overridden, require, uses

uses(
    "test_loop._data_fetcher",
    "test_loop._evaluation_step",
    "_logger_connector.on_batch_start",
    "predict_loop._predict_step",
    "predict_loop._data_fetcher",
    "predict_loop._predictions",
)


class FetchedBatch(NamedTuple):
    batch: Any
    batch_idx: int
    dataloader_idx: int


def group_timeout(strategy: object) -> timedelta | None:
    return getattr(strategy, "_timeout", None)


def keeps_predictions(trainer: Trainer) -> bool:
    return trainer.predict_loop.return_predictions


class RunningLoop:
    """The validation, test or prediction loop that is about to take its first step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._loop = trainer, cast(Any, trainer._active_loop)
        self.stage = "predict" if trainer.predicting else "test" if trainer.testing else "validate"
        self.loaders: list[Any] = self._loop._combined_loader.flattened
        self.limits = [steps for _, steps in running_loaders(trainer)]  # by dataloader_idx
        # None unless a step gets the batches of several loaders.
        self.combining_mode = (
            combining_mode(trainer) if len(self.limits) < len(self.loaders) else None
        )
        step_name = "validation_step" if self.stage == "validate" else f"{self.stage}_step"
        step = getattr(trainer.lightning_module, step_name)
        self.step_fetches = is_param_in_hook_signature(step, "dataloader_iter", explicit=True)

    def batches(self) -> Iterator[FetchedBatch]:
        return (FetchedBatch(*fetched) for fetched in _remainder(self._fetcher))

    @contextlib.contextmanager
    def led_by(
        self,
        batches: Iterator[FetchedBatch],
        run_step: Callable[[Callable[[], None], int, int], None],
    ) -> Iterator[None]:
        """Feed the loop ``batches``, and pass each step with its two indices to ``run_step``."""
        self._fetcher = self._loop._data_fetcher
        self._loop._data_fetcher = _Fetcher(self._fetcher, batches)
        name = "_predict_step" if self.stage == "predict" else "_evaluation_step"
        step = getattr(self._loop, name)

        def run(batch: Any, batch_idx: int, dataloader_idx: int, *args: Any) -> None:
            run_step(
                lambda: step(batch, batch_idx, dataloader_idx, *args), batch_idx, dataloader_idx
            )

        with overridden(self._loop, name, run):
            yield

    def skip_step(self, dataloader_idx: int) -> None:
        """In place of a step, tell Lightning which loader's logged values it is to collect next."""
        if self.stage != "predict":
            index = dataloader_idx if len(self.limits) > 1 else None
            self._trainer._logger_connector.on_batch_start(None, index)

    def sync_buffers(self) -> None:
        """Do now the broadcast that DDP would make in its next forward pass, if any."""
        model = self._trainer.strategy.model
        if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
            require(model, "_sync_buffers")
            model._sync_buffers()
            model.require_forward_param_sync = False

    @contextlib.contextmanager
    def predictions_dropped(self) -> Iterator[None]:
        """Keep a step out of what ``predict`` returns and a ``BasePredictionWriter`` is given."""
        records = [*self._loop._predictions, *self._loop.epoch_batch_indices]
        lengths = [len(record) for record in records]
        yield
        for record, length in zip(records, lengths, strict=True):
            del record[length:]


class _Fetcher:
    """Lightning's data fetcher in all but the steps that it gives."""

    def __init__(self, fetcher: Any, steps: Iterator[FetchedBatch]) -> None:
        self._fetcher, self._steps = fetcher, steps

    def __next__(self) -> FetchedBatch:
        return next(self._steps)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_fetcher"), name)


def _remainder(fetcher: Any) -> Iterator[Any]:
    """A ``for`` over the fetcher itself would start its loaders again."""
    return iter(lambda: next(fetcher, None), None)
