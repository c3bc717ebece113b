"""What a rank holds in one step. Weighting, logs and callbacks read this, and never a loader."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_gather._comm import StepState, current_step
from lightning_gather._sharding._seeding import StepDraws


class Share(NamedTuple):
    """The samples of one rank in one step."""

    indices: Any = None  # into the dataset: a list, or one index if the loader does not batch
    rows: int | None = None  # None for a ready-made batch
    positions: Any = None  # of the rows in one process's epoch, if known: a range or an array
    item: int | None = None  # in place of positions: that of the whole batch


@dataclass
class Step:
    index: int
    share: Share
    rows_by_rank: Sequence[int | None]  # 0 for an idle rank, None for a ready-made batch
    is_stand_in: bool = False  # this rank is idle, and its batch repeats another rank's
    is_last: bool = False
    seed: int = 0  # for this rank's draws in the step
    is_split: bool = False  # the ranks' batches are parts of one, so the user chose no sizes
    first_uneven: int | None = None  # the epoch's first step whose shares differ in size
    due_steps: int = 0  # with fewer batches than this in the end, the positions were wrong
    rows_after: int | None = None  # that all ranks have done once this step is over, by the plan
    size: int | None = None  # its rows, or else the first dimension of a ready-made batch
    is_finished: bool = False  # an earlier run has this rank's outputs, so nothing was loaded

    @property
    def has_idle(self) -> bool:
        return 0 in self.rows_by_rank

    @property
    def may_be_uneven(self) -> bool:
        rows = set(self.rows_by_rank)
        return len(rows) > 1 or (None in rows and len(self.rows_by_rank) > 1)


@dataclass
class RunningStep(StepState):
    step: Step | None = None
    draws: StepDraws | None = None
    has_gathered_directly: bool = False  # its own rows, and not through this package's gather


def running_step() -> Step | None:
    """None outside a step, and in a loop that this package does not lead."""
    state = current_step()
    return state.step if isinstance(state, RunningStep) else None
