"""What the benchmarks share: local gloo ranks, timing in turns, peak memory and tables."""

import contextlib
import ctypes
import importlib.metadata
import os
import pathlib
import platform
import random
import re
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing


@contextlib.contextmanager
def peers():
    """Import other libraries under this."""
    try:
        yield
    except ImportError as error:
        raise SystemExit(f'{error}. Install the peers: pip install ".[benchmarks]"') from error


def launch(main, *args, ranks=2):
    """Run ``main(*args)`` on gloo ranks with one thread each, over loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, f"file://{folder}/store", main, args
        if ranks <= 8:
            torch.multiprocessing.spawn(_run_rank, arguments, ranks)
        else:  # or each would load its own copy of torch
            torch.multiprocessing.start_processes(_run_rank, arguments, ranks, start_method="fork")


def _run_rank(rank, ranks, store, main, args):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    main(*args)
    dist.destroy_process_group()


def time_in_turns(contenders, seconds):
    """Each contender's median time in ms, on its slowest rank.

    They take turns in a changing order, so that a drift in the machine's speed, and the caches that
    the last one left, reach all alike. There is one warm-up round, then as many as fit in
    ``seconds``, and at least 5.
    """
    times = {name: [] for name in contenders}
    rounds, began = 0, time.perf_counter()
    while rounds < 6 or slowest(time.perf_counter() - began) < seconds:
        for name, contender in random.Random(rounds).sample(list(contenders.items()), len(times)):
            dist.barrier()
            start = time.perf_counter()
            contender()
            times[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: 1000 * statistics.median(slowest(each[1:])) for name, each in times.items()}


def peak_growth(contender):
    """How far one call raises the resident memory of the hungriest rank, in MiB. Linux only."""
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would hide the growth
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _resident_mib("VmRSS")
    except (OSError, AttributeError):
        return float("nan")
    contender()
    return slowest(_resident_mib("VmHWM") - before)


def slowest(values):
    """The maximum over ranks of a number, or of each in a list."""
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def print_heading(packages, columns):
    if dist.get_rank() == 0:
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
        ranks = f"{dist.get_world_size()} gloo ranks, one thread each"
        print(f"\n{ranks}, {platform.machine()}; {versions}\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells):
    if dist.get_rank() == 0:
        print(f"| {' | '.join(cells)} |", flush=True)


def _resident_mib(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024
