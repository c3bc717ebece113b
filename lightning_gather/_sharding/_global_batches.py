"""A batch sampler whose batches are those of all ranks together."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, Sampler

from lightning_gather._comm import CommContext, get_context
from lightning_gather._sharding._objects import broadcast_object
from lightning_gather._sharding._order import Order, draw_batches, length_of
from lightning_gather._sharding._plan import EpochPlan
from lightning_gather._sharding._seeding import global_seed, seeded


class GlobalBatches(Sampler[list[Any]]):
    """The workings of ``GlobalBatchSampler``, for a loop in which no dealer reads it."""

    def __init__(self, batch_sampler: Iterable[Iterable[Any]]) -> None:
        self._batch_sampler, self._epoch = batch_sampler, 0
        self._seed: int | None = None  # by default that of seed_everything
        self._order: Order | None = None
        self._drawn_with: int | None = None
        self._is_agreed = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order, and tell the wrapped sampler if it has this method too."""
        self._epoch = epoch
        set_epoch_within(self._batch_sampler, epoch)

    def __len__(self) -> int:
        """This epoch's number of batches, even where the wrapped sampler only estimates it."""
        batches = self._batch_sampler
        if type(batches) is BatchSampler and (length := length_of(batches)) is not None:
            return length
        return len(self._draw())

    def __iter__(self) -> Iterator[list[Any]]:
        comm = get_context()
        plan = self._plan(comm)
        for step in (plan.step(index, comm.rank) for index in range(len(plan))):
            yield [] if step.is_stand_in else step.share.indices

    def _draw(self, anew: bool = False) -> Order:
        seed = (global_seed(0) if self._seed is None else self._seed) + self._epoch
        is_spent = isinstance(self._batch_sampler, Iterator)  # it would be empty a second time
        if self._order is None or (not is_spent and (anew or self._drawn_with != seed)):
            with seeded(seed):
                self._order = draw_batches(self._batch_sampler)
            self._drawn_with, self._is_agreed = seed, False
        return self._order

    def _plan(self, comm: CommContext) -> EpochPlan:
        """Every rank must make the first call of an epoch."""
        call = "GlobalBatchSampler"
        with comm.preparing(call):
            order = self._draw()
        if not self._is_agreed and len(set(comm.handshake(call, order.checksum()))) > 1:
            order = self._order = broadcast_object(comm, call, order)
        self._is_agreed = True
        return EpochPlan(order, comm.size, splits=True)


def stock_plan(batches: GlobalBatches, comm: CommContext) -> EpochPlan:
    """The shares that it yields by itself. Every rank must call this."""
    return batches._plan(comm)


def set_epoch_within(batch_sampler: Any, epoch: int) -> None:
    """Tell a batch sampler and its sampler, if they want to know."""
    inner: Any = getattr(batch_sampler, "sampler", None)
    for sampler in {id(each): each for each in (batch_sampler, inner)}.values():
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)
