"""One process's batches for an epoch. It knows no ranks."""

import array
import bisect
import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from lightning_gather._sharding._checksums import checksum

# A batch sampler may yield more than its length says. So many times more, and it is endless.
_MOST_OVERRUN = 16
MOST_INDICES = 2**27  # that are drawn at once, unless the dataset has more
_CHUNK = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """Batch k is ``indices[bounds[k]:bounds[k + 1]]``."""

    indices: Any  # an array of int64, or a list if some index is no integer
    bounds: Sequence[int]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def used(self) -> Any:
        """The indices without those that ``drop_last`` leaves out."""
        return self.indices[: self.bounds[-1]]

    def longest_batch(self) -> int:
        return int(np.diff(self.bounds).max(initial=1))

    def take(self, positions: range) -> list[Any]:
        taken = self.indices[positions.start : positions.stop]
        return taken if isinstance(taken, list) else taken.tolist()

    def checksum(self) -> int:
        """Checkpoints hold it, so it must stay as it is."""
        if isinstance(self.indices, list):
            return checksum([self.used, list(self.bounds)]) or 0
        return zlib.crc32(self.used, zlib.crc32(array.array("q", self.bounds)))

    def checksum_of_indices(self) -> int:
        """The same however they are cut."""
        return Order(self.indices, [len(self.indices)]).checksum()

    def sorted_checksum(self) -> int:
        if isinstance(self.indices, list):
            return sum(checksum(index) or 0 for index in self.indices)
        return zlib.crc32(np.sort(self.indices).data)

    def cut(self, size: int, drop_last: bool = False, start: int = 0) -> "Order":
        """The same indices from ``start`` on, in batches of ``size``."""
        bounds = array.array("q", range(start, len(self.indices) + 1, size))
        if bounds[-1] < len(self.indices) and not drop_last:
            bounds.append(len(self.indices))
        return Order(self.indices, bounds)

    def after(self, rows: int) -> "Order":
        """The batches from that row on, of which the first may be cut short."""
        rows = min(rows, self.bounds[-1])
        later = self.bounds[bisect.bisect_right(self.bounds, rows) :]
        return Order(self.indices, array.array("q", [rows, *later]))


def order_of_all_rows(rows: int, seed: int | None) -> Order:
    """With a ``seed``, shuffled as by ``DistributedSampler``."""
    if seed is None:
        return Order(np.arange(rows, dtype=np.int64), [0, rows])
    generator = torch.Generator().manual_seed(seed % 2**64)
    return Order(torch.randperm(rows, generator=generator, device="cpu").numpy(), [0, rows])


def draw_indices(sampler: Iterable[Any], most: int) -> Order:
    """The first ``most`` indices, as one batch."""
    indices, remaining = _Indices(), itertools.islice(sampler, most)
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        indices.extend(chunk)
    return Order(indices.finish(), [0, len(indices.held)])


def draw_batches(batch_sampler: Iterable[Any], are_items: bool = False) -> Order:
    """All its batches, also beyond its length. With ``are_items`` each is one opaque index."""
    indices, bounds, remaining = _Indices(), array.array("q", [0]), iter(batch_sampler)

    def append(batch: Any) -> None:
        if are_items:
            indices.extend([batch], converts=isinstance(batch, int))
        else:
            indices.extend(as_list(batch))
        if len(indices.held) > bounds[-1]:
            bounds.append(len(indices.held))

    for batch in itertools.islice(remaining, length_of(batch_sampler) or 0):
        append(batch)
    stated, most = len(bounds), _MOST_OVERRUN * bounds[-1] or MOST_INDICES
    for batch in remaining:
        append(batch)
        if bounds[-1] <= most:
            continue
        if stated == 1:
            raise ValueError(
                f"{type(batch_sampler).__name__} has yielded over {most:,} indices and may never "
                "end. Give it a __len__ that says how many batches make an epoch."
            )
        del bounds[stated:], indices.held[bounds[-1] :]
        break
    return Order(indices.finish(), bounds)


def as_list(batch: Any) -> list[Any]:
    batch = batch.tolist() if isinstance(batch, np.ndarray | torch.Tensor) else batch
    if not isinstance(batch, Iterable) or isinstance(batch, str):
        raise TypeError(
            f"A batch sampler must yield lists of indices, but it yielded {batch!r}. Put a "
            "sampler of single indices into torch's BatchSampler."
        )
    return list(batch)


def length_of(sized: Any) -> int | None:
    """As Lightning asks it: a ``__len__`` may raise to say that there is none."""
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


class _Indices:
    """Eight bytes an index, as long as all are integers."""

    def __init__(self) -> None:
        self.held: Any = array.array("q")

    def extend(self, indices: list[Any], converts: bool = True) -> None:
        before = len(self.held)
        if not converts and not isinstance(self.held, list):
            self.held = list(self.held)
        try:
            self.held.extend(indices)
        except (TypeError, OverflowError):
            self.held = [*self.held[:before], *indices]

    def finish(self) -> Any:
        return self.held if isinstance(self.held, list) else np.asarray(self.held, np.int64)
