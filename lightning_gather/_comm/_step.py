"""What the strategy tells the collectives and the losses about the step that is running."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class StepState:
    # This rank has no batch left and repeats one, so that its peers' collectives find a partner.
    # The public collectives and the losses then take none of its rows.
    is_stand_in: bool = False
    # What exact training multiplies this rank's loss by. It is final before the backward pass.
    loss_weight: float = 1.0
    # If a list, it gets a result of each collective whose backward pass all ranks must run.
    gathered: list[Tensor] | None = None
    # The BatchNorm layers that have run, each with the first dimension of its input.
    joined_layers: list[tuple[str, int]] = field(default_factory=list)
    has_gathered_rows: bool = False  # set in a stand-in step, which may then rightly keep them
    has_loss_rows: bool = False  # whether one of our losses has taken rows of this rank
    has_joined_rows: bool = False  # set on every rank

    def leaves_out_rows(self) -> bool:
        """``is_stand_in``, for a call that joins the ranks' rows."""
        self.has_joined_rows = True
        return self.is_stand_in


# Not a context variable: a checkpoint replays its forward pass on autograd's thread.
_steps = [StepState()]


def current_step() -> StepState:
    return _steps[-1]


@contextlib.contextmanager
def use_step(step: StepState) -> Iterator[StepState]:
    """Enter this around a step, its hooks and its backward pass. It nests."""
    _steps.append(step)
    try:
        yield step
    finally:
        # By identity, since a loop that an exception cut short may leave its step late.
        del _steps[max(index for index, each in enumerate(_steps) if each is step)]
