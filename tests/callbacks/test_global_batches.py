"""A ``GlobalBatchSampler`` gives its batches' order on any number of ranks."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gather import all_gather
from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from lightning_gather.samplers import GlobalBatchSampler
from tests.callbacks.models import Reporter, per_sample, read
from tests.checks import assert_same
from tests.trainers import make_trainer, sharding_warnings

# Batches that leave ranks empty come first, in the middle and last. Sample 4 comes twice.
BATCHES = [[9], [4, 12, 0, 7, 1], [11, 2], [3, 5, 10, 4, 8, 13], [6]]
ORDER = [index for batch in BATCHES for index in batch]


def gathering(ids):
    all_gather(ids)
    return per_sample(ids)


def deliver(path, stage, report):
    callbacks = [GatherOutputs(), GatherPredictionWriter(path)]
    batches = DataLoader(range(14), batch_sampler=GlobalBatchSampler(BATCHES))
    with sharding_warnings() as warned:
        getattr(make_trainer(callbacks=callbacks), stage)(Reporter(report), [batches, batches])
    return [callbacks[0].result(stage, index) for index in (0, 1)], warned


@pytest.mark.parametrize("report", [per_sample, gathering])
@pytest.mark.parametrize("stage", ["test", "predict"])
def test_both_callbacks_give_the_order_of_one_process(ranks, tmp_path, stage, report):
    expected = [per_sample(torch.tensor(ORDER))] * 2, []
    assert_same(deliver(tmp_path / "one.parquet", stage, report), expected)
    assert_same(ranks.run(deliver, tmp_path / "three.parquet", stage, report), [expected] * 3)
    for index in (0, 1) if stage == "predict" else ():
        table = read(tmp_path / f"three_{index}.parquet")
        assert (table["id"], table) == (ORDER, read(tmp_path / f"one_{index}.parquet"))
