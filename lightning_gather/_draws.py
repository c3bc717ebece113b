"""Draws a sampler's batches for an epoch, alike on every rank."""

import array
import contextlib
import itertools
import os
import pickle
import random
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from lightning_gather._comm import CommContext

# A sampler may yield more than its length says. So many times more, and it is taken to be endless.
_MOST_OVERRUN = 16
_MOST_INDICES_UNSIZED = 2**27
_COMPARED_INDICES = 2**16


class Batches:
    """Lists of indices, held end to end."""

    def __init__(self) -> None:
        self.indices: Any = array.array("q")  # a list, once an index is no integer
        self.bounds = array.array("q", [0])

    def append(self, batch: Iterable[Any]) -> None:
        batch = batch.tolist() if isinstance(batch, np.ndarray | torch.Tensor) else batch
        if not isinstance(batch, Iterable) or isinstance(batch, str):
            raise TypeError(
                f"A batch sampler must yield lists of indices, but it yielded {batch!r}. Put a "
                "sampler of single indices into torch's BatchSampler."
            )
        batch = list(batch)
        try:
            self.indices.extend(batch)
        except (TypeError, OverflowError):
            self.indices = [*self.indices[: self.bounds[-1]], *batch]
        if batch:
            self.bounds.append(len(self.indices))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def part(self, step: int, rank: int, ranks: int) -> range:
        """Where a rank's part of a batch stands. The first ranks take one more, if need be."""
        start = self.bounds[step]
        fewest, longer = divmod(self.bounds[step + 1] - start, ranks)
        start += rank * fewest + min(rank, longer)
        return range(start, start + fewest + (rank < longer))

    def take(self, positions: range) -> list[Any]:
        return list(self.indices[positions.start : positions.stop])

    def is_other_shard_than(self, other: "Batches") -> bool:
        """Whether they have no sample in common, but for a last one that may be padding."""
        if other is self or isinstance(self.indices, list) or isinstance(other.indices, list):
            return False
        some = set(self.indices[: _COMPARED_INDICES + 1][:-1])
        return bool(some) and some.isdisjoint(other.indices)

    def checksum(self) -> int:
        content = repr(self.indices).encode() if isinstance(self.indices, list) else self.indices
        return zlib.crc32(content, zlib.crc32(self.bounds))


class EpochDraws:
    """The batches of a batch sampler, drawn once an epoch from ``seed + epoch``."""

    def __init__(self, batch_sampler: Iterable[Iterable[Any]]) -> None:
        self.batch_sampler = batch_sampler
        self.seed: int | None = None  # by default that of Lightning's seed_everything
        self.epoch = self.count = 0
        self._batches: Batches | None = None
        self._is_agreed = False

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._forget()
        self.epoch = epoch
        set_epoch_within(self.batch_sampler, epoch)

    def __len__(self) -> int:
        """The epoch's true number of batches. torch's own batching tells it without a draw."""
        batches = self.batch_sampler
        if self._batches is None and type(batches) is BatchSampler:
            with contextlib.suppress(TypeError):  # its sampler has no length
                return len(batches)
        return len(self.own())

    def own(self) -> Batches:
        """This epoch's batches as this rank draws them. It does not communicate."""
        if self._batches is None:
            with seeded(self._seed() + self.epoch):
                self._batches = _draw(self.batch_sampler)
            self.count += 1
        return self._batches

    def agreed(self, comm: CommContext) -> Batches:
        """This epoch's batches, which are the first rank's. Every rank must make the first call."""
        if not self._is_agreed:
            with comm.preparing("GlobalBatchSampler"):
                own = self.own()
            self._batches = take_first_ranks(comm, "GlobalBatchSampler", own)
            self._is_agreed = True
            if own.is_other_shard_than(self._batches):
                warnings.warn(
                    "GlobalBatchSampler and exact_train share out the first rank's draw, which has "
                    "no sample in common with this rank's. If the sampler gives each rank a shard, "
                    "the other shards are never used: pass the sampler of one process, or use "
                    "it unwrapped with Trainer(use_distributed_sampler=False).",
                    stacklevel=1,
                )
        return self.own()

    def state_dict(self) -> dict[str, int]:
        state = {"seed": self._seed(), "epoch": self.epoch, "count": self.count}
        return state | {"checksum": self.own().checksum()}

    def restore(self, state: dict[str, int]) -> None:
        """Draw a saved epoch again. A sampler with a generator of its own repeats all its draws."""
        if state["seed"] != self._seed():
            self._forget()
        self.seed = state["seed"]
        self.set_epoch(state["epoch"])
        if self.own().checksum() != state["checksum"]:
            for epochs_ago in reversed(range(state["count"] - self.count)):
                self._forget()
                self.set_epoch(max(0, state["epoch"] - epochs_ago))
                self.own()
        self.count = state["count"]

    def _seed(self) -> int:
        return int(os.getenv("PL_GLOBAL_SEED", "0")) if self.seed is None else self.seed

    def _forget(self) -> None:
        if not isinstance(self.batch_sampler, Iterator):  # which would be empty the second time
            self._batches, self._is_agreed = None, False


def set_epoch_within(batch_sampler: Any, epoch: int) -> None:
    """Tell a batch sampler and its sampler, if they want to know."""
    inner: Any = getattr(batch_sampler, "sampler", None)
    for sampler in {id(each): each for each in (batch_sampler, inner)}.values():
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def take_first_ranks(comm: CommContext, call: str, own: Batches) -> Batches:
    """The first rank's batches. They travel only if some rank drew others."""
    if len(set(comm.handshake(call, own.checksum()))) == 1:
        return own
    sent = np.frombuffer(pickle.dumps(own) if comm.rank == 0 else b"", np.uint8).copy()
    return pickle.loads(comm.all_gather(call, sent).tobytes())


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch's CPU, and put them back after."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**64)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _draw(batch_sampler: Iterable[Iterable[Any]]) -> Batches:
    batches, remaining = Batches(), iter(batch_sampler)
    length = 0
    if isinstance(batch_sampler, Sized):
        with contextlib.suppress(TypeError):  # torch's BatchSampler around a sampler with no length
            length = len(batch_sampler)
    for batch in itertools.islice(remaining, length):
        batches.append(batch)
    stated, most = len(batches), _MOST_OVERRUN * len(batches.indices) or _MOST_INDICES_UNSIZED
    for batch in remaining:
        batches.append(batch)
        if len(batches.indices) <= most:
            continue
        if not stated:
            raise ValueError(
                f"{type(batch_sampler).__name__} has yielded over {most:,} indices and may never "
                "end. Give it a __len__ that says how many batches make an epoch."
            )
        del batches.bounds[stated + 1 :], batches.indices[batches.bounds[stated] :]
        break
    return batches
