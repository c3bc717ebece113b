"""Keeps an earlier batch, on which a rank stands in when its batch or its loss is None."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from lightning_gather._comm import CommContext
from lightning_gather._lightning import Fetched
from lightning_gather._sharding import broadcast_object, copy_batch

_CALL = "the first training step"


class SpareBatch:
    def __init__(self, comm: CommContext) -> None:
        self.is_proven = False  # a step has given a loss on it
        self._comm = comm
        self._batch: Any = None

    def copy(self) -> Any:
        return copy_batch(self._batch)

    def in_place_of_none(self, fetched: Fetched) -> Fetched:
        """If ``collate_fn`` has given None, Lightning would skip the step on this rank alone."""
        if self._comm.size == 1 or fetched.step.rows_after is None:
            return fetched  # ranks with no common plan have already met
        if self._batch is None:  # on all ranks or on none
            has_batch = self._comm.handshake(_CALL, fetched.batch is not None)
            self._batch = _shallow_copy(fetched.batch)
            if any(has_batch) and not all(has_batch):
                lender = has_batch.index(True)
                self._batch = broadcast_object(self._comm, _CALL, self._batch, lender)
        if fetched.batch is not None or self._batch is None:
            return fetched
        return Fetched(self.copy(), dataclasses.replace(fetched.step, is_stand_in=True))

    @contextlib.contextmanager
    def renewed(self, batch: Any, has_skipped: Callable[[], bool]) -> Iterator[None]:
        """Around the step on ``batch``."""
        batch = _shallow_copy(batch)
        yield
        if batch is not None and self._comm.size > 1 and not has_skipped():
            self._batch, self.is_proven = batch, True


def _shallow_copy(batch: Any) -> Any:
    """A step may pop entries from its batch."""
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch
