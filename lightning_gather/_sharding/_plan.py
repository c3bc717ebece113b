"""An order and a way to deal it. All ranks work out all shares, so they need not communicate."""

import dataclasses
import functools

import numpy as np

from lightning_gather._sharding._order import Order
from lightning_gather._sharding._step import Share, Step


def split(rows: int, ranks: int, most: int | None = None) -> list[int]:
    """Each rank's rows of one batch. With ``most`` rows a rank, single rows are avoided.

    >>> split(4, 3), split(4, 3, most=4), split(4, 3, most=2), split(3, 3, most=2)
    ([2, 1, 1], [2, 2, 0], [2, 2, 0], [2, 1, 0])
    """
    active = ranks if most is None else min(ranks, max(-(-rows // most), rows // 2, 1))
    fewest, longer = divmod(rows, active)
    return [fewest + 1] * longer + [fewest] * (active - longer) + [0] * (ranks - active)


@dataclasses.dataclass(frozen=True)
class EpochPlan:
    """``splits`` gives each rank a part of one batch. Otherwise each takes a whole one, in turn.

    Seven rows on two ranks, in batches of ``[0, 1, 2, 3], [4, 5, 6]``, are split into the steps
    ``[0, 1] | [2, 3]`` and ``[4, 5] | [6]``.
    """

    order: Order
    ranks: int
    splits: bool
    is_batched: bool = True  # otherwise each index is a ready-made batch
    full_rows: int | None = None  # a batch with fewer rows may go to fewer ranks
    first_step: int = 0  # of an epoch that resumes, and the batch at which it does
    first_batch: int = 0

    def __len__(self) -> int:
        return self.first_step + -(-(len(self.order) - self.first_batch) // self._batches_a_step)

    def batches_before(self, step: int) -> int:
        taken = self.first_batch + (step - self.first_step) * self._batches_a_step
        return min(taken, len(self.order))

    def step(self, index: int, rank: int) -> Step:
        """An idle rank's share is that of rank 0, which is never idle."""
        start, rows = self._rows(index)
        is_idle = not rows[rank]
        rank = 0 if is_idle else rank
        start += sum(rows[:rank])
        positions = range(start, start + rows[rank])
        indices = self.order.take(positions)
        if self.is_batched:
            share, counts = Share(indices, len(indices), positions), rows
        else:
            share, counts = Share(indices[0], item=start), [None if x else 0 for x in rows]  # type: ignore[misc]
        return Step(
            index,
            share,
            counts,
            is_stand_in=is_idle,
            is_last=index + 1 == len(self),
            is_split=self.splits,
            first_uneven=self.first_uneven,
            rows_after=self.order.bounds[self.batches_before(index + 1)],
        )

    @functools.cached_property
    def first_uneven(self) -> int | None:
        """The first step in which the ranks' numbers of rows differ."""
        sizes = np.diff(self.order.bounds)[self.first_batch :]
        if self.splits:
            is_uneven = (sizes % self.ranks > 0) | (
                sizes < min(self.full_rows or 0, 2 * self.ranks)
            )
        else:
            sizes = np.pad(sizes, (0, -len(sizes) % self.ranks)).reshape(-1, self.ranks)
            is_uneven = (sizes != sizes[:, :1]).any(1)
        candidates = (self.first_step + int(at) for at in np.flatnonzero(is_uneven))
        return next((step for step in candidates if len(set(self.rows(step))) > 1), None)

    def rows(self, index: int) -> list[int]:
        return self._rows(index)[1]

    @property
    def _batches_a_step(self) -> int:
        return 1 if self.splits else self.ranks

    def _rows(self, index: int) -> tuple[int, list[int]]:
        """Where the step begins in the order, and each rank's rows."""
        first = self.batches_before(index)
        bounds = self.order.bounds[first : first + self._batches_a_step + 1]
        sizes = [end - start for start, end in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007
        if not self.splits:
            return bounds[0], sizes + [0] * (self.ranks - len(sizes))
        is_short = self.full_rows is not None and sizes[0] < self.full_rows
        most = -(-(self.full_rows or 0) // self.ranks) if is_short else None
        return bounds[0], split(sizes[0], self.ranks, most)
