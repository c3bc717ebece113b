import itertools
import random

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from lightning_gather._lightning import find_layout
from lightning_gather.strategies._evaluation._sharding import shard_exactly


def count_real_steps(loader):
    return sum(not find_layout(loader).is_padding(step) for step in range(len(loader)))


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


def cases():
    yield from itertools.product(range(14), [2, 3, 4], [1, 2, 3], [False])
    draw = random.Random(0)
    for _ in range(100):
        yield draw.randrange(200), draw.randint(2, 9), draw.randint(1, 12), draw.random() < 0.5


def test_each_sample_once_in_equal_steps():
    for size, world, batch_size, shuffle in cases():
        order = list(DistributedSampler(range(size), 1, 0, shuffle))
        for rank, loader in enumerate(shards(size, world, batch_size, shuffle)):
            batches, real = list(loader), count_real_steps(loader)
            assert len(batches) == len(loader) == -(-size // (world * batch_size))
            assert all(0 < len(batch) <= batch_size for batch in batches)
            assert list(itertools.chain(*batches[:real])) == order[rank::world]
            assert find_layout(loader).batch_sizes == list(map(len, batches))
            may_stand_in = batch_size == 1 or size < world
            assert len(batches) - real <= may_stand_in


def test_a_batch_of_one_appears_only_where_it_must():
    for size, world, batch_size, _ in cases():
        for rank, loader in enumerate(shards(size, world, batch_size)):
            if len(range(rank, size, world)) >= 2 * len(loader):
                assert all(len(batch) > 1 for batch in loader), (size, world, batch_size)


def test_the_layout_names_the_steps_whose_batches_differ():
    for size, world, batch_size, _ in cases():
        layouts = [find_layout(loader) for loader in shards(size, world, batch_size)]
        by_step = enumerate(zip(*(layout.batch_sizes for layout in layouts), strict=True))
        uneven = {step for step, sizes in by_step if len(set(sizes)) > 1}
        assert all(layout.uneven_steps == uneven for layout in layouts)


def test_any_batch_limit_gives_the_start_of_the_dataset():
    for size, world, batch_size in itertools.product([7, 13, 14, 25], [2, 3], [2, 4]):
        seen = []
        for step in zip(*shards(size, world, batch_size), strict=True):
            seen += itertools.chain(*step)
            assert sorted(seen) == list(range(len(seen)))


def test_drop_last_gives_full_batches_and_no_repeat():
    assert list(map(list, shards(11, 3, 2, drop_last=True))) == [[[0, 3]], [[1, 4]], [[2, 5]]]
    assert list(map(count_real_steps, shards(4, 3, 1, drop_last=True))) == [2, 1, 1]


def test_stand_ins_put_every_ranks_loader_in_order():
    assert [loader.in_order for loader in shards(4, 3, 1, in_order=False)] == [True] * 3
    assert [loader.in_order for loader in shards(4, 3, 2, in_order=False)] == [False] * 3


def test_a_random_sampler_draws_one_order_on_all_ranks():
    seen = []
    for rank in range(3):
        state = torch.manual_seed(rank).get_state()
        sampler = DistributedSamplerWrapper(SubsetRandomSampler(range(20)), 3, rank, shuffle=False)
        loader = shard_exactly(DataLoader(range(20), 4, sampler=sampler))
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
    exact = shard_exactly(original)
    assert (type(exact), exact.tag, list(exact)) == (Tagged, "x", [(2,), (5,)])
    assert list(original) == [(2, 5), (1,)]
