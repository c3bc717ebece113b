"""DeepSpeed's ZeRO stages behind the mixin, on two CPU ranks."""

import contextlib
import importlib.util
import os
from unittest import mock

import pytest
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_gather.strategies import GatherStrategyMixin
from tests.checks import assert_close
from tests.ranks import RankPool
from tests.strategies.models import evaluate
from tests.strategies.sharded.models import Model, Towers, fit_densely, make_batches, own_batches
from tests.trainers import make_trainer

SPLITS = [(10, 2), (12, 0), (6, 6), (1, 11)]
LOADERS = [DataLoader(range(7), 2), DataLoader(range(1), 2)]
pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed"
)


@pytest.fixture(scope="module")
def own_ranks(tmp_path_factory):
    """DeepSpeed patches torch and keeps its process groups, so it gets ranks of its own."""
    pool = RankPool(tmp_path_factory.mktemp("deepspeed"), size=2)
    yield pool
    pool.close()


class GatherDeepSpeed(GatherStrategyMixin, DeepSpeedStrategy):
    pass


@contextlib.contextmanager
def on_the_cpu():
    """Lightning insists on CUDA, and DeepSpeed would compile an extension for shared memory."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from lightning.pytorch.strategies import deepspeed as host

    backend = importlib.import_module("deepspeed.comm.torch")  # the attribute is torch itself
    initialize = deepspeed.initialize
    with (
        mock.patch.object(host, "CUDAAccelerator", object),
        mock.patch.object(host, "_validate_device_index_selection"),
        mock.patch.object(deepspeed, "initialize", lambda args, **rest: initialize(**rest)),
        mock.patch.object(backend, "build_shm_op", return_value=None),
    ):
        yield


def make_strategy(stage, smallest_sharded=0):
    # By default ZeRO-3 would keep parameters as small as these whole.
    zero = {"stage": stage, "reduce_bucket_size": 1000}
    zero["stage3_param_persistence_threshold"] = smallest_sharded
    config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    return GatherDeepSpeed(config=config, process_group_backend="gloo")


def fit(stage, towers, batches):
    with on_the_cpu():
        from deepspeed.utils import safe_get_full_fp32_param

        model = Model(towers)
        make_trainer(make_strategy(stage)).fit(model, own_batches(batches, SPLITS))
    # These are the optimiser's master weights, which the bound must reach too.
    state = {name: safe_get_full_fp32_param(x) for name, x in model.named_parameters()}
    return state | dict(model.named_buffers()), model.temperatures


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_uneven_chunks_and_a_bounded_scale_give_one_process(own_ranks, stage):
    towers, batches = Towers(), make_batches()
    results = own_ranks.run(fit, stage, towers, batches, world=2)
    assert_close(results, [fit_densely(towers, batches)] * 2, 1e-4)


def read_the_temperature_between_steps(towers, batches):
    model, seen = Model(towers), []
    model.on_train_batch_end = lambda *_: seen.append(model.towers.clip.temperature.item())
    with on_the_cpu():
        make_trainer(make_strategy(3, smallest_sharded=2)).fit(model, own_batches(batches, SPLITS))
    return seen[:-1]


def test_zero_3_keeps_a_small_parameter_readable(own_ranks):
    towers, batches = Towers(), make_batches()
    results = own_ranks.run(read_the_temperature_between_steps, towers, batches, world=2)
    assert_close(results, [fit_densely(towers, batches)[1][1:]] * 2, 1e-4)


class Counting(Model):
    def __init__(self):
        super().__init__(Towers())
        self.steps = SumMetric()
        self.steps.persistent(True)

    def on_train_batch_end(self, *args):
        self.steps.update(1)


def count_across_a_resume(path):
    with on_the_cpu():
        trainer = make_trainer(make_strategy(1))
        trainer.fit(Counting(), own_batches(make_batches(), SPLITS))
        trainer.save_checkpoint(path)
        trainer = make_trainer(make_strategy(1), max_epochs=2)
        trainer.fit(model := Counting(), own_batches(make_batches(), SPLITS), ckpt_path=path)
    return model.steps.compute().item()


def test_persistent_metrics_count_once_after_a_resume(own_ranks, tmp_path):
    assert own_ranks.run(count_across_a_resume, tmp_path / "saved", world=2) == [16, 16]


def evaluate_with(stage):
    with on_the_cpu():
        return evaluate(LOADERS, "test", make_strategy(stage))[:2]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_evaluation_gives_one_device(own_ranks, stage):
    logged, samples, *_ = evaluate(LOADERS)
    expected = [pytest.approx(each) for each in logged], samples
    assert own_ranks.run(evaluate_with, stage, world=2) == [expected] * 2
