"""The memory that EmbeddingRetrieval's compute takes on a rank, beside its part of the corpus.

python examples/benchmarks/retrieval_memory.py [--ranks 3] [--documents 3000000]
"""

import argparse

import harness
import torch
import torch.distributed as dist

from lightning_gather.metrics import EmbeddingRetrieval


def run(args):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    metric, own = EmbeddingRetrieval(), torch.arange(args.documents).tensor_split(ranks)[rank]
    for ids in own.split(1000):
        metric.update(documents=torch.rand(len(ids), args.width) - 0.5, document_ids=ids)
    queries = metric.documents[0][: args.queries // ranks]
    metric.update(queries, relevant_ids=own[: len(queries)])
    scores = {}
    growth = harness.peak_growth(lambda: scores.update(metric.compute()))
    assert scores["recall@1"] == 1, "each query is its own document"
    columns = [f"{args.documents} x {args.width} on", "a rank's documents, MiB", "`compute`, MiB"]
    harness.print_heading(["torch"], columns)
    held = len(own) * args.width * 4 / 2**20
    harness.print_row([f"{ranks} ranks", f"{held:.0f}", f"{growth:.0f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--documents", type=int, default=3_000_000, help="over all ranks")
    parser.add_argument("--queries", type=int, default=990, help="over all ranks")
    parser.add_argument("--width", type=int, default=128)
    options = parser.parse_args()
    harness.launch(run, options, ranks=options.ranks)
