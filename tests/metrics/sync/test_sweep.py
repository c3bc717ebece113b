"""Each stock metric on uneven ranks equals itself in one process."""

import pytest
import torch
from torchmetrics import Metric, PearsonCorrCoef

from lightning_gather.metrics import fuse_sync
from tests.checks import assert_close
from tests.metrics.catalogue import FIELDS
from tests.metrics.feeding import counted, feed, never, own


def alone(metric):
    for module in metric.modules():
        if isinstance(module, Metric):
            module.distributed_available_fn = never
    return metric


def sweep(field):
    faults, most_calls = [], 0
    for name, (make, batch) in FIELDS[field].items():
        torch.manual_seed(0)
        batches = [batch(size) for size in (8, 5, 6, 7)]
        expected = feed(alone(make()), batches).compute()
        for split in ((3, 0, 1), (0, 0, 4)):
            result, calls = counted(feed(fuse_sync(make()), own(batches, split)).compute)
            most_calls = max(most_calls, calls)
            try:
                torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-6)
            except AssertionError as error:
                faults.append((name, split, str(error)))
    return faults, most_calls


@pytest.mark.parametrize("field", FIELDS)
def test_uneven_ranks_equal_one_process(ranks, field):
    for faults, most_calls in ranks.run(sweep, field):
        assert faults == []
        assert most_calls <= 3  # a header, and a message to each peer if the states are large


def correlate(pairs):
    return feed(fuse_sync(PearsonCorrCoef()), own(pairs[..., None], (1, 1, 1))).compute()


def test_a_correlation_of_one_sample_a_rank(ranks):
    pairs = torch.randn(3, 2)
    assert_close(ranks.run(correlate, pairs), [torch.corrcoef(pairs.T)[0, 1]] * 3, 1e-5)


def test_the_sweep_is_wide():
    assert len({name.partition("(")[0] for field in FIELDS.values() for name in field}) >= 90
