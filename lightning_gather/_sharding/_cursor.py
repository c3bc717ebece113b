"""Where a run stands in one loader."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Cursor:
    """Checkpoints hold its fields by name. Each has a default, as an older one may lack it."""

    steps: int = 0  # done in this pass over the loader
    cycle: int = 0  # the passes before it in this epoch, beside a longer loader
    is_complete: bool = False  # the epoch has no step left
    ranks: int = 1
    # Each rank read data of its own, so the place holds for these ranks only. None if unknown.
    is_own: bool | None = False

    # Of a sampler:
    epoch: int | None = None  # as the sampler knew it
    draws: int = 0  # so far. One with a generator of its own must repeat them all.
    checksum: int | None = None  # of this rank's draw
    checksum_of_indices: int | None = None  # the same, however they are cut into batches
    rows: int | None = None  # done by all ranks together
    batch_rows: int | None = None  # of a global batch, and what that was as the loader was set up
    first_batch_rows: int | None = None

    # Of a stream:
    batches: int | None = None  # that this rank has used up
    batch_sizes: list[list[int]] | None = None  # each first batch of a size, and that size
    has_ended: bool = False  # its iterator had nothing after them
    snapshot: dict[str, Any] | None = None  # the state after some of them

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def check_ranks(self, ranks: int) -> None:
        if self.is_own and self.ranks != ranks and not self.is_complete:
            raise ValueError(
                f"The checkpoint is from the middle of an epoch in which each of {self.ranks} "
                f"ranks read data of its own, so their places mean nothing on {ranks}. Resume on "
                f"{self.ranks} ranks, or from a checkpoint of an epoch's end."
            )
