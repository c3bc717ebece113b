"""Every kind of ordinary state through a fused sync, and the ways in which that fails."""

import copy
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torchmetrics import MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from lightning_gather import GatherMismatchError
from lightning_gather.metrics import fuse_sync
from tests.checks import algorithms_of, assert_close, assert_same, error_of, the_same_error
from tests.metrics.feeding import counted


class Holder(Metric):
    """Has one state, which `compute` returns."""

    full_state_update = False

    def __init__(self, default, reduction, **kwargs):
        super().__init__(**kwargs)
        self.add_state("held", default, reduction)

    def update(self, value):
        if value is ...:  # an update that stores nothing
            return
        if isinstance(self.held, list):
            self.held.append(value)
        else:
            self.held = value

    def compute(self):
        return self.held


def holding(default, reduction, by_rank):
    metric = fuse_sync(Holder(default, reduction))
    for value in by_rank[dist.get_rank()]:
        metric.update(value)
    return metric


def sync_all(cases, backend="gloo"):
    metrics = [holding(*case) for case in cases]
    with algorithms_of(backend):
        for metric in metrics:
            metric.sync()
    return [metric.held for metric in metrics]


def random_items(seed):
    choice = random.Random(seed)
    dtypes = [torch.bool, torch.int16, torch.bfloat16, torch.float64]

    def tensor(*shape, dtype=dtypes[seed % 4]):
        return (9 * torch.rand(shape[::-1])).to(dtype).permute(*reversed(range(len(shape))))

    makers = [
        lambda: torch.rand(()),
        lambda: tensor(choice.randrange(3), 2),
        lambda: tensor(choice.choice([1, 70_000]), dtype=torch.int16),
        lambda: tensor(*choice.choices([0, 1, 3], k=2), dtype=choice.choice(dtypes)),
        lambda: (((4, 4), b"\0mask"), "name", 1.5),
        lambda: {"boxes": tensor(choice.randrange(3), 4), "tags": ["a"], "size": 3},
    ]
    chosen = makers if seed % 7 == 6 else [makers[seed % 7]]
    return [[choice.choice(chosen)() for _ in range(choice.randrange(4))] for _ in range(3)]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_list_items_of_any_kind_arrive_in_rank_order(ranks, backend):
    cases = [([], None, items) for items in map(random_items, range(21)) if any(items)]
    expected = [[item for items in by_rank for item in items] for _, _, by_rank in cases]
    assert_same(ranks.run(sync_all, cases, backend), [expected] * 3)


def test_reductions_leave_out_idle_ranks(ranks):
    t = torch.tensor
    cases = [
        ((t(0.0), "mean", [[t(1.0)] * 3, [], [t(5.0)]]), t(3.0)),
        ((t(0), "mean", [[t(1)], [t(2)], []]), t(1.5)),
        ((t(0.0), "max", [[t(-3.0)], [], [t(-2.0)]]), t(-2.0)),
        ((t(0), "sum", [[t([1.0, 2.0])], [t(0)], [t([3.0, 4.0])]]), t([4.0, 6.0])),
        ((t(0.0), None, [[t(1.0)], [], [t(2.0)]]), t([1.0, 2.0])),
        ((t(0.0), None, [[], [t([1.0, 2.0])], []]), t([[1.0, 2.0]])),
        ((t(0.0), torch.flatten, [[], [t(1.0)], []]), t([1.0])),
        ((t([0]), "sum", [[t([1, 2])], [t([0])], []]), t([1, 2])),
        (([], "cat", [[...], [], [...]]), t([])),
        ((t(1.0), torch.prod, [[t(2.0)], [t(3.0)], []]), t(6.0)),
        ((t([]), "cat", [[t([1, 2])], [t([])], [t([3])]]), t([1, 2, 3])),
        (([], "cat", [[t(1), t(2)], [t([0.5])], []]), t([1.0, 2.0, 0.5])),
        (([], sum, [[t(1), t(2)], [], [t(4)]]), t(7)),
    ]
    results = ranks.run(sync_all, [case for case, _ in cases])
    assert_close(results, [[expected for _, expected in cases]] * 3, 0)


def fail_to_compute(fault):
    is_odd = dist.get_rank() == 1
    batch = torch.rand(2), torch.tensor([0, 1])
    make, batch = {
        "class": (BinaryAUROC if is_odd else BinaryAccuracy, batch),
        "member": (lambda: MetricCollection({"x": (SumMetric, MeanMetric)[is_odd]()}), [1.0]),
        "size": (lambda: MetricCollection([MeanMetric(), SumMetric()][: 1 + is_odd]), [1.0]),
        "setting": (lambda: BinaryAccuracy(0.3 if is_odd else 0.5), batch),
        "shape": (lambda: Holder(torch.zeros(1), "sum"), [torch.ones(2 + is_odd)]),
        "grown": (lambda: Holder(torch.zeros(1), "sum"), [torch.ones(1 + is_odd)]),
        "state": (lambda: Holder(torch.zeros(1), None), [0.5 if is_odd else torch.ones(1)]),
        "rows": (lambda: Holder([], "cat"), [torch.ones(1, 2 + is_odd)]),
        "object": (lambda: Holder([], None), [range(3) if is_odd else 1]),
        "no data": (BinaryAUROC, None),
        "compute": (lambda: MetricCollection([Failing(), MeanMetric()]), [1.0]),
    }[fault]
    metric = fuse_sync(make())
    if batch:
        metric.update(*batch)
    kept = copy.deepcopy(metric.metric_state)
    error = error_of(metric.compute)
    assert_same(metric.metric_state, kept)
    assert str(error_of(metric.compute)) == str(error)
    return error


class Failing(SumMetric):
    def compute(self):
        raise ZeroDivisionError(f"saw {self.sum_value}")


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("class", GatherMismatchError, "BinaryAccuracy.compute on ranks 0, 2 but BinaryAUROC"),
        ("member", GatherMismatchError, "x SumMetric[sum_value] on ranks 0, 2 but x MeanMetric"),
        ("size", GatherMismatchError, "different metrics: nothing on ranks 0, 2 but SumMetric"),
        ("setting", GatherMismatchError, "on ranks 0, 2 but BinaryAccuracy(threshold=0.3"),
        ("shape", GatherMismatchError, "held has shape (2,) on ranks 0, 2 but (3,) on rank 1"),
        ("grown", GatherMismatchError, "held has shape (1,) on ranks 0, 2 but (2,) on rank 1"),
        ("state", TypeError, "rank 1: The state held must stay a tensor or a list, but is a float"),
        ("rows", GatherMismatchError, "(1, 2) on ranks 0, 2 but (1, 3) on rank 1. Only dim 0"),
        ("object", TypeError, "failed on rank 1: held[0] cannot be gathered"),
        ("no data", ValueError, "BinaryAUROC.compute: there is no data"),
        ("compute", ZeroDivisionError, "saw 3.0"),
    ],
)
def test_failures_reach_every_rank_and_keep_the_states(ranks, fault, kind, words):
    assert words in the_same_error(ranks.run(fail_to_compute, fault), kind)


def compute_nothing():
    metric = fuse_sync(SumMetric())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = counted(metric.compute)
    metric.sync()
    errors = [error_of(metric.sync), metric.unsync() or error_of(metric.unsync)]
    assert all(isinstance(error, TorchMetricsUserError) for error in errors)
    return result, [str(warning.message) for warning in caught]


def test_a_metric_with_a_value_for_no_data_warns(ranks):
    message = "SumMetric.compute: there is no data, as no rank has called update."
    assert ranks.run(compute_nothing) == [((0, 1), [message])] * 3


class Counter(Holder):
    def compute(self):
        return self.held.numel()


def count_nothing():
    with pytest.warns(UserWarning, match="there is no data"):
        return fuse_sync(Counter([], "cat")).compute()


def test_a_cat_state_that_no_rank_filled_is_an_empty_tensor(ranks):
    assert ranks.run(count_nothing) == [0] * 3
