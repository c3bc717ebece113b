import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchmetrics import CatMetric, MetricCollection, SumMetric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_gather import GatherMismatchError, Rows, all_gather
from lightning_gather._tree import Naming, tree_concat
from lightning_gather._tree._concat import _concat_by_plan
from lightning_gather._tree._schema import pack
from lightning_gather.metrics import GatherMetric, fuse_sync
from lightning_gather.metrics._sync._bundles import bundle_rows
from tests.checks import algorithms_of, assert_same, error_of, recorded_calls, the_same_error
from tests.metrics.echo import Echo, QuickEcho, batch, updated


def compute_own(by_rank, **options):
    metric = updated(by_rank[dist.get_rank()], **options)
    with warnings.catch_warnings(), recorded_calls() as calls:
        warnings.simplefilter("error")
        return metric.compute(), len(calls)


def test_uneven_updates_join_in_one_collective(ranks):
    by_rank = [[], [(0, 1), (), (2,)], [(3, 4)]]
    assert_same(ranks.run(compute_own, by_rank), [(batch(0, 1, 2, 3, 4), 1)] * 3)


def test_one_process_sees_the_same():
    assert_same(updated([(0, 1), (2,)]).compute(), batch(0, 1, 2))


def test_id_state_sorts_and_drops_padding(ranks):
    by_rank = [[(0, 3), (6,)], [(1, 4), (0,)], [(2, 5), (1,)]]
    for result, _ in ranks.run(compute_own, by_rank, id_state="ids"):
        assert_same(result, batch(*range(7)))


def test_id_state_needs_a_row_for_each_id():
    metric = Echo(id_state="ids")
    metric.update(["b", "a"], [1])
    with pytest.raises(ValueError, match="details has 1 rows but ids has 2"):
        metric.compute()
    with pytest.raises(ValueError, match="id_state must be one of"):
        updated([(1,)], id_state="names").compute()


def test_sync_on_compute_off_joins_this_rank_alone(ranks):
    results = ranks.run(compute_own, [[(0,), (1,)], [(2, 3)], [(4, 5)]], sync_on_compute=False)
    assert_same(results, [(batch(first, first + 1), 0) for first in (0, 2, 4)])


class Mixed(GatherMetric):
    def __init__(self):
        super().__init__()
        self.add_gather_state("gathered")
        self.add_state("total", torch.tensor(0), "sum")
        self.add_state("largest", torch.tensor(-1.0), "max")
        self.add_state("joined", [], "cat")
        self.add_state("listed", [], None)

    def update(self, values):
        self.gathered.append(values)
        self.total = self.total + values.double().sum(0)  # changes its dtype and shape
        self.largest = self.largest.maximum(values.max())
        self.joined.append(values)
        self.listed.append(values)

    def compute(self):
        return self.gathered, self.total, self.largest, dim_zero_cat(self.joined), self.listed


def compute_mixed(by_rank):
    metric = Mixed()
    for values in by_rank[dist.get_rank() if dist.is_initialized() else 0]:
        metric.update(values)
    return metric.compute()


def test_ordinary_states_travel_beside_gather_states(ranks):
    updates = list(torch.arange(12, dtype=torch.int32).view(6, 2).split([3, 1, 2]))
    expected = compute_mixed([updates])
    assert_same(ranks.run(compute_mixed, [updates[:2], [], updates[2:]]), [expected] * 3)


def compute_twice():
    metric = updated([(dist.get_rank(),)])
    metric.compute()
    if dist.get_rank() == 2:
        metric.update(**batch(3))
    return metric.compute()


def test_no_rank_returns_a_stale_value(ranks):
    assert_same(ranks.run(compute_twice), [batch(0, 1, 2, 3)] * 3)


def compute_in_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    try:
        return updated([(dist.get_rank(),)], process_group=group).compute()
    finally:
        dist.destroy_process_group(group)


def test_process_group(ranks):
    assert_same(ranks.run(compute_in_subgroup), [None, batch(1, 2), batch(1, 2)])


def fail_to_compute(fault):
    metric = updated([] if fault == "no data" else [(dist.get_rank(),)])
    if fault == "shape" and dist.get_rank() == 1:
        metric.update(torch.ones(1, 2, dtype=torch.int32), None)
    kept = copy.deepcopy(metric.metric_state)
    is_elsewhere = fault == "call" and dist.get_rank() == 0
    error = error_of(lambda: all_gather(1) if is_elsewhere else metric.compute())
    assert_same(metric.metric_state, kept)
    return error


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("no data", RuntimeError, "Echo.compute: there is no data"),
        ("shape", GatherMismatchError, "ids has shape (1,) on update 0 but (1, 2) on update 1"),
        ("call", GatherMismatchError, "all_gather on rank 0 but Echo.compute on ranks 1-2"),
    ],
)
def test_failures_reach_every_rank_and_keep_the_states(ranks, fault, kind, words):
    assert words in the_same_error(ranks.run(fail_to_compute, fault), kind)


def forward_own(sync):
    metric = QuickEcho(dist_sync_on_step=sync)
    return metric(**batch(2 * dist.get_rank(), 2 * dist.get_rank() + 1)), metric.compute()


@pytest.mark.parametrize("sync", [False, True])
def test_forward_communicates_only_on_request(ranks, sync):
    whole = batch(*range(6))
    assert_same(ranks.run(forward_own, sync)[1], (whole if sync else batch(2, 3), whole))


def compute_on_cpu_under_nccl():
    members = {"echo": Echo(compute_on_cpu=True), "cat": CatMetric(compute_on_cpu=True)}
    collection = fuse_sync(MetricCollection(members))
    if dist.get_rank():
        collection.update(value=torch.ones(5000), **batch(dist.get_rank()))
    with algorithms_of("nccl"):
        return collection.compute()


def test_cpu_states_travel_without_a_host_channel(ranks):
    expected = batch(1, 2) | {"cat": torch.ones(10000)}
    assert_same(ranks.run(compute_on_cpu_under_nccl), [expected] * 3)


def test_many_samples_of_different_sizes_travel_as_few_leaves(ranks):
    by_rank = [[(0, 1)] * 100, [(2,)], [(1, 3, 0)]]
    expected = batch(*[0, 1] * 100, 2, 1, 3, 0)
    assert_same([result for result, _ in ranks.run(compute_own, by_rank)], [expected] * 3)
    _, blocks = pack(bundle_rows(expected["details"]["boxes"], ""), "")
    assert len(blocks) == 2


def compute_collection():
    rank = dist.get_rank()
    members = {"echo": Echo(), "second": Echo(), "mixed": Mixed(), "stock": SumMetric()}
    collection = fuse_sync(MetricCollection(members))
    if rank:
        collection.update(value=1.0, values=torch.ones(2), **batch(rank))
    with recorded_calls() as calls:
        result = collection.compute()
    return result["second_details"], result["mixed"][1], result["stock"], len(calls)


def test_a_fused_collection_takes_gather_states_along(ranks):
    expected = batch(1, 2)["details"], torch.tensor(4.0).double(), torch.tensor(2.0), 1
    assert_same(ranks.run(compute_collection), [expected] * 3)


def random_updates(seed):
    choice = random.Random(seed)
    leaves = [
        lambda n: torch.rand(n, 2),
        lambda n: torch.rand(()),
        lambda n: np.arange(n),
        lambda n: ["x"] * n,
        lambda n: ("y",) * n,
        lambda n: Rows([torch.rand(n)] * n),
        lambda n: n,
        lambda n: torch.rand(n) if n else choice.choice([None, [], torch.empty(0, 5)]),
    ]
    first, second = choice.choices(leaves, k=2)
    layouts = [
        first,
        lambda n: {"a": first(n), "b": (second(n), torch.ones(n))},
        lambda n: dict(choice.sample([("a", first(n)), ("b", second(n))], 2)),
    ]
    layout = choice.choice(layouts)
    return [layout(choice.randrange(3)) for _ in range(choice.randint(1, 4))]


def test_the_quick_join_equals_the_planner():
    for items in map(random_updates, range(300)):
        assert_same(
            tree_concat(items, call="", root="x", noun="update"),
            _concat_by_plan(items, Naming("", "x", "update", range(len(items))), None, False),
        )
