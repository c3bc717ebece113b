"""This rank's shares of a map-style loader. Nothing here communicates, or holds a process group."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gather._sharding._checksums import checksum
from lightning_gather._sharding._global_batches import set_epoch_within
from lightning_gather._sharding._order import Order
from lightning_gather._sharding._plan import EpochPlan
from lightning_gather._sharding._sampling import Sampling
from lightning_gather._sharding._step import Share


class Shares:
    """The dealer keeps it up to date, so that one rank alone may read the loader that is shown."""

    def __init__(self, sampling: Sampling, rank: int, ranks: int) -> None:
        self.sampling, self._rank, self._all_ranks = sampling, rank, ranks
        self.is_own = sampling.is_own  # each rank takes its whole draw
        self.seed = self._epoch = 0
        self.plan: EpochPlan | None = None  # of the running epoch
        self.leading: Iterator[Any] | None = None  # what the loader reads next, in place of those

    @property
    def ranks(self) -> int:
        """Those that share the draw."""
        return 1 if self.is_own else self._all_ranks

    @property
    def rank(self) -> int:
        return 0 if self.is_own else self._rank

    @property
    def epoch(self) -> int:
        own = self.sampling.own_epoch()
        return self._epoch if own is None else own

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self.plan = epoch, self.plan if epoch == self._epoch else None
        set_epoch_within(self.sampling.source, epoch)

    def make_plan(self, order: Order, is_combined: bool = False) -> EpochPlan:
        sampling = self.sampling
        full_rows = order.longest_batch() if sampling.is_global else sampling.batch_rows(self.ranks)
        full_rows = None if is_combined else full_rows
        return EpochPlan(order, self.ranks, sampling.splits, sampling.is_batched, full_rows)

    def batches(self) -> Iterator[Any]:
        sampling, plan = self.sampling, self.plan
        if self.leading is not None:
            leading, self.leading = self.leading, None
            return leading
        if sampling.is_lazy:
            shares = self.deal_lazily(self.draw_lazily(), 0, lambda: self.is_own)
            return (share.indices for share, _ in shares)
        if plan is None or sampling.draws_all_rows:
            order = sampling.draw(self.seed, self.epoch, sampling.batch_rows(self.ranks))
            plan = self.make_plan(order)
        # The user's loop may communicate, so every rank gets every batch: a repeat if need be.
        plan = dataclasses.replace(plan, full_rows=None)
        return (plan.step(at, self.rank).share.indices for at in range(plan.first_step, len(plan)))

    def count_steps(self) -> int | None:
        if self.plan is not None and not self.sampling.draws_all_rows:
            return len(self.plan)
        return self.sampling.count_steps(self.ranks, self.seed)

    def count_rows(self) -> int | None:
        """As a ``DistributedSampler`` counts, so alike on all ranks."""
        rows = self.sampling.count_rows()
        return rows and -(-rows // self.ranks)

    def draw_lazily(self) -> Iterator[list[Any]]:
        return self.sampling.draw_lazily(self.seed, self.epoch, self._all_ranks)

    def deal_lazily(
        self, turns: Iterator[list[Any]], used: int, is_own: Callable[[], bool]
    ) -> Iterator[tuple[Share, int | None]]:
        """This rank's batches after the first ``used`` of all, each with its turn's checksum."""
        drops = self.sampling.is_plain and self.sampling.source.drop_last
        remaining = itertools.islice(self._numbered(turns), used, None)
        while turn := list(itertools.islice(remaining, self._all_ranks)):
            if is_own():
                yield from ((share, None) for share in turn)
            elif self._rank < len(turn) and not (drops and len(turn) < self._all_ranks):
                yield turn[self._rank], checksum([share.indices for share in turn])

    def _numbered(self, turns: Iterator[list[Any]]) -> Iterator[Share]:
        row = 0
        for batch in itertools.chain.from_iterable(turns):
            if self.sampling.is_batched:
                yield Share(batch, len(batch), range(row, row + len(batch)))
            else:
                yield Share(batch, item=row)
            row += len(batch) if self.sampling.is_batched else 1
