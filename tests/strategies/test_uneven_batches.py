"""Modules that meet last batches of different sizes, which Lightning's padding would hide."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import Metric, R2Score

from lightning_gather import GatherMismatchError
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import error_of, the_same_error
from tests.strategies.models import BOTH_GRAD_MODES, Scripted, numbers, run_script
from tests.trainers import make_trainer, sharding_warnings


def regress(module, batch):
    module.r2(batch + batch.sin() * 9, batch)  # raises on a single sample
    module.log("r2", module.r2)


def test_a_metric_that_needs_two_samples_in_each_step(ranks):
    expected, _ = run_script(regress, numbers(52, 8), state={"r2": R2Score()})
    results = ranks.run(run_script, regress, numbers(52, 8), state={"r2": R2Score()})
    assert results == [(pytest.approx(expected), [])] * 3


def scene(index, shift):
    corners = torch.arange(index % 3 + 1.0)[:, None].repeat(1, 2) * 20 + shift
    return {"boxes": torch.cat([corners, corners + 10], 1), "labels": torch.arange(len(corners))}


class Detector(Scripted):
    def on_validation_epoch_start(self):
        if self.held is None:
            self.held = {"boxes": {"map": self.make()}}

    def validation_step(self, batch):
        images = [int(index) for index in batch]
        guesses = [scene(i, i / 3) | {"scores": torch.full([i % 3 + 1], i / 11)} for i in images]
        self.held["boxes"]["map"].update(guesses, [scene(i, 0) for i in images])

    def on_validation_epoch_end(self):
        self.log("map", self.held["boxes"]["map"].compute()["map"])


def detect(is_late):
    from torchmetrics.detection import MeanAveragePrecision as Precision

    model = Detector(make=Precision, held=None if is_late else {"boxes": {"map": Precision()}})
    return make_trainer().validate(model, numbers(11, 2), verbose=False)[0]["map"]


@pytest.mark.parametrize("is_late", [False, True], ids=["nested", "made in a hook"])
def test_a_metric_with_an_item_for_each_image(ranks, is_late):
    pytest.importorskip("pycocotools")
    expected = detect(is_late)
    assert 0 < expected < 1
    assert ranks.run(detect, is_late) == [pytest.approx(expected)] * 3


class Items(Metric):
    def __init__(self, reduction):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx=reduction)

    def update(self, values):
        self.values.extend(values.split(1))

    def compute(self):
        return torch.tensor(float(self.values.numel()))


def keep_outliers(module, batch):
    if (batch > 100).any():
        module.items.update(batch)
    module.log("outliers", module.items)


def test_a_cat_state_that_no_rank_filled_is_an_empty_tensor(ranks):
    results = ranks.run(run_script, keep_outliers, numbers(7, 2), state={"items": Items("cat")})
    assert [logged for logged, _ in results] == [{"outliers": 0}] * 3


def keep_items(module, batch):
    module.items.update(batch)


def keep_unfused(reduction):
    strategy, state = GatherDDPStrategy(fuse_metrics=False), {"items": Items(reduction)}
    return run_script(keep_items, numbers(11, 2), strategy=strategy, state=state)[1]


def test_lists_on_which_the_stock_sync_would_abort_get_a_warning_first(ranks):
    assert ranks.run(keep_unfused, "cat") == [[]] * 3
    (warning,), *_ = ranks.run(keep_unfused, None)
    assert "different numbers of items in Scripted.items" in warning


def gather_rows(module, batch):
    dist.all_gather([torch.empty_like(batch) for _ in range(dist.get_world_size())], batch)


def gather_directly():
    with sharding_warnings():
        error = error_of(make_trainer().test, Scripted(gather_rows), numbers(20, 4))
    assert run_script(gather_rows, numbers(21, 4)) == ({}, [])  # even batches; the group lives
    run_script(gather_rows, numbers(20, 4), strategy=GatherDDPStrategy(exact_eval=False))
    return error


@BOTH_GRAD_MODES
def test_a_direct_gather_of_uneven_rows_raises_with_the_cure(ranks, backend):
    errors = ranks.run(gather_directly, world_backend=backend)
    message = the_same_error(errors, GatherMismatchError)
    assert "3 elements on ranks 0-1 but 2 elements on rank 2" in message
    assert "Use lightning_gather.all_gather" in message


def sum_rows(module, batch):
    dist.all_reduce(total := batch.sum())
    module.log("sum", total / dist.get_world_size(), reduce_fx="sum")


def test_a_direct_collective_of_one_size_runs(ranks):
    assert (
        ranks.run(run_script, sum_rows, numbers(20, 4)) == [(pytest.approx({"sum": 190}), [])] * 3
    )


def fit_with_buffers():
    model = Scripted()
    model.register_buffer("broadcast_by_ddp", torch.zeros(1))
    with sharding_warnings() as warned:
        make_trainer().fit(model, numbers(3, 1), [numbers(4, 4), DataLoader(range(1))])
    return warned


def test_ddps_own_broadcast_gets_no_warning(ranks):
    assert ranks.run(fit_with_buffers) == [[]] * 3
