"""Properties of orders and plans, with no processes."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler

from lightning_gather._sharding import EpochPlan, checksum
from lightning_gather._sharding._means import find_means
from lightning_gather._sharding._order import draw_batches, order_of_all_rows


def cases():
    yield from itertools.product(range(14), [1, 2, 3, 4], [1, 2, 3], [False])
    draw = random.Random(0)
    for _ in range(100):
        yield draw.randrange(200), draw.randint(2, 9), draw.randint(1, 12), draw.random() < 0.5


def steps_of(plan):
    return [[plan.step(at, rank) for rank in range(plan.ranks)] for at in range(len(plan))]


def real_indices(steps):
    return [index for step in steps if not step.is_stand_in for index in step.share.indices]


def check_steps(plan):
    uneven = []
    for at, steps in enumerate(steps_of(plan)):
        rows = [0 if step.is_stand_in else len(step.share.indices) for step in steps]
        assert all(list(step.rows_by_rank) == rows and step.share.indices for step in steps)
        assert all(plan.order.take(step.share.positions) == step.share.indices for step in steps)
        assert steps[0].is_last == (at + 1 == len(plan))
        uneven += [at] * (len(set(rows)) > 1)
    assert plan.first_uneven == min(uneven, default=None)


def test_step_k_is_one_processs_kth_batch():
    for rows, ranks, size, drop_last in cases():
        order = list(DistributedSampler(range(rows), 1, 0, seed=rows))
        plan = EpochPlan(
            order_of_all_rows(rows, rows).cut(size * ranks, drop_last),
            ranks,
            True,
            True,
            size * ranks,
        )
        batches = list(torch.utils.data.BatchSampler(order, size * ranks, drop_last))
        assert list(map(real_indices, steps_of(plan))) == batches
        check_steps(plan)
        for shares in map(plan.rows, range(len(plan))):
            assert max(shares) <= size
            can_avoid_one = size > 1 and sum(shares) > 1 and (size > 2 or not sum(shares) % 2)
            assert 1 not in shares or not can_avoid_one


def test_whole_batches_go_to_the_ranks_in_turn():
    draw = random.Random(1)
    for _ in range(100):
        ranks, indices = draw.randint(1, 5), itertools.count()
        sizes = [draw.choice([2, 2, 2, 3]) for _ in range(draw.randrange(12))]
        batches = [list(itertools.islice(indices, size)) for size in sizes]
        plan = EpochPlan(draw_batches(batches), ranks, splits=False)
        dealt = [x.share.indices for steps in steps_of(plan) for x in steps if not x.is_stand_in]
        assert dealt == batches
        check_steps(plan)


class Record:
    def __init__(self, value):
        self.value = value


def test_a_checksum_tells_all_content_apart_and_nothing_else():
    def make(change):
        wide = torch.zeros(2**17)
        wide[12345] = change == 0
        return [
            {"wide": wide, "text": ["a", "b" if change == 1 else "c"]},
            Record(np.array([1, change == 2])),
            torch.eye(2 + (change == 3)).to_sparse(),
        ]

    assert checksum(make(None)) == checksum(make(None))
    assert len({checksum(make(change)) for change in [None, *range(4)]} - {None}) == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_walk_finds_each_mean_with_its_factor_and_count(dtype):
    x, labels = torch.randn(5, 3, requires_grad=True), torch.tensor([0, 1, -100, 2, 2])
    weights = torch.tensor([1.0, 2.0, 4.0])
    loss = (
        2 * F.cross_entropy(x, labels, weights)
        - (F.mse_loss(x[:2], x[2:4].detach()) / 4).to(dtype)
        + torch.stack([x[0].mean(), -x[:, 0].mean(0)]).sum()
        + x.mean().exp()
        + x.sum()
        + x.mean() * x[0, 0]
    )
    found = sorted((mean.factor, mean.denominator) for mean in find_means(loss, 5))
    assert found == [(-1, 5), (-0.25, 6), (1, 3), (2, 11)]
    stacked = torch.stack([x[0].mean().mean(), 1 - x.mean()]).mean()
    assert sorted((x.factor, x.denominator) for x in find_means(stacked, 5)) == [
        (-0.5, 15),
        (0.5, 3),
    ]


@pytest.mark.parametrize("rows", [1, 4])
def test_the_means_of_single_samples_go_by_rows(rows):
    samples = torch.randn(rows, 3, requires_grad=True)
    assert find_means(sum(each.mean() for each in samples) / rows, rows) == []
    assert all(
        x.denominator == rows
        for x in find_means(torch.stack([x.mean() for x in samples]).mean(), rows)
    )


@pytest.mark.skipif(torch.__version__ < "2.8", reason="does not show its hooks")
def test_the_walk_makes_no_checkpoint_run_again():
    calls = []

    def loss_of(x):
        calls.append(x)
        return F.cross_entropy(x, torch.tensor([0, 1])) / 3

    loss = checkpoint(loss_of, torch.randn(2, 3, requires_grad=True), use_reentrant=False)
    assert (find_means(loss, 2), len(calls)) == ([], 1)
