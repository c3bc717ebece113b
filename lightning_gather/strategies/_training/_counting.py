"""Counts the rows that a training step's loss is a mean over."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningModule

from lightning_gather._lightning import overridden
from lightning_gather.strategies._training._batches import possible_rows

_HOW_TO_STATE = "Call self.trainer.strategy.set_batch_size(rows) in training_step"


class RowCounter:
    """The step's own word comes first, and then the first dimension of its batch's tensors.

    Where those differ, the loader's count decides if it is among them, or else the ``batch_size``
    that the step gives to ``self.log``.
    """

    def __init__(self, module: LightningModule, warn: Callable[[str], None]) -> None:
        self._module, self._warn = module, warn
        self.samples: int | None = None  # that the loader put into this step's batch
        self._stated: int | None = None
        self._possible: list[int] = []
        self._logged: set[int] = set()

    def state(self, rows: int) -> None:
        self._stated = rows

    def watching(self, batch: Any) -> contextlib.AbstractContextManager[None]:
        """Enter this around ``training_step``."""
        self._stated, self._possible, self._logged = None, possible_rows(batch), set()
        return self._noting_logs() if self._clear_count() is None else contextlib.nullcontext()

    def count(self) -> int:
        if self._stated is not None:
            return self._stated
        if (rows := self._clear_count()) is not None:
            return rows
        if len(self._logged) == 1:
            return min(self._logged)
        if not self._possible:
            raise ValueError(
                "exact_train weighs each rank's loss by its rows, but finds no tensor in the batch "
                f"to count. {_HOW_TO_STATE}."
            )
        self._warn(
            "takes the first tensor of a training batch for its number of rows, as self.log does, "
            f"but other tensors or the loader's batch size disagree. {_HOW_TO_STATE}"
        )
        return self._possible[0]

    def _clear_count(self) -> int | None:
        if self.samples is not None:
            return self.samples if self.samples in self._possible or not self._possible else None
        return self._possible[0] if len(self._possible) == 1 else None

    @contextlib.contextmanager
    def _noting_logs(self) -> Iterator[None]:
        log = self._module.log

        def note_and_log(*args: Any, **kwargs: Any) -> None:
            if kwargs.get("batch_size") is not None:
                self._logged.add(int(kwargs["batch_size"]))
            log(*args, **kwargs)

        with overridden(self._module, "log", note_and_log):
            yield


def check_rows(rows: Any) -> int:
    try:
        if (count := operator.index(rows)) >= 0:
            return count
    except TypeError:
        raise TypeError(f"rows must be an integer, but got {rows!r}.") from None
    raise ValueError(f"rows must be 0 or more, but got {count}.")
