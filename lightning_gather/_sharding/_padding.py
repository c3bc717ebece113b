"""Finds the samples that a sampler repeats only to give all ranks equally many."""

from typing import Any

import numpy as np

from lightning_gather._comm import CommContext
from lightning_gather._sharding._order import Order


def without_padding(order: Order, comm: CommContext) -> tuple[Order, Any]:
    """This rank's draw without the indices that only even out the shards. Every rank must call.

    It also gives each row's position among all ranks' rows, or None if those are not one order.
    """
    call = "the comparison of the ranks' shards"
    own = None if isinstance(order.indices, list) else order.longest_batch()
    sizes = comm.handshake(call, own)
    if None in sizes:
        return order, None
    shards = comm.all_gather(call, order.used, concat=False)
    most = max(sizes)
    places = np.concatenate([np.arange(len(x)) * comm.size + at for at, x in enumerate(shards)])
    by_place = np.argsort(places)
    distinct, firsts = np.unique(np.concatenate(shards)[by_place], return_index=True)
    is_repeat = np.ones(len(places), bool)
    is_repeat[by_place[firsts]] = False
    by_rank = np.split(is_repeat, np.cumsum([len(x) for x in shards])[:-1])
    # Padding stands at the end of a shard, and is less than a batch for each rank.
    if is_repeat.sum() >= most * comm.size or any(each[:-most].any() for each in by_rank):
        return order, None
    is_kept = ~by_rank[comm.rank]
    bounds = np.unique(np.concatenate([[0], np.cumsum(is_kept)])[np.asarray(order.bounds)])
    kept = Order(order.used[is_kept], bounds.tolist())
    if all((np.diff(x[~repeats]) > 0).all() for x, repeats in zip(shards, by_rank, strict=True)):
        return kept, np.searchsorted(distinct, kept.indices)
    return kept, np.flatnonzero(is_kept) * comm.size + comm.rank
