"""A batch sampler that means the same on any number of ranks."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import Sampler

from lightning_gather._comm import get_context
from lightning_gather._draws import EpochDraws

__all__ = ["GlobalBatchSampler"]


class GlobalBatchSampler(Sampler[list[Any]]):
    """Takes each batch of a batch sampler as one global batch, and yields this rank's part of it.

    What holds for the sampler's batches then holds for the ranks' joined batches: no duplicates,
    one dataset a batch, or like lengths. The parts follow each other in rank order, and nothing is
    padded. A part is empty if its batch has fewer samples than there are ranks; the strategy of
    this package gives that rank a stand-in step.

    Every rank must iterate it. The batches are drawn once an epoch, with the global generators
    seeded from ``seed_everything``'s seed and the epoch. If the ranks' draws differ even so, all
    take the first rank's. Lightning calls ``set_epoch``; in a loop of your own, you do.

    Args:
        batch_sampler: Any iterable of lists of indices into the whole dataset.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> batches = GlobalBatchSampler([[4, 0, 2], [1, 3]])
        >>> list(DataLoader(range(5), batch_sampler=batches))
        [tensor([4, 0, 2]), tensor([1, 3])]
    """

    def __init__(self, batch_sampler: Iterable[Iterable[Any]]) -> None:
        if not isinstance(batch_sampler, Iterable) or isinstance(batch_sampler, GlobalBatchSampler):
            raise TypeError(
                "batch_sampler must be an iterable of lists of indices into the whole dataset, "
                f"but got a {type(batch_sampler).__name__}."
            )
        self._draws = EpochDraws(batch_sampler)

    @property
    def sampler(self) -> "GlobalBatchSampler":
        """Itself, since Lightning calls ``set_epoch`` on a batch sampler's ``sampler``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order, and tell the wrapped sampler if it has this method too."""
        self._draws.set_epoch(epoch)

    def __len__(self) -> int:
        """This epoch's number of batches, even where the wrapped sampler only estimates it."""
        return len(self._draws)

    def __iter__(self) -> Iterator[list[Any]]:
        comm = get_context()
        batches = self._draws.agreed(comm)
        for step in range(len(batches)):
            yield batches.take(batches.part(step, comm.rank, comm.size))


class FilledBatchSampler(GlobalBatchSampler):
    """The same parts for the strategy: a rank that would get none repeats the batch's first sample.

    The next iteration starts at ``first_step``, for an epoch that resumes. Unless it
    ``communicates``, the strategy has the ranks agree on ``draws`` before each epoch.
    """

    def __init__(self, sampler: GlobalBatchSampler, communicates: bool = True) -> None:
        self._draws = self.draws = sampler._draws
        self.first_step, self._communicates = 0, communicates

    def __iter__(self) -> Iterator[list[Any]]:
        comm = get_context()
        batches = self._draws.agreed(comm) if self._communicates else self._draws.own()
        first_step, self.first_step = self.first_step, 0
        for step in range(first_step, len(batches)):
            own = batches.part(step, comm.rank, comm.size)
            yield batches.take(own or batches.part(step, 0, comm.size))
