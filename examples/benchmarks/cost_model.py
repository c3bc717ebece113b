"""Estimate a step of clip_loss on H100s, beside a dense local loss. It needs no GPU.

python examples/benchmarks/cost_model.py [--cases 32768x768,8,bfloat16,side ...] [--largest 10]

It traces the real operations of one rank, forward and backward, and prices them one after another.
Only a collective overlaps with kernels, until its result is needed. Only the host's time is
measured, on this CPU: that of a step on CPU tensors of two rows, plus the driver's for each launch.
"""

import argparse
import collections
import contextlib
import functools
import importlib.util
import math
import statistics
import timeit

import cost_tracing
import torch
from dense_losses import local_clip_loss

from lightning_gather.losses import clip_loss

# Seconds, bytes a second, and operations a second. The first four lines are an H100's.
MEMORY_RATE = 3.0e12
PRODUCT_RATES = {2: 790e12, 4: 51e12, 8: 51e12}  # by an operand's item size; without TF32
TF32_RATE = 395e12
LAUNCH = 6e-6
DRIVER = 4e-6  # of the host's time, for a launch
MISALIGNED_SLOWDOWN = 2  # of a product on tensor cores with a stride that is no multiple of 8
WAIT = 20e-6  # from the end of the device's queue to its next kernel
LINK_RATE = 350e9  # of a ring, over NVLink or over eight network cards a node
LINK_LATENCY, CLUSTER_LATENCY, NODE_SIZE = 20e-6, 60e-6, 8
HOST_LATENCY, HOST_RATE = 100e-6, 2e9  # of gloo

CASES = [
    "65536x768,1,bfloat16,side",
    "65536x768,1,float32,side",
    "32768x768,8,bfloat16,side",
    "32768x768,64,bfloat16,alone",
    "1024x512,8,bfloat16,side",
]


def seconds_of(record, ranks):
    if record.kind == "launch":
        return max(LAUNCH, record.nbytes / MEMORY_RATE, product_seconds(record))
    if record.kind == "collective":
        latency = LINK_LATENCY if ranks <= NODE_SIZE else CLUSTER_LATENCY
        return latency + record.nbytes * (1 - 1 / ranks) / LINK_RATE
    if record.kind == "host collective":
        return HOST_LATENCY + record.nbytes / HOST_RATE
    return WAIT if record.kind == "wait" else 0


def product_seconds(record):
    if not (operands := record.operands):
        return 0
    (dtype, left, _), (_, right, _), _ = operands
    rate = TF32_RATE if record.what.endswith("TF32") else PRODUCT_RATES[dtype.itemsize]
    seconds = 2 * math.prod(left) * math.prod(right[1:][-1:]) / rate
    is_misaligned = any(max(strides, default=0) % 8 for _, _, strides in operands)
    return seconds * (MISALIGNED_SLOWDOWN if is_misaligned and rate >= TF32_RATE else 1)


def total_seconds(records, ranks):
    now = link_free = 0.0
    for record in records:
        if record.kind == "collective":
            link_free = max(now, link_free) + seconds_of(record, ranks)
            now += LAUNCH
        elif record.kind == "join":
            now = max(now, link_free)
        else:
            now += seconds_of(record, ranks)
    return max(now, link_free)


@contextlib.contextmanager
def on_torch_2_6():
    with cost_tracing.triton_launches(), cost_tracing.without_out_dtype():
        yield


def contenders():
    """Each one's loss, and the context in which to trace it."""
    found = {}
    if importlib.util.find_spec("triton"):  # which the default takes on CUDA
        with_triton = functools.partial(clip_loss, impl="triton")
        found["ours"] = with_triton, cost_tracing.triton_launches
        found["ours, torch 2.6"] = with_triton, on_torch_2_6
    found["ours, torch"] = functools.partial(clip_loss, impl="torch"), contextlib.nullcontext
    return found | {"dense, local": (local_clip_loss, contextlib.nullcontext)}


def step(loss, inputs):
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        value = loss(*inputs)
    torch.autograd.grad(value, inputs)


def host_seconds(loss):
    """Python and torch's dispatch. The rows are too long to ride in a header, and quickly done."""
    inputs = [
        x.requires_grad_() for x in (torch.rand(2, 640), torch.rand(2, 640), torch.tensor(9.0))
    ]
    times = timeit.repeat(lambda: torch.autograd.grad(loss(*inputs), inputs), number=1, repeat=100)
    return statistics.median(times)


def estimate(case):
    """The number of ranks, each contender's trace, and the host's time for ours and the dense."""
    size, ranks, dtype, groups = case.split(",")
    (batch, width), ranks = map(int, size.split("x")), int(ranks)
    with cost_tracing.simulated_rank(ranks, side_group=groups == "side") as device:
        rows = functools.partial(torch.ones, batch // ranks, width, dtype=getattr(torch, dtype))
        tensors = rows(device=device), rows(device=device), torch.tensor(1 / 0.07, device=device)
        inputs, traces = [tensor.requires_grad_() for tensor in tensors], {}
        for name, (loss, context) in contenders().items():
            with context():
                traces[name] = cost_tracing.trace(functools.partial(step, loss, inputs))
    with cost_tracing.simulated_rank(min(ranks, NODE_SIZE), side_group=True):
        on_host = {"ours": host_seconds(clip_loss), "dense": host_seconds(local_clip_loss)}
    return ranks, traces, on_host


def print_largest(records, ranks, count):
    seconds, calls = collections.Counter(), collections.Counter()
    for record in records:
        key = record.kind, repr(record)
        seconds[key] += seconds_of(record, ranks)
        calls[key] += 1
    for key, cost in seconds.most_common(count):
        print(f"{1000 * cost:9.3f} ms {calls[key]:5} x {' '.join(key)}")


def main(args):
    print("\nEstimates for H100s under bfloat16 autocast, forward and backward\n")
    counts = "launches | GiB moved | collectives | waits"
    print(f"| case | contender | {counts} | ms | dense / this | host, ms |")
    print("| --- " * 9 + "|")
    estimates = {case: estimate(case) for case in args.cases}
    for case, (ranks, traces, on_host) in estimates.items():
        times = {name: 1000 * total_seconds(seen.records, ranks) for name, seen in traces.items()}
        for name, seen in traces.items():
            moved = sum(record.nbytes for record in seen.launches) / 2**30
            collectives = sum(record.kind.endswith("collective") for record in seen.records)
            host = on_host[name.partition(",")[0]] + DRIVER * len(seen.launches)
            host += sum(seconds_of(x, ranks) for x in seen.records if x.kind == "host collective")
            print(
                f"| {case.replace(',', ', ')} | {name} | {len(seen.launches)} | {moved:.2f} "
                f"| {collectives} | {len(seen.waits)} | {times[name]:.2f} "
                f"| {times['dense, local'] / times[name]:.2f} | {1000 * host:.2f} |"
            )
    for case, (ranks, traces, _) in estimates.items() if args.largest else ():
        for name, seen in traces.items():
            print(f"\n{case}: {name}")
            print_largest(seen.records, ranks, args.largest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    form = "global batch x width, ranks, the inputs' dtype, and side (a gloo group) or alone (NCCL)"
    parser.add_argument("--cases", nargs="+", default=CASES, help=form)
    parser.add_argument("--largest", type=int, default=0, help="list this many costs of each")
    main(parser.parse_args())
