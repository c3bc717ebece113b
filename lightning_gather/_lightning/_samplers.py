"""Tells what a sampler does by trying a copy of it, so that any subclass is recognised."""

import copy
import itertools
import random
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_gather._draws import seeded

_TRIAL_BATCHES = 32


def wrapped_sampler(sampler: object) -> Any:
    """The user's sampler inside Lightning's distributed wrapper, or None if this is no wrapper."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


def is_striding(sampler: object) -> bool:
    """Whether rank r takes positions r, r + W, ... of one order. All ranks answer alike."""
    if not isinstance(sampler, DistributedSampler):
        return False
    if (
        type(sampler).__iter__ is DistributedSampler.__iter__
        or wrapped_sampler(sampler) is not None
    ):
        return True
    ranks = sampler.num_replicas
    try:
        samples = len(sampler.dataset)  # type: ignore[arg-type]
        whole = _draw(sampler, rank=0, num_replicas=1, num_samples=samples, total_size=samples)
        own = whole[: sampler.total_size]
        counts = {rank: len(range(rank, sampler.total_size, ranks)) for rank in (0, ranks - 1)}
        return len(whole) == samples and all(
            _draw(sampler, rank=rank, num_samples=count)[: len(own[rank::ranks])]
            == own[rank::ranks]
            for rank, count in counts.items()
        )
    except Exception:  # it keeps more state than a DistributedSampler, so it cannot be tried
        return False


def is_plain_batching(batches: object) -> bool:
    """Whether a batch sampler only cuts its sampler's order into batches of ``batch_size``."""
    if not isinstance(batches, BatchSampler):
        return False
    if type(batches).__iter__ is BatchSampler.__iter__:
        return True
    try:
        sampler: Any = batches.sampler
        indices = range(len(getattr(sampler, "dataset", sampler)))
        order = random.Random(0).choices(indices, k=_TRIAL_BATCHES * batches.batch_size + 1)
        expected = list(BatchSampler(order, batches.batch_size, batches.drop_last))
        trial = copy.copy(batches)
        trial.sampler = order
        with seeded(0):
            return list(itertools.islice(trial, len(expected) + 1)) == expected
    except Exception:  # it asks more of its sampler than an order
        return False


def _draw(sampler: DistributedSampler[Any], **changes: int) -> list[Any]:
    trial = copy.copy(sampler)
    vars(trial).update(changes)
    with seeded(0):
        return list(itertools.islice(trial, trial.total_size + 1))  # it may be endless
