"""A batch sampler and a loader that mean the same on any number of ranks."""

import types
from collections.abc import Iterable
from typing import Any

from torch.distributed import ProcessGroup

from lightning_gather._moved import keep_importable
from lightning_gather._sharding import GlobalBatches, OwnLoop

__all__ = ["GlobalBatchSampler", "ShardedLoader"]

# A pickled sampler of 0.2.0 holds these two.
keep_importable(
    "lightning_gather._draws", EpochDraws=types.SimpleNamespace, Batches=types.SimpleNamespace
)


class GlobalBatchSampler(GlobalBatches):
    """Takes each batch of a batch sampler as one global batch, and yields this rank's part of it.

    What holds for the sampler's batches then holds for the ranks' joined batches: no duplicates,
    one dataset a batch, or like lengths. The parts follow each other in rank order, and nothing is
    padded. A part is empty if its batch has fewer samples than there are ranks; the strategy and
    ``ShardedLoader`` give that rank a stand-in step.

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
        super().__init__(batch_sampler)

    @property
    def sampler(self) -> "GlobalBatchSampler":
        """Itself, since Lightning calls ``set_epoch`` on a batch sampler's ``sampler``."""
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (draws := state.pop("_draws", None)) is not None:  # stored by 0.2.0
            super().__init__(draws.batch_sampler)
            self._epoch, self._seed = draws.epoch, draws.seed
        vars(self).update(state)


class ShardedLoader(OwnLoop):
    """Gives each rank its part of one process's batches, in a loop of your own.

    Step k is the k-th batch that one process would take at W times the loader's batch size. A
    sample's augmentations are the same on any number of ranks, and draws in a step differ between
    ranks. Each pass is a new epoch. Every rank must make it, and take all its steps.

    Args:
        loader: The loader of one process, not one that Fabric or accelerate has prepared.
        stand_ins: A rank with no sample left for a step repeats another's, so that DDP and other
            collectives find their partners. For evaluation pass False: it then gets no batch.
        group: The data-parallel ranks; by default, all.

    Examples:
        >>> import torch
        >>> from torch.utils.data import DataLoader
        >>> model, loader = torch.nn.Linear(1, 1), ShardedLoader(DataLoader(torch.ones(5, 1), 2))
        >>> for batch in loader:
        ...     loader.weigh(model(batch).square().mean()).backward()
    """

    def __init__(
        self, loader: Iterable[Any], *, stand_ins: bool = True, group: ProcessGroup | None = None
    ) -> None:
        super().__init__(loader, stand_ins, group)
