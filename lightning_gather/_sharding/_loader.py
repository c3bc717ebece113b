"""The dealer for a loop that is the user's own."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import get_context
from lightning_gather._sharding._combining import Epoch, make_dealer
from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Settings, Start
from lightning_gather._sharding._map_style import MapDealer
from lightning_gather._sharding._objects import gather_objects
from lightning_gather._sharding._open_step import WEIGH, OpenStep
from lightning_gather._sharding._seeding import draw_seed, global_seed
from lightning_gather._sharding._step import Step

_CALL = "ShardedLoader"
_HOSTS = "accelerate.", "lightning.fabric.", "lightning_fabric."
_IN_TURN = "Weigh each batch's loss before you take the next batch, with no look-ahead"


@dataclasses.dataclass
class _Pass:
    epoch: Epoch
    number: int
    steps: int  # so far
    is_complete: bool = False
    has_weighed: bool = False  # an earlier batch
    has_unweighed: bool = False


class OwnLoop:
    """The workings of ``ShardedLoader``."""

    def __init__(self, loader: Any, stand_ins: bool, group: ProcessGroup | None) -> None:
        if type(loader).__module__.startswith(_HOSTS):
            raise TypeError(
                "ShardedLoader got a loader that Fabric or accelerate has sharded and padded "
                "already. Give it the DataLoader itself, and do not prepare that."
            )
        self._unsharded, self._stand_ins, self._group = loader, stand_ins, group
        self._warned: set[str] = set()
        self._next: int | None = None  # the next pass's epoch, if that was set
        self._pass: _Pass | None = None  # the latest
        self._loaded: dict[str, Any] | None = None  # until the next pass
        self._step: tuple[Step, OpenStep] | None = None
        self._backward_passes = 0  # the most in one step so far
        self._owes_uneven = False  # training has gone past such a batch, maybe in an earlier pass
        self._bind()

    @property
    def in_stand_in_step(self) -> bool:
        """Whether this rank's batch is a repeat that only keeps it in step with the others."""
        return self._step is not None and self._step[0].is_stand_in

    def __len__(self) -> int:
        """The steps of an epoch, alike on all ranks."""
        self._follow_group()
        if self._length is None:
            raise TypeError("The loader has no length.")
        return self._length

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order and draws. A loaded state of that epoch still holds."""
        self._next = epoch
        dataset = getattr(self._unsharded, "dataset", self._unsharded)
        if not isinstance(self._dealer, MapDealer) and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        if not self._stand_ins:
            OpenStep.close_latest()  # also on a rank that will get no batch
        own = self._start_pass()
        for (batch,), step in own.epoch.steps():
            own.steps, own.is_complete = step.index + 1, step.is_last
            if step.is_stand_in and not self._stand_ins:
                continue
            opened = OpenStep.take(self, step, self._backward_passes, self._stand_ins)
            taken = self._step = step, opened
            self._pass = own  # the loop may have made another pass inside this one
            try:
                yield batch
                opened.check_end()
            finally:
                opened.close()
                own.has_weighed |= opened.is_weighed
                own.has_unweighed |= not opened.is_weighed
                self._backward_passes = max(self._backward_passes, opened.passes)
                self._step = None if self._step is taken else self._step
            self._owes_uneven |= own.has_weighed and not opened.is_weighed and step.may_be_uneven
        own.is_complete = True

    def weigh(self, loss: Tensor) -> Tensor:
        """What to call ``backward`` on, so that DDP's average is one process's gradient.

        Every rank must call this. The step's own random numbers end here.
        """
        with self._comm.preparing(WEIGH):
            if self._step is None or self._pass is None or not self._stand_ins:
                raise RuntimeError(
                    "Call weigh inside the loop over a ShardedLoader that has stand_ins=True. "
                    f"{_IN_TURN}."
                )
        step, opened = self._step
        if self._owes_uneven or (self._pass.has_unweighed and step.may_be_uneven):
            raise RuntimeError(
                "An earlier batch was never weighed, so this loss may be that batch's, and the "
                f"ranks' batches differ in size. {_IN_TURN}. To skip a batch, weigh a zero."
            )
        return opened.weigh(self._comm, self, loss)

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch. If the ranks read data of their own, all must call."""
        self._follow_group()
        state = self._loaded or {"epoch": 0, "next": 0, "cursors": [None]}
        if (latest := self._pass) is not None:
            (cursor,) = latest.epoch.cursors(latest.steps, latest.is_complete)
            cursors = [cursor.state_dict()]
            if cursor.is_own:
                cursors = gather_objects(self._comm, f"{_CALL}.state_dict", *cursors)
            number = latest.number
            state = {"epoch": number, "next": number + latest.is_complete, "cursors": cursors}
        passes = max(self._backward_passes, self._step[1].passes if self._step else 0)
        chosen = {} if self._next is None else {"next": self._next}
        return state | chosen | {"seeds": [self._seed, self._salt], "backward_passes": passes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from there, on any number of ranks that share their data."""
        self._follow_group()
        self._loaded, self._next, self._pass = dict(state), state["next"], None
        (self._seed, self._salt), self._backward_passes = state["seeds"], state["backward_passes"]

    def _bind(self) -> None:
        comm = self._comm = get_context(self._group)
        settings = Settings(comm, self._stand_ins, self._warn, self._warn)
        self._dealer = make_dealer(self._unsharded, settings)
        own = [global_seed(torch.initial_seed()), draw_seed()]
        self._seed, self._salt = (self._loaded or {}).get("seeds") or comm.handshake(_CALL, own)[0]
        self._length = self._dealer.count_steps(Start(self._seed), may_read=False)

    def _follow_group(self) -> None:
        """The loader may have been made before the process group."""
        if self._comm.size == 1 < get_context(self._group).size:
            self._dealer.close()
            self._bind()

    def _start_pass(self) -> _Pass:
        self._follow_group()
        number, cursor, loaded = self._next, None, self._loaded
        if number is None:
            number = 0 if self._pass is None else self._pass.number + 1
        if loaded is not None and (saved := loaded["cursors"])[0] is not None:
            cursor = Cursor(**saved[self._comm.rank if len(saved) == self._comm.size else 0])
            if cursor.is_complete or number != loaded["epoch"]:
                self._dealer.catch_up(Start(self._seed, loaded["epoch"], cursor=cursor))
                cursor = None
        if isinstance(self._dealer, MapDealer):
            self._dealer.set_epoch(number)
        start = Start(self._seed, number, salt=self._salt, saves_every=1)
        cursors, steps = (None, 0) if cursor is None else ([cursor], cursor.steps)
        epoch = Epoch([self._dealer], start, True, cursors=cursors, first_step=steps)
        self._next = self._loaded = None
        self._pass, self._length = _Pass(epoch, number, steps), epoch.length
        return self._pass

    def _warn(self, text: str) -> None:
        if text not in self._warned and self._comm.rank == 0:
            self._warned.add(text)
            warnings.warn(f"ShardedLoader {text}.", stacklevel=1)
