"""A step of a loop that is the user's own: from its batches to the end of its backward passes.

What the loop does after those, such as an evaluation, must not lose a stand-in rank's share.
"""

import contextlib
import math
from typing import ClassVar

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, use_step
from lightning_gather._sharding._combining import check_shares
from lightning_gather._sharding._seeding import StepDraws
from lightning_gather._sharding._step import RunningStep, Step
from lightning_gather._sharding._weights import Count, Weighing
from lightning_gather._torch_internals import after_backward

WEIGH = "ShardedLoader.weigh"


class OpenStep:
    """Loaders that give a batch each before any is weighed, as under ``zip``, share one."""

    _latest: ClassVar["OpenStep | None"] = None

    def __init__(self, step: Step, due_passes: int) -> None:
        self.passes, self.is_weighed = 0, False  # the backward passes so far
        self._is_in_backward = False
        # A first step stays open, to show how many there are, unless it has a stand-in.
        self._due_passes = due_passes or (1 if step.has_idle else math.inf)
        self._steps: dict[object, Step] = {}  # by loader
        self._state = RunningStep(step.is_stand_in, step=step)
        self._draws = StepDraws(step.seed, _current_device())
        self._scope = contextlib.ExitStack()
        self._scope.enter_context(use_step(self._state))
        self._scope.callback(self._draws.switch, own=False)
        self._draws.switch(own=True)

    @classmethod
    def take(cls, loader: object, step: Step, due_passes: int, may_share: bool) -> "OpenStep":
        """``due_passes`` is the most that a step of this loader has had, or 0 before any."""
        shared = cls._latest
        if shared is None or shared.is_weighed or loader in shared._steps or not may_share:
            cls.close_latest()
            shared = cls._latest = cls(step, due_passes)
        shared._steps[loader] = step
        if len(shared._steps) > 1:
            check_shares([each.rows_by_rank for each in shared._steps.values()], is_training=True)
        return shared

    @classmethod
    def close_latest(cls) -> None:
        if cls._latest is not None:
            cls._latest.close()

    def close(self) -> None:
        self._scope.close()
        if OpenStep._latest is self:
            OpenStep._latest = None

    def check_end(self) -> None:
        """Call this before ``close``. The step may have waited for a pass that never came."""
        is_open = OpenStep._latest is self
        has_idle = any(each.has_idle for each in self._steps.values())
        if is_open and has_idle and self.is_weighed and self._state.has_joined_rows:
            raise RuntimeError(
                "A gather or a loss after this step's last weigh or backward pass has left out an "
                "idle rank's rows, since a further backward pass was due. Make as many in each "
                "step, evaluate through a ShardedLoader with stand_ins=False, or give the loader "
                "drop_last=True."
            )

    def weigh(self, comm: CommContext, loader: object, loss: Tensor) -> Tensor:
        step, state = self._steps[loader], self._state
        self._draws.switch(own=False)
        rows = None if step.is_stand_in else 1 if step.size is None else step.size
        weighing = Weighing(comm, loss, rows, is_stated=False)
        counts = [Count(*each) for each in comm.handshake(WEIGH, weighing.own)]
        if OpenStep._latest is not self and len({each.rows for each in counts}) > 1:
            raise RuntimeError(
                "weigh comes after this step has ended, with a backward pass or the start of "
                "another loader, and the ranks' batches differ in size. Make as many backward "
                "passes in each step and evaluate after them, or give the loader drop_last=True."
            )
        weighing.apply(counts, state)
        self.is_weighed, weighed = True, loss * state.loss_weight
        state.has_joined_rows = False
        if weighed.requires_grad:
            weighed.register_hook(self._begin_pass)  # type: ignore[no-untyped-call]
        return weighed

    def _begin_pass(self, gradient: Tensor) -> None:
        if not self._is_in_backward:
            self._is_in_backward = True
            after_backward(self._end_pass)

    def _end_pass(self) -> None:
        self.passes, self._is_in_backward = self.passes + 1, False
        self._state.has_joined_rows = False
        if self.passes >= self._due_passes:
            self.close()


def _current_device() -> torch.device:
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
