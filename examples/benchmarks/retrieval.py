"""Time search and the metrics that use it, beside faiss' and sentence-transformers' exact search.

python examples/benchmarks/retrieval.py [--cases QUERIES,DOCUMENTS,WIDTH,K[,ROWS] ...]

ROWS is `gaussian`, `collapsed` (all alike), or the name of a Hugging Face encoder, whose outputs
for the tokens of Python's standard library are then searched.
"""

import argparse
import pathlib
import statistics
import sys
import time

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_gather import all_gather, search
from lightning_gather.metrics import EmbeddingRetrieval, KNNAccuracy

with harness.peers():
    import faiss
    from sentence_transformers.util import semantic_search


def own_part(rows):
    return rows.tensor_split(dist.get_world_size())[dist.get_rank()]


def make_rows(count, width, kind="gaussian"):
    """Unit rows, the same on all ranks."""
    torch.manual_seed(0)
    if kind in ("gaussian", "collapsed"):
        return F.normalize((torch.randn if kind == "gaussian" else torch.ones)(count, width))
    rows = all_gather(encode_code(kind, count // dist.get_world_size() + 1))
    return F.normalize(rows[torch.randperm(len(rows))[:count], :width])


@torch.no_grad()
def encode_code(name, count):
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
    import stdlib_functions
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer, rows = (
        AutoModel.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
        [],
    )
    functions = stdlib_functions.load(count // 8, held_out=False)
    for function in functions[dist.get_rank() :: dist.get_world_size()]:
        tokens = tokenizer(function.code, truncation=True, max_length=128, return_tensors="pt")
        rows += model(**tokens).last_hidden_state[0]
        if len(rows) >= count:
            return torch.stack(rows)
    raise SystemExit("The standard library has too few tokens for so many rows.")


def alone(queries, documents, k):
    """The steps that rank 0 takes by itself. Each returns the scores."""
    group, index = dist.new_group([0]), faiss.IndexFlatIP(documents.shape[1])
    index.add(documents.numpy())

    def ours():
        return search(queries, documents, k, normalize=False, group=group)[0]

    def in_float32():
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return ours()

    def bare_products():
        scores = torch.empty(1024, 1024)
        for strip in queries.split(1024):
            for tile in documents.split(1024):
                torch.mm(
                    tile, strip.T, out=scores.view(-1)[: len(tile) * len(strip)].view(len(tile), -1)
                )

    steps = {
        "The bare float32 products, 1 rank": bare_products,
        "faiss' `IndexFlatIP`, 1 rank": lambda: torch.tensor(index.search(queries.numpy(), k)[0]),
        "`search`, 1 rank": ours,
    }
    if getattr(torch.cpu, "get_capabilities", dict)().get("avx512_bf16"):
        steps["`search`, 1 rank, not screened in bfloat16"] = in_float32
    return {name: float if dist.get_rank() else step for name, step in steps.items()}


def together(queries, documents, k):
    """The steps that all ranks share. The peer needs every document on each."""
    retrieval, knn = EmbeddingRetrieval(k), KNNAccuracy(k)
    for ids in own_part(torch.arange(len(documents))).split(1000):
        retrieval.update(documents=documents[ids], document_ids=ids)
        knn.update(documents[ids], ids % 10, bank=True)
    own, ids = own_part(queries), own_part(torch.arange(len(queries)))
    retrieval.update(own, relevant_ids=ids)
    knn.update(own, ids % 10)
    steps = {
        "`search`": lambda: search(own, own_part(documents), k, normalize=False),
        "`EmbeddingRetrieval`": retrieval.compute,
        "`KNNAccuracy`": knn.compute,
        "`semantic_search`": lambda: semantic_search(own, documents, 500, top_k=k),
    }
    return {f"{name}, {dist.get_world_size()} ranks": step for name, step in steps.items()}


def measure(step):
    """The result, the seconds and the growth in MiB of one call."""
    results = []
    dist.barrier()

    def timed():
        start = time.perf_counter()
        results.extend([step(), time.perf_counter() - start])

    growth = harness.peak_growth(timed)
    return results[0], harness.slowest(results[1]), growth


def run(args):
    faiss.omp_set_num_threads(1)
    for case in args.cases:
        (count, size, width, k), kind = map(int, case.split(",")[:4]), case.split(",")[4:]
        sides = make_rows(count + size, width, *kind).split([count, size])
        steps = alone(*sides, k) | together(*sides, k)
        rounds = [[measure(step) for step in steps.values()] for _ in range(args.rounds)]
        if dist.get_rank() == 0:
            _, theirs, *ours, (shared, _) = (result for result, _, _ in rounds[0][:-3])
            torch.testing.assert_close([*ours, shared], [theirs] * len(ours) + [own_part(theirs)])
        title = ", ".join([f"{count} queries in {size} x {width}", f"k = {k}", *kind])
        columns = [title, "s", "speed / faiss'", "MiB beyond the embeddings"]
        harness.print_heading(["torch", "faiss-cpu", "sentence-transformers"], columns)
        by_step = list(zip(*rounds, strict=True))
        times = [statistics.median(seconds for _, seconds, _ in each) for each in by_step]
        for name, seconds, each in zip(steps, times, by_step, strict=True):
            growth = max(growth for *_, growth in each)
            harness.print_row(
                [name, f"{seconds:.2f}", f"{times[1] / seconds:.2f}", f"{growth:.0f}"]
            )


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=["2000,200000,128,10", "1000,100000,768,100"])
    parser.add_argument("--rounds", type=int, default=3, help="the median is shown")
    return parser.parse_args(argv)


if __name__ == "__main__":
    harness.launch(run, parse())
