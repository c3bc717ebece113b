"""Losses and queues as plain attributes of a model that FSDP or FSDP2 shards."""

import pickle

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn

from lightning_gather.losses import CLIPLoss
from lightning_gather.strategies import GatherStrategyMixin
from tests.checks import assert_close, error_of
from tests.strategies.sharded.models import Model, Towers, fit_densely, make_batches, own_batches
from tests.trainers import make_trainer

SPLITS = [(7, 4, 1), (9, 0, 3), (4, 4, 4), (0, 11, 1)]
pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP trains on a CPU from 2.8")


class StockFSDP(FSDPStrategy):
    def _setup_model(self, model):
        """Lightning passes the index of a GPU, where FSDP takes a CPU by name only."""
        from torch.distributed.fsdp import FullyShardedDataParallel

        options = {"device_id": self.root_device, "mixed_precision": self.mixed_precision}
        return FullyShardedDataParallel(model, **options, **self.kwargs)


class GatherFSDP(GatherStrategyMixin, StockFSDP):
    pass


class GatherFSDP2(GatherStrategyMixin, ModelParallelStrategy):
    pass


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        self.towers.siglip = type(self.towers.siglip)(0.5, bias=-1.0)  # a loss may be made here too
        for module in (self.towers.left[0], self.towers.left[2], self.towers):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class ShardedByHand(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        scalars = {*self.towers.clip.parameters(), *self.towers.siglip.parameters()}
        fully_shard(self.towers, mesh=self.device_mesh["data_parallel"], ignored_params=scalars)


def make(kind, towers):
    if kind == "stock FSDP2":
        return ShardedByHand(towers), ModelParallelStrategy(3, 1)
    if kind.startswith("FSDP2"):
        return Sharded(towers), GatherFSDP2(3, 1, save_distributed_checkpoint="sharded" in kind)
    model, options = Model(towers), {"auto_wrap_policy": {nn.Linear}}
    if kind == "stock FSDP":
        losses = [model.towers.clip, model.towers.siglip]
        return model, StockFSDP(ignored_modules=losses, **options)
    return model, GatherFSDP(state_dict_type="sharded" if "sharded" in kind else "full", **options)


def fit_in_two_halves(kind, towers, batches, path):
    """The first half ends in a checkpoint, from which a new model resumes."""
    temperatures = []
    for half in (slice(0, 2), slice(2, 4)):
        model, strategy = make(kind, towers)
        trainer = make_trainer(strategy, max_epochs=-1, max_steps=half.stop)
        own = own_batches(batches[half], SPLITS[half])
        trainer.fit(model, own, ckpt_path=path if half.start else None)
        trainer.save_checkpoint(path)
        temperatures += model.temperatures
    assert model.towers.clip.log_scale.shape == ()
    state = trainer.model.state_dict()
    whole = {name: getattr(x, "full_tensor", x.clone)() for name, x in state.items()}
    return whole, temperatures


@pytest.mark.parametrize("version", ["FSDP", "FSDP2"])
@pytest.mark.parametrize("way", ["{}", "{}, sharded", "stock {}"])
def test_training_and_resuming_give_one_process(ranks, version, way, tmp_path):
    kind, towers, batches = way.format(version), Towers(), make_batches()
    results = ranks.run(fit_in_two_halves, kind, towers, batches, tmp_path / "checkpoint")
    assert_close(results, [fit_densely(towers, batches)] * 3, 1e-4)


class Weighted(Model):
    def training_step(self, batch):
        return super().training_step(batch) * (self.global_rank + 1)


def fit_with_weights_in_half_precision(towers, batches):
    from torch.distributed.fsdp import MixedPrecision

    model = Weighted(towers)
    with torch.device("meta"):
        model.towers.clip = CLIPLoss(0.55)
    strategy = GatherFSDP(mixed_precision=MixedPrecision(buffer_dtype=torch.bfloat16))
    make_trainer(strategy).fit(model, own_batches(batches, SPLITS))
    assert model.temperatures[0] == pytest.approx(0.55)
    assert model.towers.fixed.log_scale.dtype == model.towers.queue.keys.dtype == torch.float32
    # Nothing of the strategy stays on the module.
    assert vars(model.towers.clip).keys() == vars(CLIPLoss()).keys()
    return pickle.loads(pickle.dumps(model.towers.siglip)).state_dict()


def test_the_copies_stay_equal_and_keep_their_precision(ranks):
    first, *others = ranks.run(fit_with_weights_in_half_precision, Towers(), make_batches())
    assert first["logit_bias"] != -1
    assert_close(others, [first] * 2, 0)


def fit_without_help(towers):
    batches = iter([torch.ones(dist.get_rank(), 6)])
    return str(error_of(make_trainer(StockFSDP()).fit, Model(towers), batches))


def test_stock_fsdp_still_needs_its_line(ranks):
    assert "support scalar parameters" in ranks.run(fit_without_help, Towers())[0]
