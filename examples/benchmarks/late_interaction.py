"""Time maxsim_loss and a MaxSim search, and their memory, beside sentence-transformers'.

python examples/benchmarks/late_interaction.py [--pairs 128] [--tokens 32x180] [--corpus 2000]
"""

import argparse
import functools

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_gather import search
from lightning_gather.losses import maxsim_loss

with harness.peers():
    from sentence_transformers.multi_vector_encoder.losses import (
        MultiVectorMultipleNegativesRankingLoss,
    )
    from sentence_transformers.util import maxsim

PEER = "sentence-transformers"
SMALL_CHUNKS = 2**22  # elements; on a CPU they are faster than the peer's default of 10^8


class GivenTokens(torch.nn.Module):
    """Stands in for the peer's model, so that only its loss is timed."""

    similarity = staticmethod(maxsim)

    def forward(self, features, **_):
        return {"token_embeddings": F.normalize(features["tokens"], dim=2), **features}


def make_texts(rows, length, width, is_padded):
    """Padded ones have from a quarter of ``length`` to all of it."""
    lengths = torch.randint(max(1, length // 4) if is_padded else length, length + 1, (rows, 1))
    return F.normalize(torch.randn(rows, length, width), dim=2), torch.arange(length) < lengths


def own_part(rows):
    return rows.tensor_split(dist.get_world_size())[dist.get_rank()]


def loss_steps(args, pairs, is_padded):
    """Each gives the gradients."""
    rows = pairs // dist.get_world_size()
    sides = [make_texts(rows, length, args.width, is_padded) for length in args.tokens]
    tokens, masks = [x.requires_grad_() for x, _ in sides], [mask for _, mask in sides]
    peer = MultiVectorMultipleNegativesRankingLoss(GivenTokens(), gather_across_devices=True)
    columns = [{"tokens": x, "attention_mask": mask} for x, mask in sides]
    losses = {
        "ours": lambda: maxsim_loss(*tokens, 1.0, query_mask=masks[0], document_mask=masks[1]),
        PEER: lambda: peer(columns),
    }
    return {name: lambda f=f: torch.autograd.grad(f(), tokens) for name, f in losses.items()}


def search_steps(args, size, is_padded):
    """Each gives the best scores. The peer shares out the queries, and holds every document."""
    torch.manual_seed(0)
    queries, query_mask = map(
        own_part, make_texts(args.queries, args.tokens[0], args.width, is_padded)
    )
    documents, mask = make_texts(size, args.tokens[1], args.width, is_padded)
    options = {"query_mask": query_mask, "document_mask": own_part(mask), "normalize": False}

    def theirs(chunk_elements=None):
        return maxsim(queries, documents, query_mask, mask, chunk_elements).topk(10).values

    return {
        "ours": lambda: search(queries, own_part(documents), 10, score="maxsim", **options)[0],
        PEER: theirs,
        f"{PEER}, small chunks": functools.partial(theirs, SMALL_CHUNKS),
    }


def assert_agree(ours, theirs):
    """By norm, since rounding may pick another of two tokens that nearly tie."""
    for x, y in zip(ours, theirs, strict=True):
        assert (x - y).norm() <= 1e-2 * y.norm()


def run(args):
    tokens = f"{args.tokens[0]} x {args.tokens[1]} tokens of width {args.width}"
    columns = [tokens, "contender", "ms", "our speed-up", "MiB beyond the embeddings"]
    harness.print_heading(["torch", PEER], columns)
    for make_steps, title, size in (
        (loss_steps, "The loss of {} pairs", args.pairs),
        (search_steps, f"{args.queries} queries in {{}} documents", args.corpus),
    ):
        for is_padded in (False, True) if size else ():
            steps = make_steps(args, size, is_padded)
            assert_agree(steps["ours"](), steps[PEER]())
            times = harness.time_in_turns(steps, args.seconds)
            for name, step in steps.items():
                cells = f"{times[name]:.0f}", f"{times[name] / times['ours']:.2f}"
                case = title.format(size) + ", padded" * is_padded
                harness.print_row([case, name, *cells, f"{harness.peak_growth(step):.0f}"])
        if size and args.growth:
            growth = harness.peak_growth(make_steps(args, size * args.growth, False)["ours"])
            harness.print_row([title.format(size * args.growth), "ours", "", "", f"{growth:.0f}"])


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=128, help="over all ranks; 0 skips the loss")
    parser.add_argument("--corpus", type=int, default=1000, help="0 skips the search")
    parser.add_argument("--queries", type=int, default=32)
    parser.add_argument("--tokens", type=lambda x: [*map(int, x.split("x"))], default="32x180")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--growth", type=int, default=10, help="our memory at this times the size")
    parser.add_argument("--seconds", type=float, default=3, help="timing for each case")
    return parser.parse_args(argv)


if __name__ == "__main__":
    harness.launch(run, parse())
