"""Time a GradCache step on the code search example's texts, beside sentence-transformers.

python examples/benchmarks/padded_texts.py [--model NAME_OR_FOLDER] [--batch 256] [--chunk-size 16]
"""

import argparse
import functools
import pathlib
import random
import statistics
import sys
import time

import harness
import torch

from lightning_gather.losses import InfoNCELoss, chunked_forward

with harness.peers():
    import sentence_transformers
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

sys.path.append(str(pathlib.Path(__file__).parents[1]))
import stdlib_functions

OURS, UNSORTED, PEER = "chunk_mask", "no chunk_mask", "CachedMultipleNegativesRankingLoss"


def make_losses(model, chunk_size):
    """Each takes the tokens of the queries and of the documents."""

    def ours(columns, **options):
        options |= {"chunk_size": chunk_size, "chunk_output": "sentence_embedding"}
        embeddings = [chunked_forward(model, tokens, **options) for tokens in columns]
        return InfoNCELoss(temperature=0.05)(*embeddings)

    peer = CachedMultipleNegativesRankingLoss(model, scale=20.0, mini_batch_size=chunk_size)
    return {
        OURS: functools.partial(ours, chunk_mask="attention_mask"),
        UNSORTED: ours,
        PEER: lambda columns: peer(columns, None),
    }


def step(model, loss, columns):
    model.zero_grad()
    loss([dict(tokens) for tokens in columns]).backward()
    return torch.cat([x.grad.view(-1) for x in model.parameters() if x.grad is not None])


def count_tokens(model, loss, columns):
    """The tokens of one forward pass, padding included. A stand-in takes the model's place."""
    counts = []

    def count(tokens):
        counts.append(tokens["input_ids"].numel() * model.training)  # not a trial of the padding
        return {"sentence_embedding": torch.ones(len(tokens["input_ids"]), 1)}

    model.forward = count
    with torch.no_grad():
        loss(columns)
    del model.forward
    return sum(counts)


def main(args):
    model = sentence_transformers.SentenceTransformer(args.model, device="cpu")
    model.max_seq_length = args.max_tokens
    functions = random.Random(0).sample(stdlib_functions.load(5 * args.batch, False), args.batch)
    texts = [x.summary for x in functions], [x.code for x in functions]
    columns = [model.preprocess(column) for column in texts]
    losses = make_losses(model, args.chunk_size)

    few = [model.preprocess(column[: args.chunk_size + 2]) for column in texts]
    ours, theirs = (step(model.eval(), losses[name], few) for name in (OURS, PEER))
    assert (ours - theirs).norm() <= 1e-3 * theirs.norm(), "the gradients differ"

    model.train()
    times = {OURS: [], PEER: []}
    for turn in range(args.rounds):
        for name in (OURS, PEER)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            step(model, losses[name], columns)
            times[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(each) for name, each in times.items() if each}

    real = sum(int(tokens["attention_mask"].sum()) for tokens in columns)
    print(f"\nOne process, {torch.get_num_threads()} threads; torch {torch.__version__}, ", end="")
    print(f"sentence-transformers {sentence_transformers.__version__}; {real} real tokens\n")
    print("| step | encoded / real tokens | s | speed / peer's |\n| --- | --- | --- | --- |")
    for name, loss in losses.items():
        timing = "- | -"
        if name in seconds:
            timing = f"{seconds[name]:.1f} | {seconds[PEER] / seconds[name]:.2f}"
        print(f"| {name} | {count_tokens(model, loss, columns) / real:.2f} | {timing} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch", type=int, default=256, help="pairs")
    parser.add_argument("--chunk-size", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=64, help="as in the example")
    parser.add_argument("--rounds", type=int, default=3, help="0 only counts the tokens")
    main(parser.parse_args())
