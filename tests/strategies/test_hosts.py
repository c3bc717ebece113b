"""The mixin in front of strategies other than Lightning's DDP."""

import pathlib
import re
from unittest import mock

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils.data import DataLoader

from lightning_gather import GatherMismatchError, all_gather
from lightning_gather._comm._groups import get_context
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.strategies import GatherDDPStrategy, GatherStrategyMixin
from tests.checks import error_of
from tests.strategies.models import GatherModelParallel, Judge, Judging, evaluate, stream
from tests.trainers import LiveRanks, make_trainer

LOADERS = [DataLoader(range(7), 2), DataLoader(range(5), 1), DataLoader(range(1), 2)]
FSDP2_ON_CPU = pytest.mark.skipif(torch.__version__ < "2.8", reason="an older FSDP2 needs a GPU")


def assert_as_one_device(results):
    expected, samples, *_ = evaluate(LOADERS)
    for logged, seen, _, warned in results:
        assert (logged, seen, warned) == ([pytest.approx(each) for each in expected], samples, [])


class Sharded(Judge):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def on_test_start(self):
        peers = self.device_mesh["data_parallel"].mesh.tolist()
        assert all_gather(self.global_rank).tolist() == peers
        assert self.all_gather(self.global_rank).tolist() == peers


def evaluate_on_a_mesh(*shape):
    outputs = GatherOutputs()
    result = evaluate(LOADERS, "test", GatherModelParallel(*shape), Sharded, callbacks=[outputs])
    assert [outputs.result("test", i).tolist() for i in range(3)] == [
        list(loader.dataset) for loader in LOADERS
    ]
    return result


@FSDP2_ON_CPU
@pytest.mark.parametrize("shape", [(2, 2), (1, 3), (3, 1)], ids=str)
def test_fsdp2_evaluates_over_the_data_parallel_ranks_only(ranks, shape):
    assert_as_one_device(ranks.run(evaluate_on_a_mesh, *shape, world=shape[0] * shape[1]))


def fit_on_a_mesh():
    model, trainer = Sharded(), make_trainer(GatherModelParallel(3, 1))
    trainer.fit(model, DataLoader(range(6), 2), DataLoader(range(4), 1))
    return model.samples, trainer.callback_metrics["mean"].item()


@FSDP2_ON_CPU
def test_fsdp2_validates_during_a_fit(ranks):
    assert ranks.run(fit_on_a_mesh) == [([0, 1, 2, 3], pytest.approx(1.5))] * 3


class GatherFSDP(GatherStrategyMixin, FSDPStrategy):
    def _setup_model(self, model):
        """Lightning passes the index of a GPU, where FSDP takes a CPU by name only."""
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def evaluate_with_fsdp():
    return evaluate(LOADERS, "test", GatherFSDP())


def test_fsdp_strategy(ranks):
    assert_as_one_device(ranks.run(evaluate_with_fsdp))


def shard_over_streams(version):
    def run(loader):
        strategy, model = (
            (GatherFSDP(), Judge) if version == 1 else (GatherModelParallel(3, 1), Sharded)
        )
        return evaluate(loader, "test", strategy, model)[1]

    return run(stream(2, 0, 1)), run(stream(4, 4, 2))


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=FSDP2_ON_CPU)])
def test_a_sharded_model_over_unequal_streams(ranks, version):
    assert ranks.run(shard_over_streams, version) == [([0, 1, 2], list(range(10)))] * 3


def run_with_pytorch_lightning():
    class Module(Judging, pl.LightningModule):
        pass

    model, trainer = Module(), make_trainer(package=pl)
    logged = trainer.test(model, LOADERS, verbose=False)
    predicted = torch.cat([torch.empty(0), *trainer.predict(model, DataLoader(range(2), 2))])
    assert all_gather(predicted).tolist() == [0, 1]
    return logged, model.samples, model.steps, []


def test_pytorch_lightnings_ddp(ranks):
    assert_as_one_device(ranks.run(run_with_pytorch_lightning))


@pytest.mark.parametrize("package", [L.pytorch, pl])
def test_the_registered_names(package):
    def strategy(name):
        return package.Trainer(accelerator="cpu", devices=2, strategy=f"ddp_gather{name}").strategy

    assert isinstance(strategy(""), GatherStrategyMixin)
    assert strategy("_notebook").launcher.is_interactive_compatible
    assert strategy("_find_unused_parameters_true")._ddp_kwargs["find_unused_parameters"]


class GatherFabricDDP(GatherStrategyMixin, L.fabric.strategies.DDPStrategy):
    pass


def run_with_fabric():
    strategy, rank = GatherFabricDDP(), dist.get_rank()
    fabric = L.Fabric(accelerator="cpu", strategy=strategy, devices=3, plugins=LiveRanks())
    fabric.launch()
    assert get_context().header_channel.group is not dist.group.WORLD
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(1, 1), "seen": Judge().seen})
    fabric.setup(model)
    if rank != 1:
        model["seen"].update(torch.full((rank + 1,), rank))
    own = torch.ones(2, requires_grad=True)
    fabric.backward(fabric.all_gather(own, sync_grads=True).sum() * (rank + 1))
    error = error_of(fabric.all_gather, torch.ones(rank + 1))
    seen = model["seen"].compute().tolist()
    strategy.teardown()
    assert get_context().header_channel.group is dist.group.WORLD
    return seen, own.grad.tolist(), type(error)


def test_fabrics_ddp(ranks):
    assert ranks.run(run_with_fabric) == [([0, 2, 2, 2], [6, 6], GatherMismatchError)] * 3


def test_the_readmes_trainer_is_accepted_on_a_mac_and_in_a_notebook():
    readme = pathlib.Path(__file__).parents[2] / "README.md"
    connector = "lightning.pytorch.trainer.connectors.accelerator_connector"
    (line,) = re.findall(r"^trainer = (.*?\))\ntrainer.fit", readme.read_text("utf-8"), re.M | re.S)
    scope = {"L": L, "GatherDDPStrategy": GatherDDPStrategy, "device": "cpu", "outputs": []}
    with (
        mock.patch(f"{connector}.MPSAccelerator.is_available", return_value=True),
        mock.patch(f"{connector}._IS_INTERACTIVE", True),
    ):
        assert eval(line, scope).strategy.launcher is None
        with pytest.raises(ValueError, match="MPS"):
            L.Trainer(strategy=GatherDDPStrategy())
