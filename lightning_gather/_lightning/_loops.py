"""Takes charge of the steps of Lightning's validation, test and prediction loops.

Nothing here tests for a class of Lightning, since ``pytorch_lightning`` has its own copy of each.
"""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple, cast

from lightning.pytorch import Trainer

from lightning_gather._lightning._names import overridden, uses

uses(
    "test_loop._data_fetcher",
    "test_loop._results.update_metrics",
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
        self._loop = cast(Any, trainer._active_loop)
        combined = self._loop._combined_loader
        self.loaders: list[Any] = combined.flattened
        self.combines_loaders = combined._mode != "sequential" and len(self.loaders) > 1
        self.step_fetches = type(self._loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"

    def steps(self) -> Iterator[FetchedBatch]:
        return (FetchedBatch(*fetched) for fetched in _remainder(self._loop._data_fetcher))

    def take_steps_from(self, steps: Iterator[FetchedBatch]) -> None:
        """The loop asks for a step only once the one before is over, with all of its hooks."""
        self._loop._data_fetcher = _Fetcher(self._loop._data_fetcher, steps)

    @contextlib.contextmanager
    def logs_dropped(self) -> Iterator[None]:
        """``self.log`` registers its key and joins any collective, but accumulates nothing."""
        results = self._loop._results
        update = results.update_metrics

        def update_and_take_back(key: str, value: Any, batch_size: int) -> None:
            entry = results[key]
            earlier = entry.metric_state  # the update replaces these tensors
            update(key, value, batch_size)
            if not entry.meta.sync.should and earlier.get("cumulated_batch_size") == 0:
                return  # this rank's own mean of nothing would be NaN, which stops training early
            for name, state in earlier.items():
                # The logged value sets the dtype, which must be that of the other ranks.
                setattr(entry, name, state.to(getattr(entry, name)))

        with overridden(results, "update_metrics", update_and_take_back):
            yield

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
