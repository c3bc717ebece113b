import functools

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
from torchmetrics import SumMetric

from lightning_gather import all_gather
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.strategies import GatherDDPStrategy
from tests.strategies.models import BOTH_GRAD_MODES, Judge, evaluate
from tests.trainers import make_trainer, sharding_warnings

LOADERS = [
    DataLoader(range(7), 2),
    DataLoader(range(13), 1, shuffle=True),
    DataLoader(range(2), 4),
    [DataLoader(range(1), 1), DataLoader(range(5), None), DataLoader(range(10), 3)],
    DataLoader(range(30), 1, sampler=SubsetRandomSampler([3, 1, 20, 8, 0])),
]


def evaluate_each(**options):
    stages = ["test", "validate"] * 3
    return [evaluate(*case, **options) for case in zip(LOADERS, stages, strict=False)]


@functools.cache
def on_one_device():
    return evaluate_each()


def assert_as_one_device(by_rank):
    for index, (expected, samples, _, _) in enumerate(on_one_device()):
        logged, seen, _, warned = zip(*(results[index] for results in by_rank), strict=True)
        assert logged[0] == [pytest.approx(values) for values in expected]
        assert logged == logged[:1] * len(by_rank)
        assert seen == (samples,) * len(by_rank)
        assert not any(warned)


@BOTH_GRAD_MODES
@pytest.mark.parametrize("world", [1, 2, 4, 3])
def test_evaluation_is_that_of_one_device(ranks, world, backend):
    assert_as_one_device(
        ranks.run(evaluate_each, enable_progress_bar=True, world=world, world_backend=backend)
    )


def evaluate_unfused():
    return [evaluate(loader, strategy=GatherDDPStrategy(fuse_metrics=False)) for loader in LOADERS]


def test_stock_sync_survives_a_rank_with_no_sample(ranks):
    assert_as_one_device(ranks.run(evaluate_unfused))


def test_padding_is_counted_only_with_exact_eval_off(ranks):
    loader = DataLoader(range(7), 2)
    (exact,), *_ = ranks.run(evaluate, loader)[0]
    (padded,), *_, warned = ranks.run(
        evaluate, loader, "test", GatherDDPStrategy(exact_eval=False)
    )[0]
    assert (exact["accuracy"], exact["mean"]) == pytest.approx((2 / 7, 3))
    assert padded["accuracy"] == pytest.approx(4 / 9)
    assert "Using `DistributedSampler`" in warned[0]


def evaluate_special_loaders():
    own = DataLoader(range(10), 1, sampler=DistributedSampler(range(10)), num_workers=1)
    unordered = DataLoader(range(4), 1, num_workers=2, in_order=False)
    limited = evaluate(DataLoader(range(7), 1), limit_test_batches=2)
    return evaluate(own)[0][0]["mean"], evaluate(unordered)[1], limited[1]


def test_own_samplers_workers_and_batch_limits(ranks):
    assert ranks.run(evaluate_special_loaders) == [(4.5, [0, 1, 2, 3], list(range(6)))] * 3


def predict_on_used_loaders():
    model, outputs = Judge(), GatherOutputs()
    trainer = make_trainer(callbacks=[outputs])
    combined = CombinedLoader([DataLoader(range(7), 2), DataLoader(range(4), 1)], "sequential")
    for _ in range(2):  # Lightning puts the sharded loaders into the user's own CombinedLoader
        trainer.test(model, combined, verbose=False)
    trainer.predict(model, trainer.test_dataloaders)
    return model.samples, [outputs.result("predict", index).tolist() for index in (0, 1)]


def test_a_loader_that_was_sharded_can_be_used_again(ranks):
    expected = [list(range(7)), list(range(4))]
    assert ranks.run(predict_on_used_loaders) == [(sorted([*range(7), *range(4)]), expected)] * 3


def fit():
    model, trainer = Judge(), make_trainer(max_epochs=2, enable_progress_bar=True)
    trainer.fit(model, DataLoader(range(7), 2), [DataLoader(range(2), 2), DataLoader(range(4), 1)])
    means = [trainer.callback_metrics[f"mean/dataloader_idx_{index}"].item() for index in (0, 1)]
    return model.trained.compute().item(), model.samples, means


@BOTH_GRAD_MODES
def test_a_fit_counts_each_sample_once(ranks, backend):
    results = ranks.run(fit, world_backend=backend)
    assert results == [(2 * 7, [0, 0, 1, 1, 2, 3], [0.5, 1.5])] * 3


class Recorder(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.batches = []

    def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, *_):
        assert prediction.tolist() == batch_indices
        self.batches.append(batch_indices)

    def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
        assert [batch.tolist() for batch in predictions] == batch_indices[0] == self.batches


class Gathering(Judge):
    def predict_step(self, batch):
        all_gather(batch)  # raises unless the steps are equal
        return batch


def predict(size, batch_size):
    writer, outputs = Recorder(), GatherOutputs()
    with sharding_warnings() as warned:
        trainer = make_trainer(callbacks=[writer, outputs], enable_progress_bar=True)
        batches = trainer.predict(Gathering(), DataLoader(range(size), batch_size))
    assert [batch.tolist() for batch in batches] == writer.batches
    assert (outputs.result("predict").tolist(), warned) == (list(range(size)), [])
    return writer.batches


@pytest.mark.parametrize(
    ("size", "batch_size", "expected"),
    [
        (7, 2, [[[0, 1], [6]], [[2, 3]], [[4, 5]]]),
        (4, 1, [[[0], [3]], [[1]], [[2]]]),
        (2, 2, [[[0, 1]], [], []]),
    ],
)
def test_predictions_hold_no_stand_in(ranks, size, batch_size, expected):
    assert ranks.run(predict, size, batch_size) == expected


def predict_items():
    outputs, model = GatherOutputs(), Judge()
    items = make_trainer(callbacks=[outputs]).predict(model, DataLoader(range(4), None))
    return items, model.steps, outputs.result("predict").tolist()


def test_prediction_without_batches(ranks):
    assert ranks.run(predict_items) == [(own, len(own), [0, 1, 2, 3]) for own in ([0, 3], [1], [2])]


class Counting(L.Callback):
    def __init__(self):
        self.count = SumMetric()

    def on_test_batch_end(self, trainer, pl_module, outputs, *_):
        self.count.update(len(outputs))
        pl_module.log("by_callback", outputs.float().mean(), sync_dist=True)


class Keeping(Judge):
    def __init__(self):
        super().__init__()
        self.careless, self.careful = {"ids": []}, []

    def on_test_batch_end(self, outputs, *_):
        self.careless["ids"].append(outputs)
        if not self.trainer.strategy.in_stand_in_step:
            self.careful += outputs.tolist()
        self.log("unsynced", 1.0)
        self.log("also_on_step", outputs.float().mean(), on_step=True, sync_dist=True)


def run_with_side_effects():
    model, callback = Keeping(), Counting()
    with sharding_warnings() as warned:
        trainer = make_trainer(callbacks=[callback])
        for _ in range(2):
            (logged,) = trainer.test(model, DataLoader(range(2), 2), verbose=False)
    values = [logged[key] for key in ("by_callback", "also_on_step_epoch", "unsynced")]
    assert values == pytest.approx([0.5, 0.5, 1])
    assert callback.count.compute() == 2 * 2
    return model.careful, torch.cat(model.careless["ids"]).tolist(), warned


def test_hooks_log_exactly_and_a_list_that_they_fill_has_each_row_once(ranks):
    own = [0, 1, 0, 1]
    assert ranks.run(run_with_side_effects) == [(own, own, []), ([], [], []), ([], [], [])]


class Pairing(Judge):
    def test_step(self, batch, batch_idx):
        assert torch.equal(batch["a"], batch["b"])
        return super().test_step(batch["a"], batch_idx)


class Fetching(Judge):
    def test_step(self, dataloader_iter):
        return super().test_step(*next(dataloader_iter))


def evaluate_unusual_steps(batch_size):
    loader = DataLoader(range(7), batch_size)
    combined = CombinedLoader({"a": loader, "b": loader}, "max_size")
    return [
        evaluate(*case)[1::2]
        for case in [(combined, "test", "ours", Pairing), (loader, "test", "ours", Fetching)]
    ]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_combined_loaders_and_dataloader_iter(ranks, batch_size):
    assert ranks.run(evaluate_unusual_steps, batch_size) == [[(list(range(7)), [])] * 2] * 3
