"""Time and memory of a large prediction file, and what the callbacks add to steps of 10 ms.

python examples/benchmarks/prediction_writer.py [--mib 1024] [--steps 200]
"""

import argparse
import functools
import itertools
import logging
import os
import pathlib
import tempfile
import time
import warnings

import harness
import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from live_ranks import LiveRanks
from torch.utils.data import DataLoader

from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from lightning_gather.strategies import GatherDDPStrategy

WIDTH = 512
SHUFFLE = 2**31 - 1  # a prime, so that id = index * SHUFFLE % samples is a permutation


class Embedder(L.LightningModule):
    """Sleeps in place of a GPU's work. An embedding begins with its index and its id."""

    def __init__(self, samples, batch_size, step_seconds):
        super().__init__()
        self.samples, self.step_seconds = samples, step_seconds
        self.noise = torch.randn(batch_size, WIDTH)

    def predict_step(self, index):
        if self.step_seconds:
            time.sleep(self.step_seconds)
        ids = index * SHUFFLE % self.samples
        embedding = self.noise[: len(index)].clone()
        embedding[:, 0], embedding[:, 1] = index, ids
        return {"id": ids, "embedding": embedding}


class Captioner(L.LightningModule):
    def __init__(self, longest):
        super().__init__()
        self.longest = longest

    def predict_step(self, index):
        return [str(each) if each else "x" * self.longest for each in index.tolist()]


def predict(callbacks, samples, batch_size, step_seconds=0, keep=False, model=None):
    trainer = L.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=GatherDDPStrategy(),
        plugins=LiveRanks(),
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model = model or Embedder(samples, batch_size, step_seconds)
    return trainer.predict(model, DataLoader(range(samples), batch_size), return_predictions=keep)


def writer(path, **options):
    keys = "embedding" if path.suffix == ".npy" else None
    return GatherPredictionWriter(path, keys=keys, **options)


def gather_and_save(path, samples):
    """The usual way without a shared file system: gather_object, sort and save on rank 0."""
    own = torch.cat([batch["embedding"] for batch in predict([], samples, 256, keep=True)]).numpy()
    parts = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(own, parts)
    if parts is not None:
        joined = np.concatenate(parts)
        with open(path, "wb") as file:
            np.save(file, joined[joined[:, 0].argsort()])
            os.fsync(file.fileno())


def check_order(path, samples, column):
    if path.suffix == ".npy":
        order = np.load(path, mmap_mode="r")[:, column]
    else:
        batches = pq.ParquetFile(path).iter_batches(8192, columns=["embedding"])
        order = np.concatenate([b[0].flatten().to_numpy()[column::WIDTH].copy() for b in batches])
    assert np.array_equal(order, np.arange(samples)), f"{path.name} is out of order"


def large_file(folder, mib, with_peer):
    samples = int(mib * 2**20) // (4 * WIDTH)

    def ours(path, id_key, resume=False):
        predict([writer(path, id_key=id_key, resume=resume)], samples, 256)

    cases = {}
    for suffix in ".npy", ".parquet":
        cases[suffix] = ours, suffix, None
        cases[f"{suffix}, id_key"] = ours, suffix, "id"
        cases[f"{suffix}, resume"] = functools.partial(ours, resume=True), suffix, None
    if with_peer:
        cases["gather_object, .npy"] = (
            lambda path, _: gather_and_save(path, samples),
            ".npy",
            None,
        )
    columns = [f"{mib:g} MiB to", "seconds", "growth, MiB"]
    harness.print_heading(["torch", "lightning", "pyarrow"], columns)
    for name, (write, suffix, id_key) in cases.items():
        pa.default_memory_pool().release_unused()  # or freed memory would hide the growth
        path, start = folder / f"large{suffix}", time.perf_counter()
        growth = harness.peak_growth(functools.partial(write, path, id_key))
        seconds = harness.slowest(time.perf_counter() - start)
        harness.print_row([name, f"{seconds:.1f}", f"{growth:.0f}"])
        if dist.get_rank() == 0:
            check_order(path, samples, column=1 if id_key else 0)
            path.unlink()
        dist.barrier()


def one_long_text(folder, longest):
    """A .npy file gives every row the width of the longest, which the memory must not."""
    path, samples = folder / "texts.npy", 10_000
    callbacks = [GatherPredictionWriter(path)]
    write = functools.partial(predict, callbacks, samples, 256, model=Captioner(longest))
    start = time.perf_counter()
    growth = harness.peak_growth(write)
    seconds = harness.slowest(time.perf_counter() - start)
    name = f".npy, one text of {longest:,} characters among {samples:,}"
    harness.print_row([name, f"{seconds:.1f}", f"{growth:.0f}"])
    if dist.get_rank() == 0:
        texts = np.load(path, mmap_mode="r")
        assert (len(texts[0]), texts[-1]) == (longest, str(samples - 1))
        path.unlink()


def overhead(folder, steps, batch_size, seconds):
    samples, runs = steps * batch_size * dist.get_world_size(), itertools.count()

    def run_with(*callbacks):
        predict(list(callbacks), samples, batch_size, step_seconds=0.01)

    def write(suffix, resume):
        run_with(writer(folder / f"{next(runs)}{suffix}", resume=resume))

    contenders = {"none": run_with, "GatherOutputs": lambda: run_with(GatherOutputs())}
    for suffix, resume in itertools.product([".npy", ".parquet"], [False, True]):
        name = f"writer, {suffix}{', resume' * resume}"
        contenders[name] = functools.partial(write, suffix, resume)
    times = harness.time_in_turns(contenders, seconds)
    columns = [f"{steps} steps of 10 ms, {batch_size} x {WIDTH} floats each", "ms", "added"]
    harness.print_heading(["torch", "lightning", "pyarrow"], columns)
    for name, milliseconds in times.items():
        added = milliseconds / times["none"] - 1
        harness.print_row([name, f"{milliseconds:.0f}", f"{added:.1%}"])


def run(args):
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if args.mib:
            large_file(pathlib.Path(folder), args.mib, not args.no_peer)
            one_long_text(pathlib.Path(folder), min(20_000, int(20 * args.mib)))
        for batch_size in args.batch_sizes if args.steps else ():
            overhead(pathlib.Path(folder), args.steps, batch_size, args.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--mib", type=float, default=1024, help="size of the large file; 0 skips it"
    )
    parser.add_argument("--no-peer", action="store_true", help="the peer takes 4 times the file")
    parser.add_argument("--steps", type=int, default=200, help="for the overhead; 0 skips it")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32], help="for the overhead")
    parser.add_argument("--seconds", type=float, default=0, help="timing beyond 5 rounds")
    parser.add_argument("--folder", help="on a disk; by default the temporary folder")
    harness.launch(run, parser.parse_args())
