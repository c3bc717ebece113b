"""Evaluation shards with no repeated sample and the same number of steps on every rank."""

from typing import Any

from lightning_gather._loaders import Shard, cut, find_shard, with_batch_sizes


def equal_step_sizes(shard: Shard) -> list[int] | None:
    """This rank's batch sizes, or None on every rank if some rank would need an empty batch."""
    fewest, longer_ranks = divmod(shard.samples, shard.ranks)
    if shard.drop_last:
        return [shard.batch_size] * (fewest // shard.batch_size)
    if longer_ranks and (fewest == 0 or shard.batch_size == 1):
        return None
    sizes = cut(fewest + (shard.rank < longer_ranks), shard.batch_size)
    if shard.rank >= longer_ranks > 0 and fewest % shard.batch_size == 0:
        # The longer ranks take one more step for their one more sample.
        last = sizes.pop()
        sizes += [last - last // 2, last // 2]
    return sizes


def shard_exactly(loader: Any) -> tuple[Any, str | None]:
    """The exact version of a distributed loader; or the loader itself, and why it is not exact."""
    shard = find_shard(loader)
    if shard is None:
        return loader, (
            "it is a stream, has no distributed sampler, or makes its own batches, so its samples "
            "may be repeated and its steps may differ between ranks. Use a DataLoader with a "
            "batch_size, or else give each sample an id (id_key, id_state)"
        )
    sizes = equal_step_sizes(shard)
    if sizes is not None:
        return with_batch_sizes(loader, sizes), None
    fix = "a batch size of at least 2" if shard.samples >= shard.ranks else "fewer ranks"
    return loader, (
        f"{shard.samples} samples in batches of {shard.batch_size} cannot fill equal steps on "
        f"{shard.ranks} ranks, so it is sharded as Lightning does. Use {fix}"
    )
