"""Which samples a DataLoader gives this rank in each step.

The strategy sets this layout and the callbacks read it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.overrides import distributed
from torch.utils.data import DataLoader

from lightning_gather._comm import get_context
from lightning_gather._lightning._names import require
from lightning_gather._lightning._samplers import is_plain_batching, is_striding
from lightning_gather.samplers import GlobalBatchSampler

_INDEX_WRAPPER = "_IndexBatchSamplerWrapper"


@dataclass(frozen=True)
class Layout:
    """One rank's part of a loader. A position is a sample's place in one process's order."""

    rank: int
    ranks: int
    samples: int  # over all ranks; positions from here on are padding
    batch_sizes: list[int]  # by step
    starts: list[int]  # by step, the position of the batch's first sample
    stride: int  # between the positions within a batch
    is_unbatched: bool = False  # then a sample is an item of the dataset, perhaps a whole batch
    # The next two are alike on all ranks, and empty for Lightning's own shards of batches.
    short_steps: tuple[int, ...] = ()  # in which some rank's batch is padding
    uneven_steps: frozenset[int] = frozenset()  # in which the ranks' batches differ in size

    def positions(self, step: int) -> range:
        start = self.starts[step]
        return range(start, start + self.batch_sizes[step] * self.stride, self.stride)

    def is_padding(self, step: int) -> bool:
        return step < len(self.starts) and self.starts[step] >= self.samples

    @property
    def sure_steps(self) -> int:
        """The least of this over the ranks is a number of steps that none of them skips."""
        return min(self.short_steps, default=len(self.batch_sizes))


def strided_layout(sampler: Any, batch_sizes: Sequence[int], **more: Any) -> Layout:
    """The layout in which rank r's k-th sample stands at position ``r + k * ranks``."""
    rank, ranks = sampler.rank, sampler.num_replicas
    taken = itertools.accumulate(batch_sizes, initial=0)
    starts = [rank + count * ranks for count in taken][:-1]
    samples = min(len(sampler.dataset), sampler.total_size)
    return Layout(rank, ranks, samples, list(batch_sizes), starts, ranks, **more)


def find_layout(loader: object) -> Layout | None:
    """None where it cannot be known, as for a stream or a batch sampler that regroups samples.

    Every rank must call this, since the ranks compare their draws of a ``GlobalBatchSampler``.
    """
    if not isinstance(loader, DataLoader):
        return None
    if loader.batch_sampler is None:
        return _find_unbatched_layout(loader)
    batches = unwrapped_batches(loader)
    if isinstance(batches, GlobalBatchSampler):
        return _global_layout(batches)
    if isinstance(layout := getattr(batches, "layout", None), Layout):
        return layout
    if not (is_striding(getattr(batches, "sampler", None)) and is_plain_batching(batches)):
        return None
    sizes = cut(len(batches.sampler), batches.batch_size)[: len(batches)]
    return strided_layout(batches.sampler, sizes)


def unwrapped_batches(loader: DataLoader[Any]) -> Any:
    """For prediction, Lightning wraps the batch sampler to record its indices."""
    batches = loader.batch_sampler
    # By name, since pytorch_lightning has a copy of the class.
    require(distributed, _INDEX_WRAPPER)
    while type(batches).__name__ == _INDEX_WRAPPER:
        require(batches, "_batch_sampler")
        batches = vars(batches)["_batch_sampler"]
    return batches


def may_stray_from_sampler(loader: object) -> bool:
    """Whether its own ``__iter__`` might drop, add or remake batches. torchdata's does not."""
    method = getattr(type(loader), "__iter__", None)
    is_torchdatas = getattr(method, "__module__", "").startswith("torchdata.")
    return method is not DataLoader.__iter__ and not is_torchdatas


def cut(samples: int, batch_size: int) -> list[int]:
    full, rest = divmod(samples, batch_size)
    return [batch_size] * full + [rest] * bool(rest)


def _global_layout(sampler: GlobalBatchSampler) -> Layout:
    """A rank whose part of a batch is empty repeats one sample there, which counts as padding."""
    comm = get_context()
    batches = sampler._draws.agreed(comm)
    samples, totals = batches.bounds[-1], [b - a for a, b in itertools.pairwise(batches.bounds)]
    parts = [batches.part(step, comm.rank, comm.size) for step in range(len(batches))]
    return Layout(
        comm.rank,
        comm.size,
        samples,
        batch_sizes=[len(part) or 1 for part in parts],
        starts=[part.start if part else samples for part in parts],
        stride=1,
        short_steps=tuple(step for step, total in enumerate(totals) if total < comm.size),
        uneven_steps=frozenset(
            step for step, total in enumerate(totals) if total > comm.size and total % comm.size
        ),
    )


def _find_unbatched_layout(loader: DataLoader[Any]) -> Layout | None:
    """With ``batch_size=None`` the steps cannot be cut anew, so the sampler's padding stays."""
    sampler: Any = loader.sampler
    if not is_striding(sampler) or not getattr(loader, "in_order", True):
        return None
    full_steps, rest = divmod(min(len(sampler.dataset), sampler.total_size), sampler.num_replicas)
    short_steps = (full_steps,) if rest else ()
    return strided_layout(sampler, [1] * len(sampler), is_unbatched=True, short_steps=short_steps)
