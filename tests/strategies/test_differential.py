"""Random Trainers and loaders on 2 and 3 ranks, beside Lightning's own Trainer on one device.

``pytest --draws=500`` runs more of them.
"""

import dataclasses
import importlib
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_utilities.core.imports import RequirementCache
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_gather.callbacks import GatherOutputs
from lightning_gather.losses import clip_loss
from lightning_gather.samplers import GlobalBatchSampler
from tests.checks import assert_close
from tests.strategies.training.models import SAMPLES, SizedStream, Stream, cut
from tests.trainers import make_trainer, sharding_warnings

LOADERS = "plain", "shuffled", "order", "batches", "global", "items", "stream", "sized stream"
# Before 2.6, its Trainer refuses callbacks of the other package.
OTHER_PACKAGE = (
    "pytorch_lightning" if RequirementCache("pytorch_lightning>=2.6") else "lightning.pytorch"
)
MOMENTS = (
    "on_train_batch_end",
    "on_validation_epoch_start",
    "on_validation_end",
    "on_train_epoch_end",
)


@dataclasses.dataclass
class Data:
    kind: str
    rows: int
    size: int  # of a global batch
    drop_last: bool

    @classmethod
    def draw(cls, rng):
        size, rows = rng.choice([6, 6, 12]), rng.randint(1, rng.choice([4, 30, 50, 50]))
        return cls(rng.choice(LOADERS), rows, size, rows >= size and rng.random() < 0.3)

    def make_loader(self, world):
        ids, size = range(self.rows), self.size // world
        order = random.Random(0).sample(ids, len(ids))
        if self.kind == "batches":
            return DataLoader(ids, batch_sampler=cut(order, size))
        if self.kind == "items":
            return DataLoader(torch.arange(self.rows).split(size), None)
        if self.kind == "global":
            batches = BatchSampler(order, self.size, self.drop_last)
            return DataLoader(
                ids, batch_sampler=GlobalBatchSampler(batches) if world > 1 else batches
            )
        options = {"sampler": order} if self.kind == "order" else {}
        if self.kind == "shuffled":
            options["sampler"] = DistributedSampler(ids, world, dist.get_rank() if world > 1 else 0)
        kind = {"stream": Stream, "sized stream": SizedStream}.get(self.kind, list)
        return DataLoader(kind(ids), size, drop_last=self.drop_last, **options)

    @property
    def steps(self):
        drops = self.drop_last and self.kind not in ("batches", "items")
        return self.rows // self.size if drops else -(-self.rows // self.size)


@dataclasses.dataclass
class Case:
    train: Data
    others: list[Data]
    options: dict
    scheduler: str
    monitor: str | None
    resume: tuple[str, int] | None
    package: str

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        train, others = Data.draw(rng), [Data.draw(rng) for _ in range(rng.choice([1, 1, 2]))]
        options = {
            "max_epochs": rng.choice([2, 3]),
            "accumulate_grad_batches": rng.choice([1, 1, 2, 3]),
            "log_every_n_steps": rng.choice([1, 2]),
            "num_sanity_val_steps": rng.choice([0, 2]),
            "gradient_clip_val": rng.choice([None, 0.3]),
            "limit_val_batches": rng.choice([1.0, 1.0, 1, 3]),
            "limit_predict_batches": rng.choice([1.0, 2]),
        }
        if rng.random() < 0.3:
            may_share = train.kind != "stream" and train.steps > 1
            options["limit_train_batches"] = rng.choice([2, 3, 0.6 if may_share else 1])
        elif rng.random() < 0.4:
            options["val_check_interval"] = rng.randint(1, train.steps)
        if rng.random() < 0.2:
            options["max_steps"] = rng.randint(2, 7)
        return cls(
            train,
            others,
            options,
            rng.choice(["step", "epoch", "plateau of epochs", "plateau of steps"]),
            rng.choice([None, "loss_step", "loss_epoch", "val0"]),
            rng.choice([None, (rng.choice(MOMENTS), rng.randint(1, 5))]),
            rng.choice(["lightning.pytorch"] * 3 + [OTHER_PACKAGE]),
        )


class Drawn:
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.layer = case, torch.nn.Linear(4, 6, dtype=torch.float64)

    def training_step(self, ids):
        a, b = self.layer(SAMPLES[ids]).chunk(2, dim=1)
        local = (a - b).square().mean()
        self.log("loss", local, on_step=True, on_epoch=True)
        self.log("most", ids.max().double(), reduce_fx="max", on_step=False, on_epoch=True)
        labels = ids % 4 - 1
        tokens = F.cross_entropy(torch.cat([a, b]), torch.cat([labels, ids % 3]), ignore_index=-1)
        return local + tokens + clip_loss(a, b, 3.0)

    def validation_step(self, ids, batch_idx, dataloader_idx=0):
        output = self.layer(SAMPLES[ids])
        self.log(f"val{dataloader_idx}", output.sin().mean(), add_dataloader_idx=False)
        self.log("rows", float(len(ids)), reduce_fx="sum")
        return {"id": ids, "output": output, "step": torch.full_like(ids, batch_idx)}

    def predict_step(self, ids, batch_idx, dataloader_idx=0):
        return {"id": ids, "step": torch.full_like(ids, batch_idx)}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.4, momentum=0.5)
        kind, schedulers = self.case.scheduler, torch.optim.lr_scheduler
        if "plateau" not in kind:
            return [optimizer], [
                {"scheduler": schedulers.StepLR(optimizer, 1, 0.8), "interval": kind}
            ]
        interval = "step" if "steps" in kind else "epoch"
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0)
        return [optimizer], [
            {"scheduler": plateau, "interval": interval, "monitor": f"loss_{interval}"}
        ]


def run(case, folder, resumes=False):
    """The results of a fit and a prediction. It saves where ``case.resume`` says."""
    package = importlib.import_module(case.package)
    world = dist.get_world_size() if dist.is_initialized() else 1
    history, calls = [], []

    class History(package.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            history.append((step, metrics))

    def save(trainer, *args):
        if not trainer.sanity_checking and trainer.state.fn == "fit":
            calls.append(None)
            if len(calls) == case.resume[1]:
                trainer.save_checkpoint(folder / "saved")

    outputs, callbacks = GatherOutputs(["validate", "predict"]), []
    if case.monitor is not None:
        at_epoch_end = None if case.monitor == "val0" else True
        stopping = {"patience": 1, "check_on_train_epoch_end": at_epoch_end, "strict": False}
        callbacks.append(package.callbacks.EarlyStopping(case.monitor, **stopping))
    if case.resume is not None and world > 1 and not resumes:
        # As Lightning's checkpoints do, it comes after the callbacks that decide.
        callbacks.append(
            type("Saving", (package.callbacks.Checkpoint,), {case.resume[0]: staticmethod(save)})()
        )
    options = {"logger": History(), "enable_checkpointing": len(callbacks) > bool(case.monitor)}
    trainer = make_trainer(
        package=package, callbacks=[outputs, *callbacks], **case.options | options
    )
    module = type("Module", (Drawn, package.LightningModule), {})(case)
    others = [each.make_loader(world) for each in case.others]
    with sharding_warnings() as warned:
        trainer.fit(
            module,
            case.train.make_loader(world),
            others,
            ckpt_path=folder / "saved" if resumes else None,
        )
        results = {"state": dict(module.state_dict()), "steps": trainer.global_step}
        results["logged"] = {key: x.double() for key, x in trainer.callback_metrics.items()}
        if not resumes:
            results["history"] = history if trainer.is_global_zero else None
            for sampler in (x.sampler for x in others if isinstance(x.sampler, DistributedSampler)):
                sampler.set_epoch(trainer.current_epoch)  # as the prediction does
            # Lightning's own prediction would make a batch sampler anew, over another sampler.
            trainer.predict(
                module, others if world > 1 else [DataLoader(list(x), None) for x in others]
            )
            for stage in outputs._results:
                results[stage] = [outputs.result(stage, at) for at in range(len(others))]
    assert warned == [], warned
    return results


def compare(ranks, seed, folder):
    case, world = Case.draw(seed), 2 + seed % 2
    expected = run(case, folder)
    first, *others = ranks.run(run, case, folder, world=world)
    assert_close(first, expected, 1e-6)
    for results in others:
        assert_close(results, expected | {"history": None}, 1e-6)
    # A checkpoint does not keep that a monitor has asked to stop.
    if (folder / "saved").exists() and case.monitor is None:
        # Ready-made batches of another size are another dataset.
        world = world if seed % 3 or case.train.kind == "items" else 5 - world
        for results in ranks.run(run, case, folder, resumes=True, world=world):
            assert_close(results["state"], expected["state"])
            assert results["steps"] == expected["steps"]
            if "max_steps" not in case.options and results["logged"]:  # or it had nothing to do
                assert_close(results["logged"], expected["logged"], 1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", [0, 1])
def test_random_runs_equal_one_device(ranks, request, tmp_path, first):
    for seed in range(first, request.config.getoption("draws"), 2):
        (folder := tmp_path / str(seed)).mkdir()
        try:
            compare(ranks, seed, folder)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {Case.draw(seed)}") from error
