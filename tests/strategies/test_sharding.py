import itertools

import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from lightning_gather.strategies._sharding import shard_exactly


def shards(size, world, batch_size, shuffle=False, **options):
    return [
        shard_exactly(
            DataLoader(
                range(size),
                batch_size,
                sampler=DistributedSampler(range(size), world, rank, shuffle),
                collate_fn=list,
                **options,
            )
        )
        for rank in range(world)
    ]


@pytest.mark.parametrize("world", [2, 3, 4, 7])
def test_each_sample_once_in_equal_steps(world):
    for size, batch_size, shuffle in itertools.product(range(40), range(1, 7), [False, True]):
        loaders, obstacles = zip(*shards(size, world, batch_size, shuffle), strict=True)
        if size % world and (size < world or batch_size == 1):
            assert all(obstacles)
            continue
        assert not any(obstacles)
        by_rank = [list(loader) for loader in loaders]
        steps = -(-size // (world * batch_size))
        assert {*map(len, by_rank), *map(len, loaders)} == {steps}
        assert all(0 < len(batch) <= batch_size for batches in by_rank for batch in batches)
        order = list(DistributedSampler(range(size), 1, 0, shuffle))
        assert [sum(batches, []) for batches in by_rank] == [order[r::world] for r in range(world)]  # noqa: RUF017


def test_drop_last_gives_full_batches_and_no_repeat():
    by_rank = [list(loader) for loader, _ in shards(11, 3, 2, drop_last=True)]
    assert by_rank == [[[0, 3]], [[1, 4]], [[2, 5]]]


def test_a_random_sampler_draws_one_order_on_all_ranks():
    seen = []
    for rank in range(3):
        state = torch.manual_seed(rank).get_state()
        sampler = DistributedSamplerWrapper(SubsetRandomSampler(range(20)), 3, rank, shuffle=False)
        loader, _ = shard_exactly(DataLoader(range(20), 4, sampler=sampler))
        seen += itertools.chain.from_iterable(loader.batch_sampler)
        assert torch.equal(torch.get_rng_state(), state)
    assert sorted(seen) == list(range(20))


class Tagged(DataLoader):
    def __init__(self, tag, **options):
        super().__init__(**options)
        self.tag = tag


def test_the_loader_keeps_its_class_and_settings_and_the_original_is_untouched():
    sampler = DistributedSampler(range(7), 3, 2, shuffle=False)
    original = Tagged("x", dataset=range(7), batch_size=2, sampler=sampler, collate_fn=tuple)
    exact, _ = shard_exactly(original)
    assert (type(exact), exact.tag, list(exact)) == (Tagged, "x", [(2,), (5,)])
    assert list(original) == [(2, 5), (1,)]
