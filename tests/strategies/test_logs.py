"""`self.log` over several ranks: values are matched by name."""

import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torchmetrics import MaxMetric, MeanMetric, SumMetric

from lightning_gather import GatherMismatchError
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import error_of, recorded_calls, the_same_error
from tests.strategies.models import Scripted, numbers, run_script
from tests.trainers import make_trainer

STAGES = pytest.mark.parametrize("stage", ["fit", "test"])
BY_EPOCH = {"on_step": False, "on_epoch": True}
SYNCED = BY_EPOCH | {"sync_dist": True}


def log_in_any_order(module, batch):
    values = [("news", 1.0), ("code", 100.0)]
    metrics = [("sum", module.sum), ("max", module.max)]
    for _, metric in metrics:
        metric.update(batch)
    for name, value in (values + metrics)[:: -1 if module.global_rank else 1]:
        module.log(name, value, **SYNCED)


@STAGES
def test_the_order_of_keys_does_not_matter(ranks, stage):
    state = {"sum": SumMetric(), "max": MaxMetric()}
    logged = ranks.run(run_script, log_in_any_order, numbers(8, 2), stage, state=state, world=2)
    assert logged == [({"news": 1, "code": 100, "sum": 28, "max": 7}, [])] * 2


def log_rarely(module, batch):
    module.log("common", batch.mean(), **SYNCED)
    if batch == 3:
        module.log("rare", batch.mean(), **SYNCED)
        module.log("rare_unsynced", batch.mean(), **BY_EPOCH)
        module.mean.update(batch)
        module.log("rare_metric", module.mean, **BY_EPOCH)
    if batch in (1, 2, 4):
        for reduction in ("mean", "sum", "min", "max"):
            module.log(reduction, batch.mean(), reduce_fx=reduction, **SYNCED)


@STAGES
def test_a_key_is_reduced_over_the_ranks_that_logged_it_and_all_get_it(ranks, stage):
    options = {"state": {"mean": MeanMetric()}, "max_epochs": 2, "enable_progress_bar": True}
    results = ranks.run(run_script, log_rarely, numbers(8, 1), stage, world=2, **options)
    expected = dict.fromkeys(["rare", "rare_unsynced", "rare_metric"], 3)
    expected |= {"common": 3.5, "mean": 7 / 3, "sum": 7, "min": 1, "max": 4}
    assert results == [(pytest.approx(expected), [])] * 2


def log_by_sample(module, batch):
    module.log(f"sample{int(batch)}", batch.mean(), sync_dist=True)


def test_each_loader_has_its_own_keys(ranks):
    results = ranks.run(run_script, log_by_sample, [numbers(2, 1), numbers(1, 1), numbers(4, 1)])
    expected = {
        f"sample{sample}/dataloader_idx_{index}": sample
        for index, size in enumerate([2, 1, 4])
        for sample in range(size)
    }
    assert results == [(expected, [])] * 3


def log_each_step(module, batch):
    module.log("mean", batch.mean(), on_step=True, on_epoch=True, sync_dist=True)
    module.log("max", batch.max(), on_step=True, on_epoch=False, sync_dist=True, reduce_fx="max")


class StepValues(L.Callback):
    def __init__(self):
        self.seen = []

    def on_test_batch_end(self, trainer, *_):
        self.seen.append([trainer.logged_metrics[key].item() for key in ("mean_step", "max")])


def values_by_step(loader):
    callback = StepValues()
    logged, _ = run_script(log_each_step, loader, callbacks=[callback])
    return callback.seen, logged


@pytest.mark.parametrize(
    ("size", "batch_size", "by_step"), [(5, 2, [[2, 4]]), (5, 1, [[1, 2], [3.5, 4]])]
)
def test_a_steps_value_is_that_of_the_joined_batches(ranks, size, batch_size, by_step):
    for seen, logged in ranks.run(values_by_step, numbers(size, batch_size))[:2]:
        assert seen == [pytest.approx(values) for values in by_step]
        assert logged == pytest.approx({"mean": 2, "mean_epoch": 2})


def sync_other_names(module, batch):
    module.log("odd" if module.global_rank % 2 else "even", 1.0, on_step=True, sync_dist=True)


def sync_on_one_rank(module, batch):
    if module.global_rank == 1:
        module.log("odd", 1.0, on_step=True, sync_dist=True)


def sync_one_more_later(module, batch):
    module.log("loss", 1.0, on_step=True, sync_dist=True)
    if module.global_rank == 1 and module.batch_idx == "1":
        module.log("odd", 1.0, on_step=True, sync_dist=True)


@STAGES
@pytest.mark.parametrize("step", [sync_other_names, sync_on_one_rank, sync_one_more_later])
def test_step_values_with_different_keys_raise_on_all_ranks(ranks, stage, step):
    errors = ranks.run(error_of, run_script, step, numbers(9, 1), stage)
    message = the_same_error(errors, GatherMismatchError)
    assert "self.log('odd', on_step=True, sync_dist=True) on rank 1" in message
    assert "With on_step=False, ranks may log different keys" in message


def reduce_differently(module, batch):
    module.log("loss", 1.0, reduce_fx="sum" if module.global_rank else "mean", sync_dist=True)


def test_different_reductions_of_a_key_raise_on_all_ranks(ranks):
    errors = ranks.run(error_of, run_script, reduce_differently, numbers(3, 1))
    assert "mean on rank 0 but sum on ranks 1-2" in the_same_error(errors, GatherMismatchError)


def log_own_metric(module, batch):
    if module.global_rank == 0:
        module.own = MeanMetric()
        module.own.update(batch)
        module.log("own", module.own, metric_attribute="own")


def test_a_logged_metric_that_other_ranks_lack_raises_on_all_ranks(ranks):
    errors = ranks.run(error_of, run_script, log_own_metric, numbers(3, 1))
    assert "Make the metric on every rank" in the_same_error(errors, ValueError)


class Improving(Scripted):
    """The mean over all samples falls in each epoch, but that of rank 0's samples rises."""

    def validation_step(self, batch):
        slope = torch.where(batch % 3 == 0, 1, -1)
        self.log("loss", (slope * self.current_epoch).double().mean())


def stop_early(sync_logs=None):
    stopping = EarlyStopping("loss", patience=1)
    strategy = GatherDDPStrategy(sync_logs=sync_logs)
    trainer = make_trainer(strategy, callbacks=[stopping], max_epochs=4)
    trainer.fit(Improving(), numbers(3, 1), numbers(5, 1))
    return trainer.current_epoch, trainer.callback_metrics["loss"].item()


def test_early_stopping_follows_all_samples(ranks):
    assert stop_early() == (4, pytest.approx(-0.6))
    assert ranks.run(stop_early) == [(4, pytest.approx(-0.6))] * 3
    assert ranks.run(stop_early, False) == [(2, 1), (2, -1), (2, -1)]


def pickle_the_monitor(module, batch):
    module.log("loss", 1.0, **SYNCED)
    assert pickle.loads(pickle.dumps(module.trainer.early_stopping_callback)).patience == 5


def test_a_monitor_can_be_pickled_during_a_fit(ranks):
    callbacks = [EarlyStopping("loss", patience=5)]
    results = ranks.run(run_script, pickle_the_monitor, numbers(3, 1), "fit", callbacks=callbacks)
    assert results == [({"loss": 1}, [])] * 3


class ReadingAlone(Scripted):
    """Rank 0 reads the values between two calls of ``self.log``, as a printout would."""

    def on_train_epoch_end(self):
        self.log("before", float(self.global_rank))
        if self.global_rank == 0:
            self.read = self.trainer.callback_metrics["before"].item()
        self.log("after", 2.0 * self.global_rank)
        self.total.update(self.global_rank)
        self.log("total", self.total)

    on_test_epoch_end = on_train_epoch_end


def read_alone(stage):
    model = ReadingAlone(total=SumMetric(), read=None)
    trainer = make_trainer(GatherDDPStrategy(sync_logs=True), enable_progress_bar=True)
    getattr(trainer, stage)(model, numbers(3, 1))
    return model.read, {key: value.item() for key, value in trainer.callback_metrics.items()}


@STAGES
def test_one_rank_alone_may_read_the_values(ranks, stage):
    logged = {"before": 1, "after": 2, "total": 3}
    assert ranks.run(read_alone, stage) == [(1, logged), (None, logged), (None, logged)]


def log_apart(module, batch):
    module.log("own", batch.mean())
    module.log("first", batch.mean(), sync_dist=True, rank_zero_only=True)


def test_values_that_are_not_synced_stay_with_their_rank(ranks):
    strategy = GatherDDPStrategy(sync_logs=False)
    logged = [each for each, _ in ranks.run(run_script, log_apart, numbers(6, 2), "test", strategy)]
    assert logged == [{"own": mean, "first": mean} for mean in (0.5, 2.5, 4.5)]


def log_many(module, batch):
    for index, metric in enumerate(module.metrics):
        metric.update(batch)
        module.log(f"metric{index}", metric)
        module.log(f"tensor{index}", batch.mean(), sync_dist=True)


def count_collectives(keys):
    state = {"metrics": torch.nn.ModuleList(MeanMetric() for _ in range(keys))}
    with recorded_calls() as calls:
        logged, _ = run_script(log_many, numbers(6, 2), state=state)
    assert list(logged.values()) == [2.5] * 2 * keys
    return len(calls)


def test_the_collectives_of_an_epoch_do_not_grow_with_its_keys(ranks):
    assert ranks.run(count_collectives, 10) == ranks.run(count_collectives, 1)
