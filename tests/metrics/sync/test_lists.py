"""A gather metric in one process behaves as any Metric does."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

from lightning_gather import Rows
from lightning_gather.metrics import EmbeddingRetrieval, KNNAccuracy, fuse_sync
from lightning_gather.metrics._sync import _lists
from tests.checks import assert_same
from tests.metrics.echo import Echo, QuickEcho, batch, updated


@pytest.mark.parametrize("cls", [Echo, QuickEcho])
def test_forward_returns_the_batch_and_accumulates(cls):
    metric = updated([(0, 1)], cls)
    first = metric.ids[0]
    assert_same(metric(**batch(2, 3)), batch(2, 3))
    assert metric.ids[0] is first  # earlier updates are not cloned
    assert_same(metric.compute(), batch(0, 1, 2, 3))


@pytest.mark.parametrize("cls", [Echo, QuickEcho])
def test_a_failure_loses_nothing(cls):
    metric = updated([(0, 1)], cls)
    for call in (metric.update, metric):
        with pytest.raises(ValueError, match="refused"):
            call(torch.ones(1), "refused")
    metric.fails = True
    for call in (metric.compute, lambda: metric(**batch(9))):
        with pytest.raises(ZeroDivisionError):
            call()
    metric.fails = False
    metric.update(**batch(2))
    assert_same(metric.compute(), batch(0, 1, 2))


def test_states_leave_the_graph():
    metric = Echo(compute_on_cpu=True)
    metric.update([1], {"x": Rows([torch.ones(2, requires_grad=True) * 2])})
    assert not metric.details[0]["x"][0].requires_grad


def test_it_behaves_as_any_metric():
    metric = updated([(0, 1)], QuickEcho)
    restored = QuickEcho()
    restored.load_state_dict(metric.state_dict())
    for clone in (metric.clone(), pickle.loads(pickle.dumps(metric)), restored):
        clone.merge_state(updated([(2,)], QuickEcho))
        assert_same(clone.compute(), batch(2, 0, 1))
    assert metric in set(torch.nn.Sequential(metric).modules())
    assert_same(metric.half().compute(), batch(0, 1))
    assert metric.to("meta").details[0]["boxes"][1].is_meta
    metric.reset()
    assert metric.metric_state == {"ids": [], "details": []}


def test_manual_sync_and_reset():
    metric = updated([(0, 1)])
    metric.sync()
    assert_same(metric.ids, batch(0, 1)["ids"])
    metric.reset()
    assert metric.ids == []


@pytest.mark.parametrize("cls", [Echo, QuickEcho])
@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_logged_step_does_not_revisit_earlier_ones(cls, on_cpu):
    metric, visits, lists = cls(compute_on_cpu=on_cpu), [], []
    for step in range(6):
        with mock.patch.object(_lists, "tree_map", wraps=_lists.tree_map) as walk:
            metric(**batch(step))
            metric.to("cpu")  # as `self.log` does
        visits.append(walk.call_count)
        lists.append(metric.ids)
    assert len(set(visits)) == len(set(map(id, lists))) == 1
    assert_same(metric.compute(), batch(*range(6)))


def test_later_items_and_other_destinations_are_moved():
    metric = updated([(0,)]).to("cpu")
    assert metric.to(torch.float64).details[0]["boxes"][0].dtype == torch.float64
    metric.to("meta").update(**batch(1))
    assert all(ids.is_meta for ids in metric.to("meta").ids)
    assert updated([(0,)], compute_on_cpu=True).to("meta").ids[0].is_cpu


def test_merge_state_leaves_the_other_metric_alone():
    metric, other = updated([(0,)]), Echo()
    other(**batch(1, 2))
    metric.merge_state(other)
    metric.merge_state(other.metric_state)
    assert_same((metric.compute(), other.compute()), (batch(1, 2, 1, 2, 0), batch(1, 2)))
    with pytest.raises(ValueError, match="Expected state variable details"):
        metric.merge_state({"ids": []})
    assert_same(metric.compute(), batch(1, 2, 1, 2, 0))


@pytest.mark.parametrize("cls", [Echo, QuickEcho])
@pytest.mark.parametrize("groups", [True, False, [["a", "b"]]], ids=str)
@pytest.mark.parametrize("convert", [fuse_sync, lambda stock: stock], ids=["fused", "stock"])
def test_twins_in_a_collection(cls, groups, convert):
    collection = convert(MetricCollection({"a": cls(), "b": cls()}, compute_groups=groups))
    for _ in range(2):
        for step, call in enumerate([collection.update, collection, collection, collection.update]):
            call(**batch(step))
        result = collection.compute()
        assert_same([result["a_details"], result["b_details"]], [batch(0, 1, 2, 3)["details"]] * 2)
        collection.reset()


def test_a_sync_function_is_refused():
    with pytest.raises(ValueError, match="takes no dist_sync_fn"):
        Echo(dist_sync_fn=print)
    with pytest.raises(ValueError, match="take no dist_sync_fn"):
        Echo().sync(dist_sync_fn=print)


def test_the_searches_resume_from_a_weights_only_checkpoint(tmp_path):
    def make():
        metrics = torch.nn.ModuleList([EmbeddingRetrieval(1), KNNAccuracy(1)])
        for metric in metrics:
            metric.persistent(True)
        return metrics

    saved, loaded, rows, ids = make(), make(), torch.randn(3, 2), np.array(["a", "b", "a"])
    saved[0](rows, rows, document_ids=ids)
    saved[1](rows, list(np.arange(3) % 2))
    torch.save(saved.state_dict(), tmp_path / "states")
    loaded.load_state_dict(torch.load(tmp_path / "states", weights_only=True))
    assert [each.compute() for each in loaded] == [each.compute() for each in saved]
