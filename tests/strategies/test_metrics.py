import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, Metric, MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryRecall
from torchmetrics.retrieval import RetrievalMRR
from torchmetrics.wrappers import Running

from lightning_gather.metrics import EmbeddingRetrieval, fuse_sync
from lightning_gather.strategies import GatherDDPStrategy
from lightning_gather.strategies._metrics import updates_dropped
from tests.checks import recorded_calls
from tests.strategies.models import Judge
from tests.trainers import make_trainer


class CountingCalls(Judge):
    def on_test_epoch_end(self):
        with recorded_calls() as self.calls:
            self.value = self.ranking.compute()["BinaryAUROC"].item()
        if self.global_rank == 0:
            assert self.ranking.compute()["BinaryAUROC"] == self.value  # alone, from the cache


def count_calls(fuse_metrics):
    model = CountingCalls()
    trainer = make_trainer(GatherDDPStrategy(fuse_metrics=fuse_metrics))
    trainer.test(model, DataLoader(range(10), 2), verbose=False)
    assert pickle.loads(pickle.dumps(model)).state_dict().keys() == Judge().state_dict().keys()
    return model.value, len(model.calls)


def test_a_collection_syncs_in_one_collective(ranks):
    (value, calls), *others = ranks.run(count_calls, True)
    stock_value, stock_calls = ranks.run(count_calls, False)[0]
    assert others == [(value, calls)] * 2
    assert (value, calls) == (pytest.approx(stock_value), 1)
    assert stock_calls > 10


class Unregistered(Judge):
    def on_test_start(self):
        self.by_name = {"ids": CatMetric()}

    def test_step(self, batch):
        self.by_name["ids"].update(batch)

    def on_test_epoch_end(self):
        with recorded_calls() as calls:
            self.result = self.by_name["ids"].compute().tolist(), len(calls)


def use_a_plain_dict():
    model = Unregistered()
    make_trainer().test(model, DataLoader([5, 6], 1), verbose=False)
    return model.result


def test_a_metric_that_a_hook_puts_in_a_plain_dict_is_fused_and_exact(ranks):
    assert ranks.run(use_a_plain_dict) == [([5, 6], 1)] * 3


class Retrieving(Judge):
    def __init__(self):
        super().__init__()
        self.retrieval, self.mrr = EmbeddingRetrieval(top_k=(1, 2)), RetrievalMRR()
        self.embeddings = torch.randn(2, 8, 3, generator=torch.Generator().manual_seed(0))

    def test_step(self, batch):
        self.retrieval.update(*self.embeddings[:, batch])
        self.mrr.update(self.embeddings[0, batch, 0].abs(), batch % 2 == 0, batch // 4)

    def on_test_epoch_end(self):
        self.log_dict(self.retrieval.compute() | {"mrr": self.mrr.compute()}, sync_dist=True)


def retrieve(size, fuse_metrics=True):
    strategy = GatherDDPStrategy(fuse_metrics=fuse_metrics) if dist.is_initialized() else None
    return make_trainer(strategy).test(Retrieving(), DataLoader(range(size), 1), verbose=False)[0]


@pytest.mark.parametrize(("size", "fuse_metrics"), [(8, True), (2, True), (7, False)])
def test_metrics_with_list_states_hold_no_stand_in(ranks, size, fuse_metrics):
    assert ranks.run(retrieve, size, fuse_metrics) == [pytest.approx(retrieve(size))] * 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: MetricCollection([BinaryAccuracy(), BinaryRecall(), BinaryAUROC()]),
        lambda: Running(BinaryAccuracy(), window=2),
        lambda: BinaryAccuracy() + BinaryRecall(),
        MeanMetric,
    ],
    ids=["compute groups", "Running", "composition", "mean"],
)
@pytest.mark.parametrize("call", ["update", "forward"])
@pytest.mark.parametrize("place", [0, 2])
def test_a_dropped_update_leaves_no_trace(make, call, place):
    plain, interrupted = make(), fuse_sync(make(), keep_cache=True)
    members = [each for each in interrupted.modules() if isinstance(each, Metric)]
    for step in range(3):
        if step == place:
            with torch.inference_mode(), updates_dropped(members):
                getattr(interrupted, call)(torch.rand(9), torch.arange(9) % 2)
        scores, labels = torch.rand(6), torch.arange(6) % 2
        getattr(plain, call)(scores, labels)
        getattr(interrupted, call)(scores, labels)
    torch.testing.assert_close(interrupted.compute(), plain.compute())
