"""Time a training step of a small text encoder under DDP, whole and in chunks.

python examples/benchmarks/chunked_forward.py [--batch 1024] [--chunk-sizes 128 32]
"""

import argparse
import functools

import harness
import torch
import torch.distributed as dist
from torch import nn

from lightning_gather.losses import InfoNCELoss, chunked_forward

VOCABULARY = 1000


class Retriever(nn.Module):
    def __init__(self, width):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.table = nn.Embedding(VOCABULARY, width)
        self.layers = nn.TransformerEncoder(layer, num_layers=2)
        self.loss = InfoNCELoss()

    def encode(self, tokens):
        return self.layers(self.table(tokens)).mean(1)

    def forward(self, texts, chunk_size):
        if chunk_size is None:
            return self.loss(*map(self.encode, texts))
        return self.loss(*(chunked_forward(self.encode, x, chunk_size=chunk_size) for x in texts))


def run(args):
    model = nn.parallel.DistributedDataParallel(Retriever(args.width))
    texts = torch.randint(VOCABULARY, (2, args.batch // dist.get_world_size(), args.length))

    def step(chunk_size):
        model.zero_grad()
        model(texts, chunk_size).backward()
        return torch.cat([parameter.grad.view(-1) for parameter in model.parameters()])

    steps = {size: functools.partial(step, size) for size in (None, *args.chunk_sizes)}
    whole, *chunked = (each() for each in steps.values())
    assert all((x - whole).norm() <= 1e-3 * whole.norm() for x in chunked), "the gradients differ"
    times = harness.time_in_turns(steps, args.seconds)
    harness.print_heading(["torch"], ["chunk size", "ms", "time / whole", "MiB"])
    for size, time in times.items():
        cells = (
            f"{time:.0f}",
            f"{time / times[None]:.2f}",
            f"{harness.peak_growth(steps[size]):.0f}",
        )
        harness.print_row([str(size or "whole"), *cells])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=1024, help="pairs over all ranks")
    parser.add_argument("--length", type=int, default=32, help="tokens in a text")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--chunk-sizes", nargs="+", type=int, default=[128, 32])
    parser.add_argument("--seconds", type=float, default=10)
    harness.launch(run, parser.parse_args())
