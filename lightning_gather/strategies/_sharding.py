"""Evaluation shards with no repeated sample and the same number of steps on every rank."""

from typing import Any

from lightning_gather._loaders import Shard, cut, find_shard, find_unbatched_shard, with_batch_sizes


def equal_step_sizes(shard: Shard) -> list[int]:
    """This rank's batch sizes. Where its samples cannot fill them, the last is a stand-in."""
    fewest, longer_ranks = divmod(shard.samples, shard.ranks)
    if _needs_stand_ins(shard):
        return [1] * (fewest + 1)
    if shard.drop_last:
        return [shard.batch_size] * (fewest // shard.batch_size)
    sizes = cut(fewest + (shard.rank < longer_ranks), shard.batch_size)
    if shard.rank >= longer_ranks > 0 and fewest % shard.batch_size == 0:
        # The longer ranks take one more step for their one more sample. Keeping back just one
        # sample for it means that a batch limit still gives the start of the dataset, with no gap.
        sizes[-1:] = sizes[-1] - 1, 1
    return sizes


def shard_exactly(loader: Any) -> Any:
    """The exact version of a distributed loader, or the loader itself if it has no shard."""
    shard = find_shard(loader)
    if shard is None:
        return loader
    exact = with_batch_sizes(loader, equal_step_sizes(shard))
    if _needs_stand_ins(shard):
        exact.in_order = True  # a stand-in is known by its place
    return exact


def count_real_steps(loader: Any) -> int | None:
    """The steps before this rank's stand-in, if any. None where ranks' steps may differ."""
    shard = find_shard(loader) or find_unbatched_shard(loader)
    if shard is None or (shard.is_unbatched and loader.sampler.total_size % shard.ranks):
        return None
    return min(len(shard.batch_sizes), len(range(shard.rank, shard.samples, shard.ranks)))


def _needs_stand_ins(shard: Shard) -> bool:
    """Whether some rank has no batch to split for the last step. All ranks answer alike."""
    has_no_batch = shard.samples < shard.ranks and not shard.drop_last
    return shard.samples % shard.ranks > 0 and (shard.batch_size == 1 or has_no_batch)
