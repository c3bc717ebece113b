"""Stops a fit with validation at random moments, resumes it, and compares the final weights.

python examples/benchmarks/faults.py [--rounds 100]

In each round, one rank or all get SIGTERM or SIGKILL. It needs fork.
"""

import argparse
import collections
import contextlib
import logging
import multiprocessing
import os
import pathlib
import random
import signal
import sys
import tempfile
import time
import warnings

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from live_ranks import LiveRanks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather.losses import clip_loss
from lightning_gather.strategies import GatherDDPStrategy

ROWS = torch.randn(51, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
HANG_SECONDS = 60


class Noisy:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.randn(4)


class Shard(IterableDataset):
    def __iter__(self):
        return iter(ROWS.split([30, 21])[dist.get_rank()])


class Model(L.LightningModule):
    def __init__(self, started):
        super().__init__()
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8)
        self.net, self.started = nn.Sequential(*layers).double(), started

    def on_train_start(self):
        self.started.set()

    def training_step(self, rows):
        time.sleep(0.002)
        return clip_loss(*self.net(rows).chunk(2, dim=1), 5.0)

    def validation_step(self, rows):
        time.sleep(0.002)
        self.log("loss", self.net(rows).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss"}]


def fit(rank, folder, store, is_stream, resumed, started):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the faults' own tracebacks
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    L.seed_everything(0)
    saving = ModelCheckpoint(folder, "{step:03}", every_n_train_steps=2, save_top_k=-1)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=GatherDDPStrategy(),
        plugins=LiveRanks(),
        callbacks=[saving, OnExceptionCheckpoint(folder, "stopped")],
        max_epochs=3,
        accumulate_grad_batches=2,
        val_check_interval=3,
        logger=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    model, loader = Model(started), DataLoader(Shard() if is_stream else Noisy(), 4)
    trainer.fit(model, loader, DataLoader(ROWS, 4), ckpt_path=resumed)
    torch.save(model.state_dict(), folder / f"weights{rank}.pt")


def run_job(folder, is_stream, resumed=None, fault=None):
    """The seconds of its training, or None if it hung. A ``fault`` is (seconds, signal, ranks)."""
    context = multiprocessing.get_context("fork")
    store, started = folder / f"store{time.monotonic_ns()}", [context.Event() for _ in range(2)]
    jobs = [(rank, folder, store, is_stream, resumed, started[rank]) for rank in range(2)]
    processes = [context.Process(target=fit, args=job) for job in jobs]
    for process in processes:
        process.start()
    while not all(each.wait(0.01) for each in started) and processes[0].is_alive():
        pass
    began = time.monotonic()
    if fault is not None:
        seconds, number, ranks = fault
        time.sleep(seconds)
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):  # it has just finished
                os.kill(processes[rank].pid, number)
    for process in processes:
        process.join(max(0, began + HANG_SECONDS - time.monotonic()))
    hung = [process for process in processes if process.is_alive()]
    for process in hung:
        process.kill()
    return None if hung else time.monotonic() - began


def run_round(folder, rng, is_stream, seconds, expected):
    number = rng.choice([signal.SIGTERM, signal.SIGTERM, signal.SIGKILL])
    fault = rng.uniform(0, seconds), number, rng.choice([[0], [1], [0, 1]])
    if run_job(folder, is_stream, fault=fault) is None:
        return number, "hung"
    was_stopped = not (folder / "weights0.pt").exists()
    # After a kill the survivor saves in the middle of a step, so take the last regular checkpoint.
    names = "stopped.ckpt" if number == signal.SIGTERM else "step=*.ckpt"
    resumed = max(folder.glob(names), default=None)
    if number == signal.SIGKILL:  # or Lightning would find it by itself
        (folder / "stopped.ckpt").unlink(missing_ok=True)
    if was_stopped and run_job(folder, is_stream, resumed) is None:
        return number, "hung"
    try:
        torch.testing.assert_close(torch.load(folder / "weights0.pt"), expected)
    except (AssertionError, FileNotFoundError):
        return number, "differed"
    return number, "resumed" if was_stopped else "finished"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # its imports take seconds, so make them before the forks
    outcomes, references = collections.Counter(), {}
    for index in range(args.rounds):
        is_stream, rng = index % 3 == 2, random.Random(f"{args.seed} {index}")
        with tempfile.TemporaryDirectory() as name:
            folder = pathlib.Path(name)
            if is_stream not in references:
                (whole := folder / "whole").mkdir()
                references[is_stream] = run_job(whole, is_stream), torch.load(whole / "weights0.pt")
            outcomes[run_round(folder, rng, is_stream, *references[is_stream])] += 1
    kinds = "resumed", "finished", "differed", "hung"
    print("| signal | resumed to the same weights | finished anyway | other weights | hung |")
    print("| --- | --- | --- | --- | --- |")
    for number in signal.SIGTERM, signal.SIGKILL:
        print(f"| {number.name} | {' | '.join(str(outcomes[number, x]) for x in kinds)} |")
    sys.exit(any(outcome in kinds[2:] for _, outcome in outcomes))


if __name__ == "__main__":
    main()
