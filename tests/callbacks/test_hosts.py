"""Other launchers, Trainers and strategies than the ones that the rest of the tests use."""

import os

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning_utilities.core.imports import RequirementCache
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from lightning_gather.strategies import GatherStrategyMixin
from tests.callbacks.models import Reporter, loader, read
from tests.ranks import GROUP_TIMEOUT, LOOPBACK
from tests.trainers import make_trainer


class Spawned(DDPStrategy):
    """Pickles the callbacks as spawn does, but starts from the pool's loaded fork server."""

    def __init__(self, store):
        super().__init__(start_method="forkserver")
        self.store = store

    def setup_distributed(self):
        os.environ.update(LOOPBACK)
        dist.init_process_group("gloo", self.store, GROUP_TIMEOUT, 2, self.local_rank)
        super().setup_distributed()


class Saving(Reporter):
    def on_outputs_gathered(self, outputs, stage, dataloader_idx):
        torch.save(outputs["id"], f"{self.trainer.default_root_dir}/{self.global_rank}.pt")


@pytest.mark.usefixtures("ranks")
def test_under_spawn_the_hook_and_the_file_deliver(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the launcher sets variables
    callback = GatherOutputs()
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=Spawned(f"file://{tmp_path}/store"),
        logger=False,
        callbacks=[callback, GatherPredictionWriter(tmp_path / "a.npy", keys="id")],
        default_root_dir=tmp_path,
        devices=2,
    )
    trainer.predict(Saving(), loader(5))
    assert read(tmp_path / "a.npy").tolist() == list(range(5))
    assert [torch.load(tmp_path / f"{r}.pt").tolist() for r in (0, 1)] == [list(range(5))] * 2
    with pytest.raises(RuntimeError, match="on_outputs_gathered"):
        callback.result("predict")


class OtherLiveRanks(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class OtherModule(pl.LightningModule):
    def test_step(self, batch):
        return batch

    predict_step = test_step

    def on_outputs_gathered(self, outputs, stage, dataloader_idx):
        if stage == "test":
            self.log("sum", outputs.sum().float())


def run_in_the_other_namespace(path):
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=3,
        strategy="ddp",
        plugins=OtherLiveRanks(),
        logger=False,
        enable_checkpointing=False,
        callbacks=[GatherOutputs(), GatherPredictionWriter(path)],
    )
    own = trainer.predict(OtherModule(), loader(7))
    return trainer.test(OtherModule(), loader(7)), torch.cat(own).tolist()


@pytest.mark.skipif(
    not RequirementCache("pytorch_lightning>=2.6"),
    reason="an older Trainer refuses the callbacks of the other namespace",
)
def test_the_trainer_of_pytorch_lightning(ranks, tmp_path):
    results = ranks.run(run_in_the_other_namespace, tmp_path / "a.npy")
    assert results == [([{"sum": 21}], list(range(rank, 7, 3))) for rank in range(3)]
    assert read(tmp_path / "a.npy").tolist() == list(range(7))


class OurModelParallel(GatherStrategyMixin, ModelParallelStrategy):
    pass


class Parallel(Reporter):
    def configure_model(self):
        pass


def run_tensor_parallel(strategy_class, path):
    callback = GatherOutputs()
    strategy = strategy_class(data_parallel_size=2, tensor_parallel_size=2, timeout=GROUP_TIMEOUT)
    callbacks = [callback, GatherPredictionWriter(path, keys="id")]
    make_trainer(strategy, callbacks=callbacks).predict(Parallel(), loader(7))
    return callback.result("predict")["id"].tolist(), read(path).tolist()


@pytest.mark.parametrize("strategy_class", [ModelParallelStrategy, OurModelParallel])
def test_tensor_parallel_ranks_repeat_no_sample(ranks, tmp_path, strategy_class):
    results = ranks.run(run_tensor_parallel, strategy_class, tmp_path / "a.npy", world=4)
    assert results == [(list(range(7)),) * 2] * 4


def test_ranks_without_a_process_group_are_refused(tmp_path):
    trainer = make_trainer(callbacks=[GatherPredictionWriter(tmp_path / "a.npy")])
    trainer.strategy.world_size = 2
    with pytest.raises(RuntimeError, match="made no process group"):
        trainer.predict(Reporter(), loader(2))
