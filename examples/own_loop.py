"""Train and evaluate two towers in a plain DDP loop. Any number of ranks prints the same.

python examples/own_loop.py [--ranks 2]
"""

import argparse
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gather import all_reduce
from lightning_gather.losses import clip_loss
from lightning_gather.metrics import EmbeddingRetrieval
from lightning_gather.samplers import ShardedLoader

GLOBAL_BATCH_SIZE = 48


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.document = nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, queries, documents):
        return self.query(queries), self.document(documents)


def make_pairs(rows):
    """A document is its query, reversed and with noise."""
    queries = torch.randn(rows, 16)
    return TensorDataset(queries, queries.flip(1) + 0.5 * torch.randn(rows, 16))


def train_and_evaluate():
    torch.manual_seed(0)  # every rank makes the same data
    training, test = make_pairs(481), make_pairs(97)  # the last batch of each has one pair
    model, batch_size = Towers(), GLOBAL_BATCH_SIZE // dist.get_world_size()
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    loader = ShardedLoader(DataLoader(training, batch_size, shuffle=True))
    for _ in range(5):
        for batch in loader:
            queries, documents = wrapped(*batch)
            loss = clip_loss(queries, documents, 10.0) + 0.1 * queries.square().mean()
            optimizer.zero_grad()
            loader.weigh(loss).backward()  # so that a rank's mean counts by its rows
            optimizer.step()

    # A rank may get fewer batches here, so call the model itself: DDP's forward may communicate.
    retrieval, pairs = EmbeddingRetrieval(top_k=5), 0
    with torch.no_grad():
        for batch in ShardedLoader(DataLoader(test, batch_size), stand_ins=False):
            retrieval.update(*model(*batch))
            pairs += len(batch[0])
    return {"pairs": all_reduce(pairs), **retrieval.compute()}


def run_rank(rank, ranks, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    results = train_and_evaluate()
    if rank == 0:
        print("\n".join(f"{name}: {value:.3g}" for name, value in results.items()))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, choices=(1, 2, 3, 4))
    ranks = parser.parse_args().ranks
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (ranks, f"file://{folder}/store"), ranks)


if __name__ == "__main__":
    main()
