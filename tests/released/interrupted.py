"""Runs on two ranks that are cut short, as ``python -m tests.released.interrupted <release>``.

Run in a checkout of that release, it made ``<release>/two-ranks``. It refuses to overwrite that.
"""

import contextlib
import os
import pathlib
import sys
import tempfile

import lightning as L
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather import all_gather
from lightning_gather.callbacks import GatherPredictionWriter
from lightning_gather.strategies import GatherDDPStrategy
from tests.ranks import GROUP_TIMEOUT, RankPool
from tests.released.user_code import SAMPLES, Ranker
from tests.trainers import make_trainer

DATA = "shuffled", "stream"
PREDICTED = 29


class Shard(IterableDataset):
    place = 0

    def __iter__(self):
        ids = range(7) if dist.get_rank() else range(7, 10)
        while self.place < len(ids):
            self.place += 1
            yield ids[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Saving(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 1):
            trainer.save_checkpoint(self.path)


def fit(data, ckpt_path=None, **options):
    L.seed_everything(5, verbose=False)
    model, strategy = Ranker(), GatherDDPStrategy(exact_train=True, timeout=GROUP_TIMEOUT)
    ids = range(len(SAMPLES))
    loader = DataLoader(Shard(), 2) if data == "stream" else DataLoader(ids[:8], 1, shuffle=True)
    try:
        make_trainer(strategy, max_epochs=3, **options).fit(model, loader, ckpt_path=ckpt_path)
    finally:
        del os.environ["PL_GLOBAL_SEED"]
    return dict(model.state_dict()) | {"rows.sum_value": model.rows.compute()}


class Numbering(L.LightningModule):
    def __init__(self, last):
        super().__init__()
        self.last, self.seen = last, []

    def predict_step(self, ids):
        if all_gather(ids).max() >= self.last:
            raise ZeroDivisionError
        self.seen += ids.tolist()
        return {"id": ids}


def predict(folder, last=PREDICTED):
    """The samples that this rank has computed."""
    model, writer = Numbering(last), GatherPredictionWriter(folder / "ids.parquet", resume=True)
    with contextlib.suppress(ZeroDivisionError):
        loader = DataLoader(range(PREDICTED), 2)
        make_trainer(callbacks=[writer]).predict(model, loader, return_predictions=False)
    return model.seen


if __name__ == "__main__":
    from tests.released import interrupted

    (folder := pathlib.Path(__file__).parent / sys.argv[1] / "two-ranks").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(RankPool(scratch)) as pool:
        for data in DATA:
            saving = interrupted.Saving(folder / f"{data}.ckpt")
            weights, _ = pool.run(interrupted.fit, data, callbacks=[saving], world=2)
            torch.save(weights, folder / f"{data}.pt")
        pool.run(interrupted.predict, folder, 12, world=2)
