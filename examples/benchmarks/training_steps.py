"""What exact training, with its seeding and logs, adds to training steps of 10 ms.

python examples/benchmarks/training_steps.py [--steps 100] [--step-ms 10]
"""

import argparse
import functools
import logging
import statistics
import time
import warnings

import harness
import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from live_ranks import LiveRanks
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather.strategies import GatherDDPStrategy

BATCH_SIZE = 8
STRATEGIES = {"Lightning's DDP": DDPStrategy, "ours": GatherDDPStrategy}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(range(dist.get_rank(), self.samples, dist.get_world_size()))


class Sleeper(L.LightningModule):
    """Sleeps in place of a GPU's work, and times its epoch."""

    def __init__(self, step_seconds):
        super().__init__()
        self.step_seconds, self.mean = step_seconds, torch.nn.Parameter(torch.zeros(()))

    def training_step(self, ids):
        time.sleep(self.step_seconds)
        self.log("loss", loss := (ids - self.mean).square().mean(), on_epoch=True)
        return loss

    def on_train_epoch_start(self):
        dist.barrier()
        self.started = time.perf_counter()

    def on_train_epoch_end(self):
        self.epoch_seconds = time.perf_counter() - self.started

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(make_strategy, dataset, args, results):
    trainer = L.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=make_strategy(),
        plugins=LiveRanks(),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    model = Sleeper(args.step_ms / 1000)
    trainer.fit(model, DataLoader(dataset, BATCH_SIZE))
    assert trainer.global_step == args.steps
    results.append(1000 * model.epoch_seconds / args.steps)


def run(args):
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    samples = args.steps * BATCH_SIZE * dist.get_world_size()
    columns = [f"{args.steps} steps of {args.step_ms:g} ms", "strategy", "ms a step", "added"]
    harness.print_heading(["torch", "lightning"], columns)
    # The streams are of equal length, since Lightning's own DDP finishes no others.
    for kind, dataset in {"map-style": range(samples), "streams": Stream(samples)}.items():
        results = {name: [] for name in STRATEGIES}
        contenders = {
            name: functools.partial(fit, make_strategy, dataset, args, results[name])
            for name, make_strategy in STRATEGIES.items()
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            harness.time_in_turns(contenders, args.seconds)
        times = {name: statistics.median(harness.slowest(x[1:])) for name, x in results.items()}
        for name, milliseconds in times.items():
            added = milliseconds / times["Lightning's DDP"] - 1
            harness.print_row([kind, name, f"{milliseconds:.2f}", f"{added:.1%}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=0, help="timing beyond 5 rounds")
    harness.launch(run, parser.parse_args())
