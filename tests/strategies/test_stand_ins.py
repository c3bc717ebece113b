"""Steps for which some ranks have no sample: they sit out, unless another rank needs a partner."""

import types

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_gather import all_gather, global_mean
from lightning_gather.losses import info_nce_loss
from tests.checks import error_of
from tests.strategies.models import BOTH_GRAD_MODES, Scripted, numbers, run_script
from tests.trainers import make_trainer, sharding_warnings


def run_test(step, loader, runs=1, **state):
    model = Scripted(step, **state)
    with sharding_warnings() as warned:
        trainer = make_trainer()
        for _ in range(runs):
            trainer.test(model, loader, verbose=False)
    return model, warned


def add_up(module, batch):
    module.count += len(batch)
    with module.path.open("a") as file:
        print(int(batch), file=file)


def count_samples(path, size):
    model, warned = run_test(add_up, numbers(size, 1), count=0, path=path)
    return model.count, warned


@pytest.mark.parametrize(("size", "counts"), [(7, [3, 2, 2]), (2, [1, 1, 0])])
def test_counters_and_files_see_each_sample_once(ranks, tmp_path, size, counts):
    assert ranks.run(count_samples, tmp_path / "seen", size) == [(count, []) for count in counts]
    assert sorted(map(int, (tmp_path / "seen").read_text().split())) == list(range(size))


def segment(module, batch):
    module.dice(batch[:, :1], batch[:, 1:])


def score_volumes():
    from monai.data import DataLoader, DistributedSampler
    from monai.metrics import DiceMetric

    volumes = torch.rand(7, 2, 4, 4, 4, generator=torch.Generator().manual_seed(0)).round()
    sampler = None
    if dist.is_initialized():
        sampler = DistributedSampler(volumes, even_divisible=False, shuffle=False)
    model, warned = run_test(segment, DataLoader(volumes, sampler=sampler), dice=DiceMetric())
    return sorted(model.dice.get_buffer().flatten().tolist()), warned


def test_monais_metric_and_uneven_sampler(ranks):
    pytest.importorskip("monai")
    rows, _ = score_volumes()
    assert len(rows) == 7
    assert ranks.run(score_volumes) == [(rows, [])] * 3


def update_mean(module, batch):
    module.mean.update(batch)


def average_with_torcheval():
    from torcheval.metrics import Mean, toolkit

    model, warned = run_test(update_mean, numbers(7, 1), mean=Mean())
    return toolkit.sync_and_compute(model.mean).item(), warned


def test_torchevals_metric(ranks):
    pytest.importorskip("torcheval")
    assert ranks.run(average_with_torcheval) == [(3, [])] * 3


def sum_directly():
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True).wait()
    return int(total)


COLLECTIVES = {
    "ours": lambda module, batch: all_gather(batch).tolist(),
    "self.all_gather": lambda module, batch: module.all_gather(batch).numel(),
    "all_reduce": lambda module, batch: sum_directly(),
    "barrier": lambda module, batch: module.trainer.strategy.barrier(),
}


def communicate_last(module, batch):
    module.means["by class"][0].update(batch)
    if module.batch_idx == "2":
        module.result = str(COLLECTIVES[module.call](module, batch))


def communicate_in_the_last_step(call):
    state = {"means": {"by class": [MeanMetric()]}, "call": call}
    model, warned = run_test(communicate_last, numbers(7, 1), **state)
    return model.means["by class"][0].compute().item(), model.result, warned


@BOTH_GRAD_MODES
@pytest.mark.parametrize(
    ("call", "result", "is_repeated"),
    [
        ("ours", [6.0], False),
        ("barrier", None, False),
        ("self.all_gather", 3, True),
        ("all_reduce", 3, True),
    ],
)
def test_a_collective_in_the_last_step_alone_gets_partners(
    ranks, backend, call, result, is_repeated
):
    means, results, warned = zip(
        *ranks.run(communicate_in_the_last_step, call, world_backend=backend), strict=True
    )
    assert (means, results) == ((3,) * 3, (str(result),) * 3)
    assert [len(each) for each in warned] == [0, is_repeated, is_repeated]
    assert all("its result includes a repeated sample" in text for text in warned[1])


def change_everything(module, batch):
    module.communicate(batch)
    module.count += 1
    module.helper.totals["sum"] += batch.sum()
    module.table[0] += 1
    module.metric.update(batch)
    module.unchanged = [1, 2]


def stand_in_with_state(communicate):
    helper = types.SimpleNamespace(totals={"sum": torch.zeros(())})
    state = {"count": 0, "helper": helper, "table": torch.zeros(2).numpy(), "metric": MeanMetric()}
    model, warned = run_test(change_everything, numbers(5, 1), 2, communicate=communicate, **state)
    return (model.count, model.table[0], helper.totals["sum"].item()), warned


@BOTH_GRAD_MODES
def test_a_stand_in_is_undone_unless_it_has_gathered_rows(ranks, backend):
    results = ranks.run(stand_in_with_state, global_mean, world_backend=backend)
    assert results == [((4, 4, 6), []), ((4, 4, 10), []), ((2, 2, 4), [])]
    results = ranks.run(stand_in_with_state, all_gather, world_backend=backend)
    first, second, (warning,) = (warned for _, warned in results)
    assert first == second == []
    assert "out of Scripted.count, Scripted.helper, Scripted.table, so a sample is" in warning


def contrast(module, batch):
    loss = info_nce_loss(batch.sin(), batch.cos(), 5.0)
    module.log("loss", loss)
    module.rows.extend(batch[:, 0].tolist())


def validate_contrastively():
    rows = torch.arange(18.0, dtype=torch.float64)[:, None] * torch.arange(1, 4)
    model, trainer = Scripted(contrast, rows=[]), make_trainer()
    (logged,) = trainer.validate(model, DataLoader(rows, 8 // trainer.world_size), verbose=False)
    return logged["loss"], model.rows


def test_a_loss_over_the_batch_is_one_devices(ranks):
    loss, rows = validate_contrastively()
    losses, by_rank = zip(*ranks.run(validate_contrastively, world=2), strict=True)
    assert (losses, sorted(by_rank[0] + by_rank[1])) == (pytest.approx([loss] * 2), rows)


def make_metric_late(module, batch):
    module.late.setdefault("mean", MeanMetric()).update(batch + 1)


def average_in_a_late_metric():
    model, _ = run_test(make_metric_late, numbers(2, 1), late={})
    return model.late["mean"].compute().item()


def test_a_rank_with_no_sample_gets_the_metric_that_a_step_makes(ranks):
    assert ranks.run(average_in_a_late_metric) == [1.5] * 3


def count_rows(module, batch):
    module.count += len(batch)


class Dividing(Scripted):
    def on_test_end(self):
        self.mean = 1 / self.count


def divide_by_the_steps():
    with sharding_warnings() as warned:
        try:
            make_trainer().test(Dividing(count_rows, count=0), numbers(2, 1), verbose=False)
        except ZeroDivisionError:
            return "raised", warned
    return "passed", warned


def test_an_error_on_a_rank_that_took_no_step_is_explained(ranks):
    *others, (outcome, (warning,)) = ranks.run(divide_by_the_steps)
    assert (others, outcome) == ([("passed", [])] * 2, "raised")
    assert "ran no step of a loader on rank 2" in warning


def fail_last(module, batch):
    if module.batch_idx == "1":
        raise KeyError("in the last step")


def test_an_error_in_a_short_step_does_not_leave_the_others_waiting(ranks):
    errors = ranks.run(error_of, run_script, fail_last, DataLoader(range(4), 1))
    assert [type(error) for error in errors] == [KeyError] * 3
