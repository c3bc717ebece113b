"""The dealer for a loop that is the user's own."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import get_context, use_step
from lightning_gather._sharding._combining import Epoch, make_dealer
from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Settings, Start
from lightning_gather._sharding._map_style import MapDealer
from lightning_gather._sharding._objects import gather_objects
from lightning_gather._sharding._seeding import StepDraws, draw_seed, global_seed
from lightning_gather._sharding._step import RunningStep
from lightning_gather._sharding._weights import Count, Weighing

_CALL = "ShardedLoader"


class OwnLoop:
    """The workings of ``ShardedLoader``."""

    def __init__(self, loader: Any, stand_ins: bool, group: ProcessGroup | None) -> None:
        self._comm, self._stand_ins = get_context(group), stand_ins
        self._warned: set[str] = set()
        self._dealer = make_dealer(loader, Settings(self._comm, stand_ins, self._warn, self._warn))
        own = [global_seed(torch.initial_seed()), draw_seed()]
        self._seed, self._salt = self._comm.handshake(_CALL, own)[0]
        self._epoch_number, self._steps = 0, 0
        self._epoch: Epoch | None = None  # the latest, and its number
        self._latest_number = 0
        self._resume: Cursor | None = None
        self._length = self._dealer.count_steps(Start(self._seed), may_read=False)
        self._state = RunningStep()
        self._draws: StepDraws | None = None

    @property
    def in_stand_in_step(self) -> bool:
        """Whether this rank's batch is a repeat that only keeps it in step with the others."""
        return self._state.is_stand_in

    def __len__(self) -> int:
        """The steps of an epoch, alike on all ranks."""
        if self._length is None:
            raise TypeError("The loader has no length.")
        return self._length

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order and draws. A loaded state of that epoch still holds."""
        self._epoch_number = epoch

    def __iter__(self) -> Iterator[Any]:
        epoch, number = self._start_epoch()
        for (batch,), step in epoch.steps():
            self._steps = step.index + 1
            if step.is_last and self._epoch_number == number:
                self._epoch_number += 1
            if step.is_stand_in and not self._stand_ins:
                continue
            self._state = RunningStep(step.is_stand_in, step=step)
            self._draws = StepDraws(step.seed, _current_device())
            with contextlib.ExitStack() as scope:
                scope.callback(self._end_step)
                scope.enter_context(use_step(self._state))
                self._draws.switch(own=True)
                yield batch
        if self._epoch_number == number:
            self._epoch_number += 1

    def weigh(self, loss: Tensor) -> Tensor:
        """What to call ``backward`` on, so that DDP's average is one process's gradient.

        Every rank must call this. The step's own random numbers end here.
        """
        with self._comm.preparing(f"{_CALL}.weigh"):
            if (step := self._state.step) is None or self._draws is None or not self._stand_ins:
                raise RuntimeError(
                    "Call weigh inside the loop over a ShardedLoader that has stand_ins=True."
                )
        self._draws.switch(own=False)
        rows = 1 if step.size is None else step.size
        weighing = Weighing(self._comm, loss, None if step.is_stand_in else rows, is_stated=False)
        counts = [Count(*each) for each in self._comm.handshake(f"{_CALL}.weigh", weighing.own)]
        weighing.apply(counts, self._state)
        return loss * self._state.loss_weight

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch. Every rank must call this, and all get the same."""
        cursor, number = self._resume, self._latest_number
        if cursor is None and self._epoch is not None:
            (cursor,) = self._epoch.cursors(self._steps, self._epoch_number != number)
        by_rank = gather_objects(self._comm, f"{_CALL}.state_dict", cursor and cursor.state_dict())
        by_rank = by_rank if cursor and cursor.is_own else by_rank[:1]
        seeds = [self._seed, self._salt]
        return {"seeds": seeds, "epoch": number, "next": self._epoch_number, "cursors": by_rank}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from there, on any number of ranks that share their data."""
        cursors = state["cursors"]
        own = cursors[self._comm.rank if len(cursors) == self._comm.size else 0]
        self._seed, self._salt = state["seeds"]
        self._epoch, self._resume = None, own and Cursor(**own)
        self._latest_number, self._epoch_number = state["epoch"], state["next"]
        if self._resume is not None:
            self._resume.check_ranks(self._comm.size)

    def _start_epoch(self) -> tuple[Epoch, int]:
        number, (cursor, self._resume) = self._epoch_number, (self._resume, None)
        if cursor is not None and (cursor.is_complete or number != self._latest_number):
            self._dealer.catch_up(Start(self._seed, self._latest_number, cursor=cursor))
            cursor = None
        if isinstance(self._dealer, MapDealer):
            self._dealer.set_epoch(number)
        self._steps, self._latest_number = cursor.steps if cursor else 0, number
        start = Start(self._seed, number, salt=self._salt, saves_every=1)
        cursors = None if cursor is None else [cursor]
        self._epoch = Epoch([self._dealer], start, True, cursors=cursors, first_step=self._steps)
        self._length = self._epoch.length
        return self._epoch, number

    def _end_step(self) -> None:
        assert self._draws is not None
        self._draws.switch(own=False)
        self._state = RunningStep()

    def _warn(self, text: str) -> None:
        if text not in self._warned and self._comm.rank == 0:
            self._warned.add(text)
            warnings.warn(f"ShardedLoader {text}.", stacklevel=1)


def _current_device() -> torch.device:
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
