"""Leads the ranks through their loaders together, also where their numbers of steps differ."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from lightning_gather._comm import CommContext
from lightning_gather._errors import GatherMismatchError
from lightning_gather._lightning import FetchedBatch

_END = "the end of dataloader"
_ADVICE = (
    " Here a step or one of its hooks communicates, but some ranks have no batch left for it. Give "
    "every rank the same number of batches (the strategy does so for a map-style dataset), or move "
    "the call to the end of the epoch. In prediction, gather in predict_step, not in "
    "on_predict_batch_end."
)


class StepSynchronizer:
    """A rank that finishes a loader waits in a named call.

    Any call of this package in a longer rank's step meets that one, which is an error on all ranks
    instead of a hang. Steps that do not communicate cost nothing, and need not be equal.
    """

    def __init__(
        self,
        comm: CommContext,
        stand_in: Callable[[], AbstractContextManager[None]],
        is_model_sharded: bool,
    ) -> None:
        self._comm, self._stand_in, self._is_model_sharded = comm, stand_in, is_model_sharded
        self._may_be_uneven = False

    def pace(
        self, steps: Iterator[FetchedBatch], real_steps: Sequence[int | None]
    ) -> Generator[FetchedBatch, None, None]:
        """Hand on ``steps``, given ``count_real_steps`` of each loader."""
        step = next(steps, None)
        for index, real in enumerate(real_steps):
            if real is None:
                own = step if step is not None and step.dataloader_idx == index else None
                borrowed = self._borrow_first_step(own, index)
                self._may_be_uneven = True
                if borrowed is not None:
                    yield from self._take(borrowed, is_stand_in=True)
            while step is not None and step.dataloader_idx == index:
                yield from self._take(step, real is not None and step.batch_idx >= real)
                step = next(steps, None)
            self._may_be_uneven = False
            self._comm.handshake(f"{_END} {index}")

    def announce(self, call: str) -> None:
        """Make sure that all ranks are still stepping, before a collective that cannot tell."""
        if self._may_be_uneven:
            self._comm.handshake(call)

    def _take(self, step: FetchedBatch, is_stand_in: bool) -> Iterator[FetchedBatch]:
        if self._is_model_sharded:
            self.announce("the forward pass of a sharded model")
        if is_stand_in:
            with self._stand_in():
                yield step
        else:
            yield step

    def _borrow_first_step(self, own: FetchedBatch | None, index: int) -> FetchedBatch | None:
        """Another rank's batch, for a rank that has none.

        Only a step tells a rank which keys are logged, and DDP syncs its buffers in the first.
        """
        call = f"the start of dataloader {index}"
        has_batch = self._comm.handshake(call, own is not None)
        if all(has_batch) or not any(has_batch):
            return None
        lender = has_batch.index(True)
        lent: Any = own.batch if own is not None and self._comm.rank == lender else None
        batch = self._comm.all_gather(call, lent, concat=False, allow_pickle=True, root="batch")[
            lender
        ]
        return FetchedBatch(batch, 0, index) if own is None else None


def add_advice(error: BaseException) -> None:
    """Say what to do, if ``error`` comes from a rank that ran out of batches."""
    if isinstance(error, GatherMismatchError) and any(
        call.startswith(_END) for call in error.calls
    ):
        error.args = (str(error) + _ADVICE,)
