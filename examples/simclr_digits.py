"""Learn features of digit images by SimCLR or SupCon, and judge them by their nearest neighbours.

python examples/simclr_digits.py [--supervised] [--devices N]
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gather.losses import NTXentLoss, SupConLoss
from lightning_gather.metrics import KNNAccuracy
from lightning_gather.strategies import GatherDDPStrategy

try:
    from sklearn.datasets import load_digits
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from error

HELD_OUT = 400
GLOBAL_BATCH = 240


def distort(images):
    """Turn, stretch and shift each image a little."""
    transforms = torch.eye(2, 3) + 0.12 * torch.randn(len(images), 2, 3)
    grid = F.affine_grid(transforms.to(images), images.shape, align_corners=False)
    return F.grid_sample(images, grid, align_corners=False) + 0.05 * torch.randn_like(images)


class TwoViews(TensorDataset):
    """The strategy seeds each sample's draws, so any number of ranks trains on the same views."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return *distort(torch.stack([image, image])), label


def block(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.GELU())


class Contrastive(L.LightningModule):
    def __init__(self, supervised):
        super().__init__()
        # The strategy joins BatchNorm's statistics over the ranks.
        self.encoder = nn.Sequential(nn.Flatten(), block(64, 256), block(256, 256))
        self.head = nn.Linear(256, 32)
        self.supervised = supervised
        self.loss = SupConLoss() if supervised else NTXentLoss(temperature=0.5)
        self.knn = KNNAccuracy(k=5)

    def forward(self, images):
        return self.head(self.encoder(images))

    def training_step(self, batch):
        first, second, labels = batch
        views = self(first), self(second)
        if self.supervised:
            loss = self.loss(torch.cat(views), labels.repeat(2))
        else:
            loss = self.loss(*views)
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch, batch_idx, dataloader_idx):
        images, labels = batch
        self.knn.update(self(images), labels, bank=dataloader_idx == 0)

    def on_test_epoch_end(self):
        self.log("accuracy", self.knn.compute(), sync_dist=True)
        self.knn.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--supervised", action="store_true", help="SupCon, which uses the labels")
    parser.add_argument("--devices", type=int, help="ranks (default: all GPUs, or 2 CPUs)")
    parser.add_argument("--epochs", type=int, default=40)
    args = parser.parse_args()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0

    L.seed_everything(0, verbose=False)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    held_out, training = (
        TensorDataset(images[rows], labels[rows])
        for rows in torch.randperm(len(images)).tensor_split([HELD_OUT])
    )
    # Held-out images are distorted, since plain pixels already classify the clean ones.
    held_out.tensors = distort(held_out.tensors[0]), held_out.tensors[1]

    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=args.devices or gpus or 2,
        strategy=GatherDDPStrategy(),
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    batch_size = max(2, GLOBAL_BATCH // trainer.world_size)
    bank_and_queries = [DataLoader(training, batch_size), DataLoader(held_out, batch_size)]
    model = Contrastive(args.supervised)
    before = trainer.test(model, bank_and_queries, verbose=False)[0]["accuracy"]
    trainer.fit(model, DataLoader(TwoViews(*training.tensors), batch_size, shuffle=True))
    after = trainer.test(model, bank_and_queries, verbose=False)[0]["accuracy"]
    if trainer.is_global_zero:
        print(f"5-NN accuracy before: {before:.3f}\n5-NN accuracy after: {after:.3f}")


if __name__ == "__main__":
    main()
