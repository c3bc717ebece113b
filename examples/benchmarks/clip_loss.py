"""Time clip_loss, forward and backward, beside open_clip's fastest exact mode.

python examples/benchmarks/clip_loss.py [--sizes 8192x128 ...]
"""

import argparse

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_gather.losses import clip_loss

with harness.peers():
    from open_clip.loss import ClipLoss


def compare(batch, width, scale, seconds):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    a = torch.randn(batch // ranks, width)
    b = a + 2 * torch.randn_like(a)  # a half-trained model
    inputs = [tensor.requires_grad_() for tensor in (a, b, torch.tensor(scale))]
    peer = ClipLoss(
        local_loss=True, gather_with_grad=True, cache_labels=True, rank=rank, world_size=ranks
    )
    steps = {
        "ours": lambda: torch.autograd.grad(clip_loss(*inputs), inputs),
        "peer": lambda: torch.autograd.grad(
            peer(F.normalize(a), F.normalize(b), inputs[2]), inputs
        ),
    }
    for ours, theirs in zip(steps["ours"]()[:2], steps["peer"]()[:2], strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm(), "the gradients differ"
    memory = {name: harness.peak_growth(step) for name, step in steps.items()}
    steps["products"] = bare_products(len(a), batch, width)
    times = harness.time_in_turns(steps, seconds)
    return [
        f"{batch} x {width}",
        f"{times['ours']:.1f}",
        f"{times['peer']:.1f}",
        f"{times['peer'] / times['ours']:.2f}x",
        f"{times['products']:.1f}",
        f"{times['ours'] / times['products']:.2f}",
        f"{memory['ours']:.0f}",
        f"{memory['peer']:.0f}",
    ]


def bare_products(rows, columns, width):
    """The three matrix products that no exact method can avoid, into memory that is at hand."""
    a, b, logits = torch.randn(rows, width), torch.randn(columns, width), torch.empty(rows, columns)
    for_a, for_b = torch.empty_like(a), torch.empty_like(b)

    def multiply():
        torch.mm(a, b.T, out=logits)
        torch.mm(logits, b, out=for_a)
        torch.mm(logits.T, a, out=for_b)

    return multiply


def memory_of_one_step(batch, width, scale):
    a, b = (torch.randn(batch // dist.get_world_size(), width, requires_grad=True) for _ in "ab")
    clip_loss(a[:1], b[:1], scale).backward()  # what the first call loads is no part of a step
    return harness.peak_growth(lambda: clip_loss(a, b, scale).backward())


def run(args):
    times = ["ours, ms", "open_clip, ms", "speed-up", "3 products, ms", "ours / products"]
    columns = ["global batch x width", *times, "ours, MiB", "open_clip, MiB"]
    harness.print_heading(["torch", "open_clip_torch"], columns)
    for size in args.sizes:
        batch, width = map(int, size.split("x"))
        harness.print_row(compare(batch, width, args.scale, args.seconds))
    if args.memory_size:
        batch, width = map(int, args.memory_size.split("x"))
        harness.print_heading(["torch"], ["global batch x width", "ours, MiB", "dense logits, MiB"])
        dense = batch // dist.get_world_size() * batch * 4 / 2**20
        growth = memory_of_one_step(batch, width, args.scale)
        harness.print_row([f"{batch} x {width}", f"{growth:.0f}", f"{dense:.0f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = ["256x128", "1024x512", "8192x128", "8192x512", "16384x256"]
    parser.add_argument("--sizes", nargs="*", default=sizes, help="global batch x width")
    parser.add_argument("--memory-size", default="32768x64", help="for memory alone; '' for none")
    parser.add_argument("--scale", type=float, default=1 / 0.07, help="the logit scale")
    parser.add_argument("--seconds", type=float, default=10, help="timing for each size")
    harness.launch(run, parser.parse_args())
