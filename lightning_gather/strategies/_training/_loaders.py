"""Compares the ranks' training loaders at their setup, and makes Lightning's samplers agree."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sized
from numbers import Integral
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_gather._comm import CommContext
from lightning_gather._draws import Batches, take_first_ranks
from lightning_gather._errors import contrast
from lightning_gather._lightning import (
    is_plain_batching,
    is_striding,
    replace_wrapped_sampler,
    wrapped_sampler,
)
from lightning_gather.strategies._training._sharding import index_sampler, planning_sampler

_CALL = "the setup of the training loaders"


class _Loader(NamedTuple):
    steps: float
    ends_on_time: bool  # it is sure to give as many batches as its length says
    is_planned: bool
    samples: int | None
    seed: int | None  # of its distributed sampler
    drawn: int | None  # the length of the custom sampler inside that


class LoaderAgreement:
    """What all ranks know of each other's training loaders."""

    def __init__(self, comm: CommContext, warn: Callable[[str], None]) -> None:
        self._comm, self._warn = comm, warn
        self.is_planned = False  # every step's parts are known from the samplers
        self.is_even = False  # all ranks are sure to take the same number of steps
        self.is_sharded = False  # a sampler keeps the ranks' samples apart
        self.shares_draws = False  # the ranks agree on a custom sampler's order as they fetch
        self._fetching_thread: int | None = None

    def compare(self, loaders: list[Any], steps: list[float]) -> list[float]:
        """The most steps of each loader on any rank. Every rank must call this."""
        own = [self._describe(*each) for each in zip(loaders, steps, strict=True)]
        by_rank = self._comm.handshake(f"{_CALL}({len(own)} loaders)", own)
        by_loader = [[_Loader(*each) for each in ranks] for ranks in zip(*by_rank, strict=True)]
        every = [each for ranks in by_loader for each in ranks]
        self.is_planned = all(each.is_planned for each in every)
        self.is_sharded = any(each.is_planned or each.seed is not None for each in every)
        self.is_even = all(each.ends_on_time for each in every) and all(
            len({each.steps for each in ranks}) == 1 for ranks in by_loader
        )
        if not self.is_planned and any(each.is_planned for each in every):
            self._warn(
                "cannot weigh the samples of a map-style training loader that is combined with a "
                "stream, and may repeat one in a small batch. Use drop_last=True"
            )
        for loader, ranks in zip(loaders, by_loader, strict=True):
            self._align(loader, ranks)
        return [max(each.steps for each in ranks) for ranks in by_loader]

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Samplers communicate only under this, so user code may read a loader on one rank.

        A loader's own thread may not, since it reaches its sampler at another time on each rank.
        """
        self._fetching_thread = threading.get_ident()
        try:
            yield
        finally:
            self._fetching_thread = None

    def agree_on_order(self, indices: Iterator[Any]) -> Iterator[Any]:
        if self._fetching_thread != threading.get_ident():
            return indices
        own = Batches()
        own.append(indices)
        first = take_first_ranks(self._comm, "the draw of a training sampler", own)
        return iter((own if own.is_other_shard_than(first) else first).indices)

    def _describe(self, loader: Any, steps: float) -> _Loader:
        indices, sampler = index_sampler(loader), self._distributed_sampler(loader)
        is_map_style = indices is not None and isinstance(loader.dataset, Sized)
        ends_on_time = isinstance(loader, list | tuple) or (
            sampler is not None
            and math.isfinite(steps)
            and type(loader).__iter__ is DataLoader.__iter__
            and (indices is sampler or is_plain_batching(indices))
        )
        wrapped, seed = wrapped_sampler(sampler), getattr(sampler, "seed", None)
        return _Loader(
            steps,
            ends_on_time,
            is_planned=planning_sampler(loader) is not None,
            samples=len(loader.dataset) if is_map_style else None,
            seed=int(seed) if isinstance(seed, Integral) else None,
            drawn=None if wrapped is None else len(wrapped),
        )

    def _distributed_sampler(self, loader: Any) -> DistributedSampler[Any] | None:
        sampler = index_sampler(loader)
        sampler = sampler.sampler if isinstance(sampler, BatchSampler) else sampler
        is_over_the_ranks = getattr(sampler, "num_replicas", None) == self._comm.size
        return sampler if isinstance(sampler, DistributedSampler) and is_over_the_ranks else None

    def _align(self, loader: Any, ranks: list[_Loader]) -> None:
        is_one_dataset = len({(each.samples, each.drawn) for each in ranks}) == 1
        if not is_one_dataset and any(each.is_planned for each in ranks):
            lengths = zip(self._comm.ranks, (each.samples for each in ranks), strict=True)
            raise ValueError(
                f"The ranks share out one training dataset, but its length is {contrast(lengths)}. "
                "If each rank holds data of its own, pass Trainer(use_distributed_sampler=False)."
            )
        sampler = self._distributed_sampler(loader)
        if sampler is None or not is_one_dataset or any(each.seed is None for each in ranks):
            return
        # One that does not stride may rely on a seed of its own to give this rank other samples.
        if len({each.seed for each in ranks}) > 1 and is_striding(sampler):
            sampler.seed = ranks[0].seed or 0
        if (wrapped := wrapped_sampler(sampler)) is not None:
            original = wrapped.original if isinstance(wrapped, _AgreedSampler) else wrapped
            replace_wrapped_sampler(sampler, _AgreedSampler(original, self))
            self.shares_draws = True


class _AgreedSampler:
    """A custom sampler with the first rank's order, since Lightning strides over each rank's."""

    def __init__(self, original: Any, agreement: LoaderAgreement) -> None:
        self.original, self._agreement = original, agreement

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        return self._agreement.agree_on_order(iter(self.original))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["original"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unchanged, (self.original,)  # a process group cannot be pickled


def _unchanged(sampler: Any) -> Any:
    return sampler
