"""Reads the journals of 0.2.0, whose records do not say where their rows stand.

That release gave rank r every W-th row, so its step k holds rows of today's step k. It cut each
rank's last three batches in a way of its own, and those are computed again.
"""

import zlib
from typing import Any

import numpy as np

from lightning_gather._sharding import EpochPlan, split

_OWN_CUTS = 3


class FirstFormat:
    def __init__(
        self, plan: EpochPlan | None, steps: int | None, is_global: bool, rank: int, ranks: int
    ) -> None:
        self._plan, self._steps, self._rank, self._ranks = plan, steps or 0, rank, ranks
        self._is_global = is_global  # a GlobalBatchSampler's parts were as they are today

    def expected(self, run: dict[str, Any], header: dict[str, Any]) -> dict[str, Any]:
        """What ``header`` would be if it described this run."""
        name, plan = "other batches (sampler, batch size or limit)", self._plan
        batches = None
        if plan is not None and self._ranks == 1:
            batches = 0
            for step in range(self._steps):
                batches = zlib.crc32(ascii(plan.step(step, 0).share.indices).encode(), batches)
        elif plan is not None and (plan.splits or not plan.is_batched):
            batches = header.get(name)  # `place` checks the size of each
        shared = {key: value for key, value in run.items() if key in header}
        return shared | {"another number of ranks": self._ranks, name: batches}

    def place(self, step: int, sizes: Any, has_ids: bool) -> tuple[Any, Any, Any] | None:
        """The record's positions, its item and its span. None if it is not to be used."""
        plan, rank, ranks = self._plan, self._rank, self._ranks
        if plan is None or step >= self._steps - (_OWN_CUTS if ranks > 1 else 0):
            return None
        start, end = (plan.order.bounds[plan.batches_before(at)] for at in (step, step + 1))
        rows = split(end - start, ranks)
        first = start + sum(rows[:rank])
        span = first, first + rows[rank], end, step
        if not plan.is_batched:
            return None, first, span
        if not has_ids and sizes and tuple(sizes) != (rows[rank],):
            return None
        positions = np.arange(*span[:2]) if self._is_global else np.arange(start + rank, end, ranks)
        return positions, None, span
