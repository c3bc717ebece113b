"""What the strategy adds to an evaluation, and the end of an epoch, beside Lightning's own DDP."""

import argparse
import functools
import itertools
import logging
import statistics
import time
import warnings

import lightning as L
import torch
import torch.distributed as dist
from harness import launch, print_heading, print_row, slowest, time_in_turns
from lightning.pytorch.strategies import DDPStrategy
from live_ranks import LiveRanks
from torch.utils.data import DataLoader

from lightning_gather.strategies import GatherDDPStrategy

STRATEGIES = {"ours": GatherDDPStrategy, "stock": DDPStrategy}
PACKAGES = ["torch", "lightning"]


class Scorer(L.LightningModule):
    """Its step runs layers until the time is up, so that the machine's speed does not matter."""

    def __init__(self, keys, sync_dist, step_ms, layers):
        super().__init__()
        self.keys, self.sync_dist, self.step_ms = keys, sync_dist, step_ms
        self.layers = torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in range(layers))

    def validation_step(self, batch):
        for key in range(self.keys):
            value = batch.double().mean() + key
            self.log(f"key{key}", value, sync_dist=self.sync_dist, batch_size=len(batch))
        deadline, hidden = time.perf_counter() + self.step_ms / 1000, torch.ones(16, 128)
        for layer in itertools.cycle(self.layers):
            if time.perf_counter() >= deadline:
                break
            layer(hidden)


class EpochEndTimer(L.Callback):
    """From the end of the last step until the epoch's values have reached the callbacks."""

    def __init__(self):
        self.seconds = []

    def on_validation_batch_end(self, *_):
        dist.barrier()
        self.start = time.perf_counter()

    def on_validation_end(self, *_):
        self.seconds.append(time.perf_counter() - self.start)


def make_trainer(name, *callbacks):
    return L.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=STRATEGIES[name](),
        plugins=LiveRanks(),
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )


def time_evaluations(args):
    print_heading(PACKAGES, ["loader", "logged keys", "ours, ms", "stock DDP, ms", "added"])
    ranks = dist.get_world_size()
    # One sample is left over, so the first loader ends in uneven steps and the second in a vote.
    for batch_size, keys, sync_dist in (8, 1, True), (1, 1, True), (8, 20, False), (8, 20, True):
        loader = DataLoader(range((args.steps - 1) * batch_size * ranks + 1), batch_size)
        module = Scorer(keys, sync_dist, args.step_ms, args.layers)
        runs = {
            name: functools.partial(make_trainer(name).validate, module, loader, verbose=False)
            for name in STRATEGIES
        }
        ours, stock = time_in_turns(runs, args.seconds).values()
        cells = [f"batches of {batch_size}", f"{keys}, {'synced' if sync_dist else 'local'}"]
        print_row([*cells, f"{ours:.0f}", f"{stock:.0f}", f"{ours / stock - 1:+.1%}"])


def time_epoch_ends(args):
    print_heading(PACKAGES, ["synced keys", "ours, ms", "stock DDP, ms", "speed-up"])
    loader = DataLoader(range(8 * dist.get_world_size()), 8)
    for keys in args.keys:
        module, timers = (
            Scorer(keys, True, 0, args.layers),
            {x: EpochEndTimer() for x in STRATEGIES},
        )
        trainers = [make_trainer(*pair) for pair in timers.items()]
        for _ in range(args.epochs):
            ours, stock = (each.validate(module, loader, verbose=False) for each in trainers)
            torch.testing.assert_close(ours, stock)
        ours, stock = (1000 * statistics.median(slowest(x.seconds)) for x in timers.values())
        print_row([str(keys), f"{ours:.1f}", f"{stock:.1f}", f"{stock / ours:.1f}x"])


def main(args):
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Lightning's advice on workers and on sync_dist
            if args.steps:
                time_evaluations(args)
            time_epoch_ends(args)
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="0 times the epochs' ends only")
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--layers", type=int, default=100, help="which are searched for metrics")
    parser.add_argument("--seconds", type=float, default=20, help="for each evaluation's timing")
    parser.add_argument("--keys", type=int, nargs="+", default=[1, 20, 100])
    parser.add_argument("--epochs", type=int, default=30)
    launch(main, parser.parse_args())
