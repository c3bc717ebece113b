"""Time EmbeddingRetrieval on all ranks and on one, beside sentence-transformers' search.

python examples/benchmarks/retrieval.py [--queries 10000 --documents 200000 --width 128]
"""

import argparse
import statistics
import time

import harness
import torch
import torch.distributed as dist

from lightning_gather.metrics import EmbeddingRetrieval, KNNAccuracy

with harness.peers():
    from sentence_transformers.util import semantic_search


def batches(count, rank, ranks):
    rows = torch.arange(count).tensor_split(ranks)[rank]
    return [slice(part[0], part[-1] + 1) for part in rows.split(1000) if len(part)]


def retrieval(queries, documents, rank, ranks):
    """Query i looks for document i."""
    metric, ids = EmbeddingRetrieval(sync_on_compute=ranks > 1), torch.arange(len(documents))
    for rows in batches(len(documents), rank, ranks):
        metric.update(documents=documents[rows], document_ids=ids[rows])
    for rows in batches(len(queries), rank, ranks):
        metric.update(queries[rows], relevant_ids=ids[rows])
    return lambda: metric.compute()["recall@10"].item()


def knn(queries, documents, rank, ranks):
    metric, labels = KNNAccuracy(), torch.arange(len(documents)) % 10
    for side in (queries, documents):
        for rows in batches(len(side), rank, ranks):
            metric.update(side[rows], labels[rows], bank=side is documents)
    return lambda: metric.compute().item()


def peer(queries, documents, rank, ranks):
    """The search alone, for this rank's share of the queries, with every document at hand."""
    rows = torch.arange(len(queries)).tensor_split(ranks)[rank]

    def step():
        found = semantic_search(queries[rows], documents, query_chunk_size=500, top_k=10)
        pairs = zip(rows.tolist(), found, strict=True)
        hits = torch.tensor(sum(row == hit["corpus_id"] for row, best in pairs for hit in best))
        dist.all_reduce(hits)
        return hits.item() / len(queries)

    return step


def measure(step):
    """The result, the seconds and the growth in MiB of one call, which is too long to repeat."""
    results = []
    dist.barrier()

    def timed():
        start = time.perf_counter()
        results.extend([step(), time.perf_counter() - start])

    growth = harness.peak_growth(timed)
    return *harness.slowest(results), growth


def run(args):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    documents = torch.randn(args.documents, args.width)
    queries = documents[: args.queries] + 2.5 * torch.randn(args.queries, args.width)
    steps = {
        "EmbeddingRetrieval, 1 rank": retrieval(queries, documents, 0, 1) if rank == 0 else float,
        f"EmbeddingRetrieval, {ranks} ranks": retrieval(queries, documents, rank, ranks),
        f"semantic_search, {ranks} ranks": peer(queries, documents, rank, ranks),
        f"KNNAccuracy(k=20), {ranks} ranks": knn(queries, documents, rank, ranks),
    }
    rounds = [[measure(step) for step in steps.values()] for _ in range(args.rounds)]
    recalls = [result for result, _, _ in rounds[0][:3]]
    assert max(recalls) - min(recalls) < 1e-3, f"the recalls differ: {recalls}"
    size = f"{args.queries} queries, {args.documents} x {args.width} documents"
    columns = [size, "s", "share of 1 rank's time", "MiB beyond the embeddings"]
    harness.print_heading(["torch", "sentence-transformers"], columns)
    times = [statistics.median(x[1] for x in each) for each in zip(*rounds, strict=True)]
    for name, seconds, each in zip(steps, times, zip(*rounds, strict=True), strict=True):
        growth = max(x[2] for x in each)
        harness.print_row([name, f"{seconds:.2f}", f"{seconds / times[0]:.2f}", f"{growth:.0f}"])


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("--documents", type=int, default=200_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown")
    return parser.parse_args(argv)


if __name__ == "__main__":
    harness.launch(run, parse())
