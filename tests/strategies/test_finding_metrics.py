"""Metrics are found wherever the module or a callback holds them, but data is not searched."""

import collections
import types

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, MetricCollection

from lightning_gather import all_gather
from lightning_gather.strategies._attributes import walk_attributes
from lightning_gather.strategies._metrics import find_metrics
from tests.strategies.models import Scripted, numbers
from tests.trainers import make_trainer


class Guarded:
    __slots__ = ("metric", "never_set")

    def __init__(self, metric):
        self.metric = metric

    def __getattr__(self, name):
        raise AssertionError("the search has run the user's code")


class Registry(dict):
    pass


def in_a_cycle(metric):
    cycle = [metric]
    cycle.insert(0, cycle)
    return cycle


def beside_items(metric):
    registry = Registry(size=1)
    registry.metric = metric
    return registry


def behind_a_layer(metric):
    layer = torch.nn.Linear(1, 1)
    layer.kept = {"metric": metric}
    return [torch.nn.Sequential(layer)]


HOLDERS = {
    "dicts": lambda m: {"a": collections.defaultdict(list, b=[(m,)])},
    "set": lambda m: {m},
    "deque": lambda m: collections.deque([m]),
    "helper": lambda m: types.SimpleNamespace(inner=Guarded(m)),
    "collection": lambda m: [MetricCollection([m])],
    "cycle": in_a_cycle,
    "a dict's attribute": beside_items,
    "layer": behind_a_layer,
    "beside data": lambda m: {"texts": ["text"] * 10**5, "scores": {"deep": [m]}},
    "after data": lambda m: [*range(10**5), m],
}


def attach(module, *callbacks):
    trainer = make_trainer(callbacks=list(callbacks))
    trainer.strategy.connect(module)
    return trainer


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_any_holder(hold):
    metrics, callback = (MeanMetric(), MeanMetric()), L.Callback()
    callback.held = hold(metrics[1])
    found = find_metrics(attach(Scripted(held=hold(metrics[0])), callback))
    assert sorted(map(id, found)) == sorted(map(id, metrics))


def test_many_metrics_in_one_attribute_are_all_found():
    by_class = {index: [*range(30), MeanMetric()] for index in range(200)}
    assert len(find_metrics(attach(Scripted(by_class=by_class)))) == 200


def test_the_search_does_not_grow_with_the_data():
    def count_visits(size):
        rows = [{"id": index, "tokens": [1, 2]} for index in range(size)]
        module = Scripted(rows=rows, by_id=dict(enumerate(rows)), loader=DataLoader(rows))
        return sum(1 for _ in walk_attributes(attach(module), [module]))

    assert count_visits(50_000) == count_visits(5_000) < 5_000


class Local(Scripted):
    def on_test_epoch_end(self):
        metric = CatMetric()  # the stock sync fails on a rank that has made no update
        if self.global_rank:
            metric.update(torch.arange(self.global_rank))
        self.result = metric.compute().tolist()


def compute_in_a_hook():
    stock_sync, model = CatMetric.sync_context, Local()
    make_trainer().test(model, numbers(3, 1), verbose=False)
    assert CatMetric.sync_context is stock_sync
    return model.result


def test_a_metric_that_nothing_holds_is_fused_as_it_syncs(ranks):
    assert ranks.run(compute_in_a_hook) == [[0, 0, 1]] * 3


class Scoring(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def test_dataloader(self):
        return numbers(7, 1)


class ScoredByItsData(Scripted):
    def test_step(self, batch):
        all_gather(batch)
        self.trainer.datamodule.mean.update(batch)

    def on_test_epoch_end(self):
        self.log("mean", self.trainer.datamodule.mean.compute())


def score_in_the_datamodule():
    return make_trainer().test(ScoredByItsData(), Scoring(), verbose=False)


def test_a_metric_of_the_datamodule_holds_no_stand_in(ranks):
    assert ranks.run(score_in_the_datamodule) == [[{"mean": 3}]] * 3
