"""Test one classifier on 1 device, on 3 ranks with stock DDP, and on 3 with GatherDDPStrategy.

python examples/exact_evaluation.py [--samples N]
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchmetrics import Accuracy

from lightning_gather.metrics import GatherMetric
from lightning_gather.strategies import GatherDDPStrategy

try:
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from error

TRAINING = 100  # few, so that there are mistakes to find


class WorstSamples(GatherMetric):
    """How many samples there were, and the names of those with the highest loss."""

    def __init__(self):
        super().__init__()
        self.add_gather_state("losses")
        self.add_gather_state("names")

    def update(self, losses, names):
        self.losses.append(losses)
        self.names.append(names)

    def compute(self):
        return len(self.names), [self.names[row] for row in self.losses.topk(3).indices]


class Classifier(L.LightningModule):
    """Ordinary evaluation code, which knows nothing of the strategy."""

    def __init__(self, fitted):
        super().__init__()
        self.linear = torch.nn.Linear(64, 10)
        weights = {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}
        self.linear.load_state_dict(weights)
        self.accuracy, self.worst = Accuracy("multiclass", num_classes=10), WorstSamples()

    def test_step(self, batch):
        images, labels, names = batch
        logits = self.linear(images)
        losses = F.cross_entropy(logits, labels, reduction="none")
        self.accuracy.update(logits, labels)
        self.worst.update(losses, names)
        self.log("accuracy", self.accuracy)
        self.log("loss", losses.mean(), batch_size=len(labels), sync_dist=True)


def evaluate(model, samples, devices, strategy):
    trainer = L.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy=strategy,
        logger=False,
        enable_progress_bar=False,
    )
    (scores,) = trainer.test(model, DataLoader(samples, batch_size=16), verbose=False)
    count, worst = model.worst.compute()
    row = f"{count:7}  {scores['accuracy']:8.4f}  {scores['loss']:6.4f}  {', '.join(worst)}"
    return row if trainer.is_global_zero else None


def load(count):
    """A fitted classifier, and that many samples to test it on."""
    pixels, labels = load_digits(return_X_y=True)
    fitted = LogisticRegression().fit(pixels[-TRAINING:] / 16, labels[-TRAINING:])
    images = torch.tensor(pixels / 16, dtype=torch.float32)
    return fitted, [(images[i], labels[i], f"#{i} (a {labels[i]})") for i in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=100, help="try one that 3 does not divide")
    fitted, samples = load(parser.parse_args().samples)

    # One device comes first: once there is a process group, every metric syncs over it.
    setups = {
        "1 device": (1, "auto"),
        "3 ranks, stock DDP": (3, "ddp"),
        "3 ranks, GatherDDPStrategy": (3, GatherDDPStrategy()),
    }
    rows = {name: evaluate(Classifier(fitted), samples, *setup) for name, setup in setups.items()}
    if all(rows.values()):
        print(f"\n{'':26}  samples  accuracy    loss  worst")
        print("\n".join(f"{name:26}  {row}" for name, row in rows.items()))


if __name__ == "__main__":
    main()
