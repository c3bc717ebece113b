import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from lightning_gather.samplers import GlobalBatchSampler
from tests.checks import error_of, recorded_calls, the_same_error


class Buckets:
    """Batches of changing sizes, from a generator of the caller's choice. Its length is wrong."""

    def __init__(self, permute):
        self.permute, self.epochs = permute, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __len__(self):
        return 2

    def __iter__(self):
        order = self.permute(14)
        return iter([order[:5], order[5:6], order[6:6], order[6:8], order[8:]])


def draw_epochs():
    rank = dist.get_rank()
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(rank)
    own_generator = np.random.default_rng(rank)
    wrapped = {
        "torch": BatchSampler(RandomSampler(range(14)), 4, False),
        "tensors": Buckets(torch.randperm),
        "numpy": Buckets(np.random.permutation),
        "python": Buckets(lambda n: random.sample(range(n), n)),
        "own generator": Buckets(own_generator.permutation),
    }
    state, drawn = torch.get_rng_state(), {}
    for name, batch_sampler in wrapped.items():
        sampler = GlobalBatchSampler(batch_sampler)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            with recorded_calls() as calls:
                drawn[name, epoch] = list(sampler)
                assert list(sampler) == drawn[name, epoch]
            assert len(sampler) == 4
            assert len(calls) <= 1 or name == "own generator"
    assert wrapped["numpy"].epochs == [0, 1]
    assert torch.equal(state, torch.get_rng_state())
    return drawn


def test_the_joined_parts_are_one_processs_batches(ranks):
    (alone,) = ranks.run(draw_epochs, world=1)
    by_rank = ranks.run(draw_epochs)
    for (name, epoch), batches in alone.items():
        parts = list(zip(*(drawn[name, epoch] for drawn in by_rank), strict=True))
        assert [list(itertools.chain(*step)) for step in parts] == batches
        assert all(len(step[0]) - len(step[-1]) in (0, 1) for step in parts)
        assert sorted(itertools.chain(*batches)) == list(range(14))
        assert batches != alone[name, 1 - epoch]


def test_a_rank_with_no_sample(ranks):
    first, _, last = ranks.run(list, GlobalBatchSampler([["a", "b", "c", "d"], ["e", "f"]]))
    assert (first, last) == ([["a", "b"], ["e"]], [["d"], []])


class Endless:
    def __len__(self):
        return 3

    def __iter__(self):
        return ([index, index] for index in itertools.count())


def test_iterables_of_any_kind(monkeypatch):
    assert list(GlobalBatchSampler(Endless())) == [[0, 0], [1, 1], [2, 2]]
    once = GlobalBatchSampler(iter([[0], [(1, "flipped")]]))
    for epoch in range(2):
        once.set_epoch(epoch)
        assert list(once) == [[0], [(1, "flipped")]]
    whole = GlobalBatchSampler(BatchSampler(SequentialSampler(range(3)), 2, False))
    loader = DataLoader(torch.arange(3), batch_size=None, sampler=whole)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2]]
    monkeypatch.setattr("lightning_gather._sharding._order.MOST_INDICES", 100)
    with pytest.raises(ValueError, match="may never end"):
        len(GlobalBatchSampler(iter(Endless())))
    with pytest.raises(TypeError, match="iterable of lists"):
        GlobalBatchSampler(4)


def draw_single_indices_on_one_rank():
    return error_of(list, iter(GlobalBatchSampler([0, 1] if dist.get_rank() else [[0, 1]])))


def test_a_failed_draw_is_raised_on_every_rank(ranks):
    errors = ranks.run(draw_single_indices_on_one_rank)
    assert "must yield lists of indices" in the_same_error(errors, TypeError)
