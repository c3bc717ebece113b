"""A ResNet-18 training step with BatchNorm joined over the ranks, and with each rank's own.

python examples/benchmarks/batch_norm.py [--cases 16x32 16x128]
"""

import argparse
import logging
import statistics
import time
import warnings

import harness
import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from live_ranks import LiveRanks
from torch.utils.data import DataLoader

from lightning_gather.strategies import GatherDDPStrategy

with harness.peers():
    from torchvision.models import resnet18


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.starts = resnet18(num_classes=10), []

    def training_step(self, images):
        self.starts.append(time.perf_counter())
        return F.cross_entropy(self.net(images), torch.arange(len(images)) % 10)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def time_a_step(joins, loader):
    trainer = L.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=GatherDDPStrategy(sync_batchnorm=joins),
        plugins=LiveRanks(),
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model := Classifier(), loader)
    return (model.starts[-1] - model.starts[1]) / (len(model.starts) - 2)  # the first warms up


def run(args):
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    columns = ["images a rank x side", "local, ms", "joined, ms", "added"]
    harness.print_heading(["torch", "torchvision"], columns)
    for case in args.cases:
        size, side = map(int, case.split("x"))
        torch.manual_seed(0)
        images = torch.randn(args.steps * size * dist.get_world_size(), 3, side, side)
        results = {False: [], True: []}
        for joins in [False, True] * args.rounds:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results[joins].append(time_a_step(joins, DataLoader(images, size)))
        local, joined = (1000 * statistics.median(harness.slowest(x)) for x in results.values())
        harness.print_row([case, f"{local:.0f}", f"{joined:.0f}", f"{joined / local - 1:.0%}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=["16x32", "16x128"])
    parser.add_argument("--steps", type=int, default=5, help="at least 3")
    parser.add_argument("--rounds", type=int, default=5)
    harness.launch(run, parser.parse_args())
