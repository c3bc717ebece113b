"""Time InfoNCE with a false-negative mask or with logQ, and distillation, beside dense losses.

python examples/benchmarks/recipes.py [--size 4096x128] [--memory-size 32768x64]
"""

import argparse

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F
from dense_losses import all_rows, local_masked_loss

from lightning_gather.losses import distillation_loss, info_nce_loss

with harness.peers():
    from open_clip.loss import DistillClipLoss

DIRECTIONS = "query_to_doc", "query_to_query", "doc_to_doc"


def pairs(rows, width):
    """As a half-trained model gives them."""
    a = torch.randn(rows, width)
    return a, a + 2 * torch.randn_like(a)


def masked_info_nce(rows, width):
    """The inputs, our loss and the dense one."""
    inputs = [x.requires_grad_() for x in (*pairs(rows, width), torch.randn(rows, width))]
    queries, documents, negatives = inputs
    options = {"directions": DIRECTIONS, "false_negative_margin": 0.1}
    return (
        inputs,
        lambda: info_nce_loss(queries, documents, 20.0, negatives=negatives[:, None], **options),
        lambda: local_masked_loss(*inputs, 20.0, 0.1),
    )


def two_towers(rows, width):
    """The third loss is ours without the options."""
    inputs = [x.requires_grad_() for x in pairs(rows, width)]
    weights, log_q = torch.rand(rows), -10 * torch.rand(rows)

    def dense():
        users, items = map(F.normalize, inputs)
        logits = (20 * users) @ all_rows(items).T - all_rows(log_q[:, None]).T
        terms = F.cross_entropy(
            logits, torch.arange(rows) + dist.get_rank() * rows, reduction="none"
        )
        return terms @ weights / all_rows(weights[:, None]).sum() * dist.get_world_size()

    return (
        inputs,
        lambda: info_nce_loss(*inputs, 20.0, weights=weights, log_q=log_q),
        dense,
        lambda: info_nce_loss(*inputs, 20.0),
    )


def distillation(rows, width):
    """The dense loss is the second value of open_clip's, whose backward pass alone is run."""
    inputs, teacher = [x.requires_grad_() for x in pairs(rows, width)], pairs(rows, width)
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    peer = DistillClipLoss(local_loss=True, gather_with_grad=True, cache_labels=True, **place)
    return (
        inputs,
        lambda: distillation_loss(*inputs, 14.0, *teacher, 20.0),
        lambda: peer(*map(F.normalize, inputs), 14.0, *map(F.normalize, teacher), 20.0)[1],
    )


RECIPES = {
    "InfoNCE, 3 directions, a margin, 1 hard negative each": masked_info_nce,
    "InfoNCE, weights and logQ": two_towers,
    "Distillation": distillation,
}


def steps_of(recipe, batch, width):
    inputs, *losses = recipe(batch // dist.get_world_size(), width)
    steps = [lambda loss=loss: torch.autograd.grad(loss(), inputs) for loss in losses]
    return dict(zip(("ours", "dense", "plain"), steps, strict=False))


def compare(steps, seconds):
    for ours, theirs in zip(steps["ours"](), steps["dense"](), strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm(), "the gradients differ"
    times = harness.time_in_turns(steps, seconds)
    return [
        *(f"{times[name]:.1f}" for name in ("ours", "dense")),
        f"{times['dense'] / times['ours']:.2f}x",
        *(f"{harness.peak_growth(steps[name]):.0f}" for name in ("ours", "dense")),
        f"{times['ours'] / times['plain'] - 1:+.1%}" if "plain" in times else "",
    ]


def run(args):
    if args.size:
        figures = ["ours, ms", "dense, ms", "speed-up", "ours, MiB", "dense, MiB", "options' cost"]
        harness.print_heading(["torch", "open_clip_torch"], [f"at {args.size}", *figures])
        for name, recipe in RECIPES.items():
            steps = steps_of(recipe, *map(int, args.size.split("x")))
            harness.print_row([name, *compare(steps, args.seconds)])
    if args.memory_size:
        harness.print_heading(["torch"], [f"at {args.memory_size}", "ours, MiB"])
        for name, recipe in RECIPES.items():
            batch, width = map(int, args.memory_size.split("x"))
            steps_of(recipe, 16, width)["ours"]()  # what the first call loads is no part of a step
            growth = harness.peak_growth(steps_of(recipe, batch, width)["ours"])
            harness.print_row([name, f"{growth:.0f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="4096x128", help="global batch x width; '' for none")
    parser.add_argument("--memory-size", default="32768x64", help="for memory alone; '' for none")
    parser.add_argument("--seconds", type=float, default=10, help="timing for each recipe")
    harness.launch(run, parser.parse_args())
