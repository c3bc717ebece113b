import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torchmetrics import AUROC, CatMetric, MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.classification import (
    BinaryAccuracy,
    BinaryAUROC,
    BinaryAveragePrecision,
    BinaryF1Score,
    BinaryPrecision,
)
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers import MetricTracker, MinMaxMetric, MultioutputWrapper

from lightning_gather.metrics import fetched_together, fuse_sync
from tests.checks import assert_close, assert_same, recorded_calls
from tests.metrics.feeding import LOCAL, counted, feed, own

SCORES = torch.rand(4, 6, generator=torch.Generator().manual_seed(0))
BATCHES = [(row, torch.tensor([0, 1, 1, 0, 1, 0])) for row in SCORES]


def five(**options):
    classes = BinaryAccuracy, BinaryPrecision, BinaryF1Score, BinaryAUROC, BinaryAveragePrecision
    return MetricCollection([cls(**options) for cls in classes])


def family(**options):
    shared = BinaryAccuracy(**options)
    members = {
        "five": five(**options),
        "task": AUROC(task="binary", **options),
        "ratio": (shared + BinaryPrecision(**options)) / shared,
        "best": MinMaxMetric(BinaryF1Score(**options)),
    }
    return MetricCollection(members)


def compute_family():
    expected = feed(family(**LOCAL), BATCHES).compute()
    fresh, twice, inside_out = (fuse_sync(family()), family(), family())
    for module in list(twice.modules()):
        fuse_sync(module)
    for module in reversed(list(inside_out.modules())):
        fuse_sync(module)
    late = fuse_sync(feed(family(), own(BATCHES)))
    fed = [feed(each, own(BATCHES)) for each in (fresh, twice, inside_out)]
    for metric in (*fed, late, fresh.clone(), pickle.loads(pickle.dumps(fresh)), fresh):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            result, calls = counted(metric.compute)
        assert_close(result, expected, 1e-6)
        assert calls == 1
    assert counted(fresh["task"].compute) == (expected["task"], 1)
    assert counted(fresh["ratio"].compute) == (expected["ratio"], 1)


def test_a_collection_of_anything_costs_one_collective(ranks):
    ranks.run(compute_family)


def compute_by_name():
    total = SumMetric()
    metrics = {"total": total, "again": total, "doubled": 2 * total, "mean": MeanMetric()}
    fuse_sync(torch.nn.ModuleDict(metrics), keep_cache=True)
    for metric in (total, metrics["mean"]):
        metric.update(dist.get_rank())
    with recorded_calls() as calls, fetched_together("log", metrics | {"stock": SumMetric()}):
        values = [metric.compute() for metric in metrics.values()]
    return values, len(calls)


def test_metrics_that_are_named_together_cost_one_collective(ranks):
    assert ranks.run(compute_by_name) == [([3, 3, 6, 1], 1)] * 3


def compute_cat():
    metric = fuse_sync(Kept())
    if dist.get_rank() == 1:
        metric.update(torch.tensor([7, 9], dtype=torch.int32))
    return metric.compute()


class Kept(Metric):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("values", [], "cat")

    def update(self, values):
        self.values.append(values)

    def compute(self):
        return self.values


def test_an_idle_rank_does_not_guess_the_dtype(ranks):
    assert_same(ranks.run(compute_cat), [torch.tensor([7, 9], dtype=torch.int32)] * 3)


def compute_two_thresholds():
    def make(**options):
        return MetricCollection({f"at{t}": BinaryAccuracy(t / 10, **options) for t in (3, 7)})

    # The thresholds agree on the batch that only the last rank sees first.
    batches = [BATCHES[0], (torch.tensor([0.9]), torch.tensor([1])), BATCHES[1]]
    mine = own(batches, (1, 0, 2))
    assert_close(
        feed(fuse_sync(make()), mine).compute(), feed(make(**LOCAL), batches).compute(), 1e-6
    )


def test_a_first_batch_cannot_merge_different_metrics(ranks):
    ranks.run(compute_two_thresholds)


def test_members_that_update_alike_still_share_their_states():
    groups = feed(fuse_sync(five()), BATCHES).compute_groups
    assert sorted(map(len, groups.values())) == [2, 3]


def compute_again():
    for make in (SumMetric, lambda: MetricCollection({"sum": SumMetric()}), lambda: +SumMetric()):
        metric = fuse_sync(fuse_sync(make()), keep_cache=True)
        metric.update(1.0)
        metric.compute()
        if dist.get_rank() == 2:
            metric.update(10.0)
        assert counted(metric.compute) in [(13, 1), ({"sum": 13}, 1)]
        cached = fuse_sync(make(), keep_cache=True)
        cached.update(1.0)
        result = cached.compute()
        if dist.get_rank() == 0:
            assert counted(cached.compute) == (result, 0)


def test_only_keep_cache_lets_a_rank_skip_the_gather(ranks):
    ranks.run(compute_again)


class OwnSync(SumMetric):
    def _sync_dist(self, *args, **kwargs):
        self.sum_value = torch.tensor(-1.0)


def doubled(tensor, group):
    return gather_all_tensors(2 * tensor, group)


def compute_with_own_settings():
    rank, pairs = dist.get_rank(), [dist.new_group([0]), dist.new_group([1, 2])]
    group = pairs[rank > 0]
    members = {
        "world": SumMetric(),
        "group": SumMetric(process_group=group),
        "local": SumMetric(sync_on_compute=False),
        "function": SumMetric(dist_sync_fn=doubled),
        "method": OwnSync(),
        "never": SumMetric(**LOCAL),
    }
    collection = fuse_sync(MetricCollection(members))
    collection.update(rank + 1.0)
    results = collection.compute(), {name: each.compute() for name, each in members.items()}
    assert counted(members["local"].compute)[1] == 0
    dist.destroy_process_group(group)
    return results


def test_a_metric_keeps_its_own_way_to_sync(ranks):
    for rank, results in enumerate(ranks.run(compute_with_own_settings)):
        expected = {"world": 6, "group": 5 if rank else 1, "function": 12, "method": -1}
        assert results == (expected | {"local": rank + 1, "never": rank + 1},) * 2


def forward_and_sync():
    value = torch.tensor([dist.get_rank() + 1.0], requires_grad=True)
    quiet, loud = fuse_sync(MeanMetric()), fuse_sync(MeanMetric(dist_sync_on_step=True))
    assert counted(lambda: quiet(value)) == (value, 0)
    result, calls = counted(lambda: loud(value))
    assert (result, calls, loud.compute(), quiet.compute()) == (2, 1, 2, 2)
    assert_close(torch.autograd.grad(result, value)[0], torch.tensor([1 / 3]), 1e-6)
    with recorded_calls() as calls, quiet.sync_context():
        assert (quiet.weight, len(calls)) == (3, 1)
    assert quiet.weight == 1
    quiet.sync()
    quiet.reset()
    assert pickle.loads(pickle.dumps(quiet)).weight == 0


def test_forward_and_manual_syncs(ranks):
    ranks.run(forward_and_sync)


def compute_late_members():
    tracker = fuse_sync(MetricTracker(SumMetric(), maximize=True))
    tracker.increment()
    collection = fuse_sync(MetricCollection([SumMetric()]))
    collection.add_metrics(CatMetric())
    loaded = fuse_sync(SumMetric())
    loaded.merge_state({"sum_value": torch.tensor(2.0)})  # data without an update
    for metric in (tracker, collection):
        metric.update(1.0)
    return [counted(metric.compute) for metric in (tracker, collection, loaded)]


def test_members_and_states_that_come_later(ranks):
    both = {"SumMetric": torch.tensor(3.0), "CatMetric": torch.ones(3)}
    expected = [(torch.tensor(3.0), 1), (both, 1), (torch.tensor(6.0), 1)]
    assert_same(ranks.run(compute_late_members), [expected] * 3)


def test_it_still_looks_like_the_stock_metric():
    stock = torch.nn.ModuleList([family(), MultioutputWrapper(SumMetric(), 2)])
    for member in stock:
        member.persistent(True)
    feed(stock[0], BATCHES)
    fused = copy.deepcopy(stock)
    assert fuse_sync(fused) is fused
    assert repr(fused) == repr(stock)
    assert_same(dict(fused.state_dict()), dict(stock.state_dict()))
    assert all(map(isinstance, fused.modules(), map(type, stock.modules())))
    assert_same(fused[0].compute(), stock[0].compute())


def test_merge_state_and_torchscript():
    fused, stock = fuse_sync(SumMetric()), SumMetric()
    stock.update(2.0)
    fused.update(1.0)
    fused.merge_state(stock)
    stock.merge_state(fused)
    assert (fused.compute(), stock.compute()) == (3, 5)
    assert torch.jit.script(fused).sum_value == 3


class Rounding(SumMetric):
    def __setattr__(self, name, value):
        super().__setattr__(name, value.round() if name == "sum_value" else value)


def test_attributes_are_set_as_before():
    assert feed(fuse_sync(Rounding()), [(1.2,)]).compute() == 1
    metric = fuse_sync(SumMetric())
    metric.nan_strategy = torch.nn.Identity()
    assert list(metric.children()) == [metric.nan_strategy]
    with pytest.raises(RuntimeError, match="Can't change const"):
        metric.higher_is_better = True


def test_only_modules_are_taken():
    with pytest.raises(TypeError, match=r"must be a Metric.*but got a list"):
        fuse_sync([SumMetric()])
