"""Time all_gather on uneven ranks beside MONAI, torchmetrics and all_gather_object.

python examples/benchmarks/gather.py [--cases 256,200x512 32*64,50x16 ...]
"""

import argparse
import re

import harness
import torch
import torch.distributed as dist
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_gather import all_gather

with harness.peers():
    from monai.utils import evenly_divisible_all_gather

CASES = ["8,5x16", "256,200x512", "32768,30000x512", "32768,100x512", "32*64,50x16"]
SCALING = ["3277,3000x512", "32768,30000x512", "320*64,50x16", "3200*64,50x16"]
CHUNK_BYTES = 4 * 2**20


def parse(case):
    """This rank's tensors, and the most rows on any rank."""
    count, rows, width = re.fullmatch(r"(?:(\d+)\*)?([\d,]+)x(\d+)", case).groups("1")
    rows = [int(each) for each in rows.split(",")]
    return [torch.randn(rows[dist.get_rank()], int(width)) for _ in range(int(count))], max(rows)


def by_pickle(tensors):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, tensors)
    return [torch.cat(parts) for parts in zip(*by_rank, strict=True)]


def bare_gather(tensors, rows):
    """torch's own gather of one buffer, as if every rank had the most rows. It checks nothing."""
    own = torch.zeros(len(tensors) * rows, tensors[0].shape[1])
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return lambda: gather(own.new_empty(dist.get_world_size() * len(own), own.shape[1]), own)


def compare(case, seconds):
    tensors, rows = parse(case)
    data = tensors if len(tensors) > 1 else tensors[0]
    peers = {
        "MONAI": lambda: [evenly_divisible_all_gather(each) for each in tensors],
        "torchmetrics": lambda: [torch.cat(gather_all_tensors(each)) for each in tensors],
        "all_gather_object": lambda: by_pickle(tensors),
    }
    for peer in peers.values():
        assert all(map(torch.equal, all_gather(tensors), peer())), "the results differ"
    steps = {"ours": lambda: all_gather(data), **peers}
    memory = {name: harness.peak_growth(step) for name, step in steps.items()}
    times = harness.time_in_turns(steps | {"bare": bare_gather(tensors, rows)}, seconds)
    fastest = min(peers, key=times.get)
    return [
        case,
        f"{times['ours']:.2f}",
        f"{times[fastest]:.2f} ({fastest})",
        f"{times[fastest] / times['ours']:.2f}x",
        f"{times['bare']:.2f}",
        f"{memory['ours']:.0f}",
        f"{min(memory[name] for name in peers):.0f}",
    ]


def scale(case, seconds):
    tensors, _ = parse(case)
    columns = [each.T for each in tensors]  # joined along dim 1, so every byte is staged
    steps = {
        "plain": lambda: all_gather(tensors),
        "staged": lambda: all_gather(columns, dim=1),
        "chunked": lambda: all_gather(columns, dim=1, chunk_bytes=CHUNK_BYTES),
    }
    result = sum(each.nbytes for each in all_gather(tensors)) / 2**20
    memory = [harness.peak_growth(step) for step in steps.values()]
    time = harness.time_in_turns({"plain": steps["plain"]}, seconds)["plain"]
    return [case, f"{time:.1f}", *(f"{each:.0f}" for each in (result, *memory))]


def run(args):
    times = ["ours, ms", "fastest peer, ms", "speed-up", "bare gather, ms"]
    columns = ["rows by rank x width", *times, "ours, MiB", "leanest peer, MiB"]
    harness.print_heading(["torch", "monai", "torchmetrics"], columns)
    for case in args.cases:
        harness.print_row(compare(case, args.seconds))
    memory = ["result, MiB", "peak, MiB", "strided, MiB", "strided in chunks, MiB"]
    harness.print_heading(["torch"], ["rows by rank x width", "ms", *memory])
    for case in args.scaling:
        harness.print_row(scale(case, args.seconds / 2))


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="*", default=CASES, help="[tensors*]rows,rows x width")
    parser.add_argument("--scaling", nargs="*", default=SCALING, help="cases for ours alone")
    parser.add_argument("--seconds", type=float, default=4, help="timing for each case")
    return parser


if __name__ == "__main__":
    harness.launch(run, make_parser().parse_args())
