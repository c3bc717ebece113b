import io

import pytest
import torch
import torch.distributed as dist
from torchmetrics import CatMetric, MaxMetric, MetricCollection, PearsonCorrCoef, SumMetric

from lightning_gather.metrics import count_loaded_states_once, fuse_sync, joined_state_dict
from tests.checks import assert_same
from tests.metrics.echo import Echo, batch
from tests.metrics.feeding import counted


def make():
    stock = MetricCollection({"a": SumMetric(), "b": SumMetric(), "max": MaxMetric()})
    members = {"stock": stock, "cat": CatMetric(), "local": SumMetric(sync_on_compute=False)}
    module = torch.nn.ModuleDict(members | {"echo": Echo()})
    for member in members.values():
        member.persistent(True)
    return module


def update(module, *values):
    for value in values:
        for name in ("stock", "cat", "local"):
            module[name].update(float(value))
        module["echo"].update(**batch(value))


def save():
    module, file = make(), io.BytesIO()
    update(module, *[(1, 2), (), (3,)][dist.get_rank()])
    joined, calls = counted(lambda: joined_state_dict(module))
    assert (calls, module["stock"]["b"].sum_value) == (1, [3, 0, 3][dist.get_rank()])
    assert joined.keys() == module.state_dict().keys() - {"local.sum_value"}
    assert counted(lambda: joined_state_dict(SumMetric())) == ({}, 0)
    torch.save(module.state_dict() | joined, file)
    return file.getvalue()


def resume(saved):
    module = fuse_sync(make())
    module.load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
    count_loaded_states_once(module)
    assert module["stock"].compute() == {"a": 6, "b": 6, "max": 3}
    if dist.get_rank() == 1:
        update(module, 4)
    assert module["stock"].compute() == {"a": 10, "b": 10, "max": 4}
    assert module["cat"].compute().tolist() == [1, 2, 3, 4]
    assert_same(module["echo"].compute(), batch(1, 2, 3, 4))


def test_saved_states_count_once_on_other_ranks(ranks):
    ranks.run(resume, ranks.run(save)[0], world=2)


def save_stacked_states():
    metric = PearsonCorrCoef()
    metric.persistent(True)
    with pytest.warns(UserWarning, match="only rank 0's share of mean_x"):
        return joined_state_dict(metric)


def test_states_with_no_joined_form_get_a_warning(ranks):
    assert ranks.run(save_stacked_states, world=2) == [{}] * 2
