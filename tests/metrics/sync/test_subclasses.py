"""Users' own subclasses mean after `fuse_sync` what they meant before."""

import pickle
import re

import torch
import torch.distributed as dist
from torchmetrics import MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.classification import MulticlassConfusionMatrix

from lightning_gather.metrics import GatherMetric, JointSync, fuse_sync
from tests.checks import assert_close, assert_same
from tests.metrics.feeding import LOCAL, feed, own


class Ratio(Metric):
    full_state_update = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("total", torch.tensor(0.0), "mean")
        self.add_state("count", torch.tensor(0.0), "mean")

    def update(self, values):
        self.total += values.sum()
        self.count += len(values)

    def compute(self):
        return self.total / self.count


def average():
    batches = [(torch.arange(size) + 3.0 * size,) for size in (1, 2, 3, 4)]
    expected = feed(Ratio(**LOCAL), batches).compute()
    metric = fuse_sync(Ratio())
    for step in (metric.update, metric, metric.update):  # sums, means over updates, sums again
        for batch in own(batches):
            step(*batch)
        assert_close(metric.compute(), expected, 1e-6)
        metric.reset()


def test_mean_states_are_weighted_only_where_forward_averaged_them(ranks):
    ranks.run(average)


class Mistakes(MulticlassConfusionMatrix):
    def compute(self):
        return self.confmat.fill_diagonal_(0).sum()


def compute_in_place():
    members = fuse_sync(MetricCollection({"a": Mistakes(2), "b": MulticlassConfusionMatrix(2)}))
    members.update(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 0]))
    assert len(members.compute_groups) == 1
    return members.compute()


def test_a_compute_that_changes_its_states_harms_no_other_member(ranks):
    expected = {"a": torch.tensor(3), "b": torch.tensor([[3, 3], [0, 3]])}
    assert_same(ranks.run(compute_in_place), [expected] * 3)


def use_overrides():
    class Registered(SumMetric):
        def __init_subclass__(cls, key):
            cls.key = key

    class Own(Registered, key="own"):
        def forward(self, value):
            self.sum_value += value  # without an update

        def reset(self, to=0.0):
            super().reset()
            self.sum_value += to

        def merge_state(self, other, times):
            self.sum_value += times * other.sum_value

    class Named(MetricCollection):
        def compute(self, name):
            return super().compute()[name]

    metric, other = fuse_sync(Own()), feed(Own(), [(100.0,)])
    metric.reset(to=1.0)
    if dist.get_rank() == 1:
        metric(10.0)
        metric.merge_state(other, times=2)
    return metric.clone().compute(), fuse_sync(Named([metric])).compute("Own")


def test_overridden_methods_keep_their_arguments(ranks):
    assert ranks.run(use_overrides) == [(213, 213)] * 3


def test_the_added_names_are_none_that_a_subclass_would_use():
    ours = {"_gather_state_names", "_jointly_fetched", "_finish_joined_states"}
    ours |= {"_synced_comm", "_sharded_state_names", "_synced_has_data", "_updates_at_merge"}
    for cls in (JointSync, GatherMetric, type(fuse_sync(MeanMetric()))):
        added = set(dir(cls)) - set(dir(MeanMetric)) - {"add_gather_state"}
        assert {name for name in added if "__" not in name} == ours


def test_a_later_member_keeps_its_cache_as_was_asked():
    for keep_cache in (False, True):
        collection = fuse_sync(MetricCollection({}), keep_cache=keep_cache).clone()
        collection["sum"] = SumMetric()
        assert collection["sum"].compute_with_cache == keep_cache


def pickle_after_compute():
    metric = feed(fuse_sync(SumMetric()), [(1.0,)])
    metric.compute()
    return set(re.findall(rb"lightning_gather[\w.]*?_[a-z]+", pickle.dumps(metric)))


def test_a_pickle_names_one_module_of_this_package(ranks):
    assert ranks.run(pickle_after_compute) == [{b"lightning_gather.metrics._fuse"}] * 3
