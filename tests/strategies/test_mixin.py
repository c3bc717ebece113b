import pickle
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import ModelParallelStrategy, StrategyRegistry
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy

from lightning_gather import all_gather
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.collectives._routing import find_route
from lightning_gather.strategies import GatherDDPStrategy, GatherStrategyMixin
from tests.checks import error_of
from tests.trainers import make_trainer, sharding_warnings


class Judge(L.LightningModule):
    """Right on samples 0 and 1 alone."""

    def __init__(self):
        super().__init__()
        self.accuracy, self.weight = BinaryAccuracy(), torch.nn.Parameter(torch.ones(()))
        self.seen, self.trained_on = [], []

    def test_step(self, batch):
        self.seen += all_gather(batch).tolist()  # hangs or raises unless steps are equal
        self.accuracy.update(batch < 2, torch.ones_like(batch))
        self.log("accuracy", self.accuracy)
        self.log("mean", batch.double().mean(), sync_dist=True)
        return batch

    validation_step = test_step

    def predict_step(self, batch):
        return batch

    def training_step(self, batch):
        self.trained_on += batch.tolist()
        return self.weight * 0

    def configure_model(self):
        """ModelParallelStrategy asks for this hook."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def evaluate(loader, strategy="ours", stage="test"):
    model = Judge()
    with sharding_warnings() as warned:
        trainer = make_trainer(strategy, enable_progress_bar=True)
        for _ in range(2):
            model.seen = []
            (logged,) = getattr(trainer, stage)(model, loader, verbose=False)
    return logged, sorted(model.seen), warned


@pytest.mark.parametrize("world_backend", ["gloo", "cpu:gloo"], ids=["no_grad", "inference_mode"])
@pytest.mark.parametrize(
    ("size", "stage", "options"),
    [(7, "test", {}), (10, "validate", {}), (13, "test", {"shuffle": True, "num_workers": 1})],
)
def test_evaluation_is_that_of_one_device(ranks, world_backend, size, stage, options):
    loader = DataLoader(range(size), 2, **options)
    for logged, seen, warned in ranks.run(
        evaluate, loader, stage=stage, world_backend=world_backend
    ):
        assert logged == pytest.approx({"accuracy": 2 / size, "mean": (size - 1) / 2})
        assert (seen, warned) == (list(range(size)), [])


def test_exact_eval_off_is_lightnings_padding(ranks):
    logged, _, warned = ranks.run(
        evaluate, DataLoader(range(7), 2), GatherDDPStrategy(exact_eval=False)
    )[0]
    assert logged["accuracy"] == pytest.approx(4 / 9)
    assert "Using `DistributedSampler`" in warned[0]


@pytest.mark.parametrize(
    ("size", "batch_size", "cure"), [(7, 1, "a batch size of at least 2"), (2, 2, "fewer ranks")]
)
def test_it_warns_once_where_it_cannot_be_exact(ranks, size, batch_size, cure):
    (_, seen, (warning,)), *others = ranks.run(evaluate, DataLoader(range(size), batch_size))
    assert set(seen) == set(range(size))
    assert cure in warning
    assert [warned for *_, warned in others] == [[], []]


def fit():
    model, trainer = Judge(), make_trainer(num_sanity_val_steps=0)
    trainer.fit(model, DataLoader(range(7), 2), DataLoader(range(7), 2))
    return len(model.trained_on), sorted(model.seen)


def test_training_keeps_lightnings_sampler(ranks):
    assert ranks.run(fit) == [(3, list(range(7)))] * 3


class IndexRecorder(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
        self.indices = batch_indices[0]


def predict():
    writer = IndexRecorder("epoch")
    batches = make_trainer(callbacks=[writer]).predict(Judge(), DataLoader(range(7), 2))
    assert writer.indices == [batch.tolist() for batch in batches]
    return writer.indices


def test_predict_returns_the_local_batches_in_equal_steps(ranks):
    assert ranks.run(predict) == [[[0, 3], [6]], [[1], [4]], [[2], [5]]]


class RouteProbe(Judge):
    def test_step(self, batch):
        group = find_route().header_channel.group
        assert group is not dist.group.WORLD
        assert find_route(dist.group.WORLD) is find_route()
        self.timeout = group._get_backend(torch.device("cpu")).options._timeout
        if batch[0] >= 9:
            raise ZeroDivisionError


def run_repeatedly():
    groups, model = dist.get_pg_count(), RouteProbe()
    live = len(dist.distributed_c10d._world.pg_map)
    trainer = make_trainer(GatherDDPStrategy(timeout=timedelta(seconds=17)))
    trainer.test(model, DataLoader(range(6), 2))
    assert isinstance(error_of(trainer.test, model, DataLoader(range(9, 15), 2)), ZeroDivisionError)
    assert dist.get_pg_count() == groups + 2
    assert len(dist.distributed_c10d._world.pg_map) == live
    assert find_route().header_channel.group is dist.group.WORLD
    assert "_prepare_dataloader" not in vars(trainer._data_connector)
    return model.timeout


def test_the_side_group_shares_the_timeout_and_does_not_leak(ranks):
    assert ranks.run(run_repeatedly) == [timedelta(seconds=17)] * 3


class GatherModelParallel(GatherStrategyMixin, ModelParallelStrategy):
    pass


def evaluate_on_a_mesh(data_parallel):
    strategy = GatherModelParallel(data_parallel, 3 // data_parallel)
    callback, model = GatherOutputs(), Judge()
    make_trainer(strategy, callbacks=[callback]).test(model, DataLoader(range(7), 2))
    return sorted(model.seen), callback.result("test").tolist()


@pytest.mark.parametrize("data_parallel", [1, 3])
def test_only_data_parallel_ranks_gather_from_each_other(ranks, data_parallel):
    assert ranks.run(evaluate_on_a_mesh, data_parallel) == [(list(range(7)),) * 2] * 3


def test_by_name_and_through_pickle():
    assert type(L.Trainer(strategy="ddp_gather", logger=False).strategy) is GatherDDPStrategy
    GatherDDPStrategy.register_strategies(StrategyRegistry)
    assert not pickle.loads(pickle.dumps(GatherDDPStrategy(exact_eval=False))).exact_eval
