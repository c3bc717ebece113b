"""Train two towers to match the top half of a digit image with its bottom half.

python examples/clip_digits.py [--devices N]
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gather.callbacks import GatherOutputs
from lightning_gather.losses import CLIPLoss
from lightning_gather.metrics import EmbeddingRetrieval
from lightning_gather.strategies import GatherDDPStrategy

try:
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from error

HELD_OUT, GLOBAL_BATCH = 400, 240


class Noisy(TensorDataset):
    """The strategy seeds each sample's draws, so any number of ranks trains on the same images."""

    def __getitem__(self, index):
        (image,) = super().__getitem__(index)
        return (image + 0.1 * torch.randn_like(image),)


def tower():
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(32, 256),
        nn.GELU(),
        nn.Linear(256, 256),
        nn.GELU(),
        nn.Linear(256, 64),
    )


class HalvesCLIP(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = tower(), tower()
        self.loss = CLIPLoss()
        self.retrieval = EmbeddingRetrieval(top_k=(1, 5, 10))

    def forward(self, images):
        return self.top(images[:, :4]), self.bottom(images[:, 4:])

    def training_step(self, batch):
        loss = self.loss(*self(*batch))  # over all ranks' pairs
        self.log_dict({"loss": loss, "temperature": self.loss.temperature}, prog_bar=True)
        return loss

    def test_step(self, batch):
        top, bottom = self(*batch)
        self.retrieval.update(top, bottom)
        return {"top": top, "bottom": bottom}  # for GatherOutputs

    def on_test_epoch_end(self):
        self.log_dict(self.retrieval.compute())
        self.retrieval.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def save_matches(images, embeddings, path, queries=8, matches=5):
    """Draw a top half in each row, then its best bottom halves. The true one has a green frame."""
    top, bottom = (nn.functional.normalize(embeddings[side]) for side in ("top", "bottom"))
    best = (top[:queries] @ bottom.T).topk(matches).indices
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    grid = figure.subplots(queries, 1 + matches, subplot_kw={"xticks": [], "yticks": []})
    for query, row in enumerate(grid):
        halves = [images[query, :4], *images[best[query], 4:]]
        for axes, half in zip(row, halves, strict=True):
            axes.imshow(half, cmap="gray_r", vmin=0, vmax=1)
        for axes, match in zip(row[1:], best[query], strict=True):
            if match == query:
                axes.spines[:].set(color="tab:green", linewidth=4)
    for column, axes in enumerate(grid[0]):
        axes.set_title(f"match {column}" if column else "top half")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, help="ranks a node (default: all GPUs, or 2 CPUs)")
    parser.add_argument("--nodes", type=int, default=1, help="machines, under torchrun or SLURM")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--picture", default="clip_digits.png", help="where to save the matches")
    args = parser.parse_args()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0

    L.seed_everything(0, verbose=False)
    images = torch.tensor(load_digits().images / 16, dtype=torch.float32)
    images = images[torch.randperm(len(images))]
    held_out, training = images[:HELD_OUT], images[HELD_OUT:]

    outputs = GatherOutputs("test")
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=args.devices or gpus or 2,
        num_nodes=args.nodes,
        strategy=GatherDDPStrategy(),
        callbacks=[outputs],
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    batch_size = max(2, GLOBAL_BATCH // trainer.world_size)
    model = HalvesCLIP()
    trainer.fit(model, DataLoader(Noisy(training), batch_size, shuffle=True))
    (scores,) = trainer.test(model, DataLoader(TensorDataset(held_out), batch_size), verbose=False)

    if trainer.is_global_zero:
        for k in (1, 5, 10):
            print(f"recall@{k}: {scores[f'recall@{k}']:.3f}")
        save_matches(held_out, outputs.result("test"), args.picture)
        print(f"Saved some queries with their best matches to {args.picture}")


if __name__ == "__main__":
    main()
