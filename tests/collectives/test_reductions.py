"""all_reduce, global_mean and local_slice against dense code in one process."""

import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import (
    GatherLayer,
    GatherMismatchError,
    Rows,
    all_gather,
    all_reduce,
    gather,
    global_mean,
    local_slice,
)
from lightning_gather._comm import StepState, use_step
from tests.checks import (
    algorithms_of,
    assert_close,
    assert_same,
    error_of,
    own_rows,
    recorded_calls,
    the_same_error,
)

BACKENDS = pytest.mark.parametrize("backend", ["gloo", "nccl"])
DTYPES = [torch.float64, torch.bfloat16, torch.int16, torch.uint8, torch.bool, torch.complex64]


def reduce_random_data(backend):
    for seed in range(40):
        choose, _ = random.Random(seed).choice, torch.manual_seed(seed)
        dtype, shape = choose(DTYPES), choose([(), (5,), (2, 3), (0, 2), (70_000,)])
        op = "sum" if dtype.is_complex else choose(["sum", "min", "max"])
        present = choose([[0, 1, 2], [0, 2], [1]])
        every = torch.randint(0, 2 if dtype == torch.bool else 80, (3, *shape)).to(dtype)
        own = every[dist.get_rank()].clone()
        data = {"x": own.t(), "n": [len(present), own]} if dist.get_rank() in present else None
        with algorithms_of(backend):
            result = all_reduce(data, op)
        total = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}[op](every[present], 0)
        count = torch.tensor(len(present) ** (2 if op == "sum" else 1))
        assert_same(result, {"x": total.t(), "n": [count, total]})
        assert_same(own, every[dist.get_rank()])


@BACKENDS
def test_all_reduce_of_random_data(ranks, backend):
    ranks.run(reduce_random_data, backend)


def reduce_odd_values(backend):
    rank = dist.get_rank()
    with algorithms_of(backend):
        result = all_reduce([0 if rank else 0.5, np.full((2, 1), rank, np.float32).T])
        assert_same(result, [torch.tensor(0.5).double(), np.full((1, 2), 3, np.float32)])
        assert all_reduce(2**60 + rank) == 3 * 2**60 + 3
        assert all_reduce(torch.ones(2) if rank else torch.empty(0)).tolist() == [2, 2]
        assert all_reduce(None) is None
        for op in ("min", "max"):
            for holder in range(3):
                values = torch.tensor([math.nan if rank == holder else 1.0, 2.0])
                assert_same(all_reduce(values, op), torch.tensor([math.nan, 2.0]))
        assert not all_reduce(torch.ones(1, requires_grad=True), "max").requires_grad


@BACKENDS
def test_numbers_arrays_and_nan(ranks, backend):
    ranks.run(reduce_odd_values, backend)


def own_loss(x, weight, everywhere):
    """Its terms use each building block. ``everywhere=False`` is the same in dense code."""
    y = x @ weight
    if everywhere:
        centre, gram, columns = global_mean(y, 0), all_reduce(y.T @ y), all_gather(y)
        own, mean = local_slice(len(y)), global_mean
    else:
        centre, gram, columns, own, mean = y.mean(0), y.T @ y, y, slice(None), torch.mean
    targets = torch.arange(len(columns))[own]
    terms = torch.nn.functional.cross_entropy(y @ columns.T, targets, reduction="none")
    return mean(terms) + mean((y - centre).abs()[y > 0]) + gram.square().mean()


def loss_and_derivatives(x, weight, split, stand_in=None, backend="gloo"):
    weight = weight.clone().requires_grad_()
    is_stand_in = dist.get_rank() == stand_in
    own = x[:2] + 1 if is_stand_in else own_rows(x, split)
    with algorithms_of(backend), use_step(StepState(is_stand_in)):
        loss = own_loss(own, weight, True)
        (first,) = torch.autograd.grad(loss, weight, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), weight)
    return loss.detach(), first.detach(), second


@BACKENDS
@pytest.mark.parametrize(
    ("split", "stand_in"), [((5, 0, 3), None), ((0, 0, 8), None), ((0, 5, 3), 0)]
)
def test_a_loss_from_the_blocks_has_one_process_s_derivatives(ranks, split, stand_in, backend):
    x, weight = torch.randn(8, 4).double(), torch.randn(4, 3).double().requires_grad_()
    loss = own_loss(x, weight, False)
    (first,) = torch.autograd.grad(loss, weight, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), weight)
    by_rank = ranks.run(loss_and_derivatives, x, weight.data, split, stand_in, backend)
    losses, firsts, seconds = map(torch.stack, zip(*by_rank, strict=True))
    assert_close(losses, loss.detach().expand(3))
    assert_close(firsts.mean(0), first.detach())
    assert_close(seconds.mean(0), second)


def means_of_odd_values():
    rank = dist.get_rank()
    nothing = torch.ones(0, 2, requires_grad=True)
    mean = global_mean(nothing, 0)
    mean.sum().backward()
    assert mean.tolist() == [0, 0]
    assert nothing.grad.shape == (0, 2)
    assert global_mean(None) == 0
    assert global_mean(torch.full((1, rank + 1), rank == 2)) == 0.5
    assert global_mean(torch.tensor(float(rank)), 0) == 1
    halves = torch.full((3000, 2), 100.0).half() if rank else torch.empty(0)
    assert_same(global_mean(halves, 0), torch.full((2,), 100.0).half())
    with recorded_calls() as calls:
        global_mean(torch.ones(100_000))
    assert max(call.nbytes for call in calls) <= 3 * 8192
    assert (
        local_slice(torch.ones(rank, 2)) == local_slice(rank) == slice(rank // 2, rank // 2 + rank)
    )


def test_means_of_odd_values(ranks):
    ranks.run(means_of_odd_values)


def gather_in_a_stand_in_step():
    rank = dist.get_rank()
    x, item = (torch.full((2, 1), float(rank), requires_grad=True) for _ in "ab")
    data = {"x": x, "n": rank, "loss": x.sum(), "names": [str(rank)], "items": Rows([item])}
    with use_step(StepState(is_stand_in=rank == 1)):
        every, on_one = all_gather(data), gather(data, dst=1)
        assert all_gather(x.T, dim=1).tolist() == [[0, 0, 2, 2]]
        assert [len(part) for part in GatherLayer.apply(x)] == [2, 0, 2]
        assert all_gather(rank, concat=False) == [0, 1, 2]
        error = error_of(local_slice, 3 if rank == 1 else 1)
    for result in filter(None, (every, on_one)):
        assert result["x"].view(-1).tolist() == [0, 0, 2, 2]
        assert (result["n"].tolist(), result["loss"].tolist()) == ([0, 2], [0, 4])
        assert (result["names"], len(result["items"])) == (["0", "2"], 2)
    (every["x"].sum() + sum(every["items"]).sum()).backward()
    assert (x.grad == item.grad).all()
    assert "rank 1 repeated" in str(error)
    return x.grad.mean().item()


def test_a_stand_in_adds_no_row_and_gets_zero_gradients(ranks):
    assert ranks.run(gather_in_a_stand_in_step) == [3, 0, 3]


def weighted_means(values, weights):
    own, results = own_rows(values, (4, 0, 2)).clone().requires_grad_(), []
    for dim in (None, 0):
        mean = global_mean(own, dim, weights=own_rows(weights, (4, 0, 2)) if len(own) else None)
        results += mean.detach(), all_gather(torch.autograd.grad(mean.square().sum(), own)[0]) / 3
    assert global_mean(own, weights=torch.zeros(len(own))) == 0
    assert_close(global_mean(own, weights=[1] * len(own)), global_mean(own))
    return results


def test_weighted_means(ranks):
    values, weights = torch.randn(6, 2, 3).double().requires_grad_(), torch.arange(6)
    row = (values * weights[:, None, None]).sum(0) / weights.sum()
    expected = [
        each
        for mean in (row.mean(), row)
        for each in (mean, torch.autograd.grad(mean.square().sum(), values, retain_graph=True)[0])
    ]
    assert_close(ranks.run(weighted_means, values.detach(), weights), [expected] * 3)


BAD_CALLS = {
    "negative": (lambda r: global_mean(torch.ones(1), weights=[r - 1]), "rank 0: weights must be"),
    "weights": (lambda r: global_mean(torch.ones(1), weights=[1] if r else None), "None on rank 0"),
    "shape": (lambda r: all_reduce({"a": torch.ones(1 + r)}), 'data["a"] has shape (1,) on rank 0'),
    "op": (lambda r: all_reduce(1, "max" if r else "sum"), "all_reduce(op=max) on ranks 1-2"),
    "mean": (lambda r: all_reduce(1, "mean"), "For a mean, use global_mean"),
    "text": (lambda r: all_reduce({"a": "b"}), 'data["a"] is a string'),
    "list": (lambda r: all_reduce([1, 2]), "data is a column"),
    "uint64": (lambda r: all_reduce(np.ones(1, np.uint64)), "the sum of torch.uint64"),
    "width": (lambda r: global_mean(torch.ones(2, 1 + r), 0), "values has shape (2, 1) on rank 0"),
    "dim": (lambda r: global_mean(torch.ones(2, 2), 1), "dim must be None or 0"),
    "values": (lambda r: global_mean(torch.ones(1) if r else 1.0), "on rank 0: values must be"),
    "rows": (lambda r: local_slice(r - 1), "on rank 0: rows must be 0 or more"),
}


def bad_call(name):
    error = error_of(BAD_CALLS[name][0], dist.get_rank())
    assert all_reduce(1) == 3
    return error


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input_raises_on_every_rank(ranks, name):
    kinds = GatherMismatchError, ValueError, TypeError
    assert BAD_CALLS[name][1] in the_same_error(ranks.run(bad_call, name), kinds)


def test_one_process():
    x = torch.tensor([[1.0, 2.0], [3.0, 6.0]], requires_grad=True)
    total = all_reduce(x)
    (total.sum() + global_mean(x)).backward()
    assert_same(total.detach(), x.detach())
    assert total.data_ptr() != x.data_ptr()
    assert (x.grad == 1.25).all()
    assert local_slice(x) == slice(0, 2)
