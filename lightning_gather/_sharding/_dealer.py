"""What every dealer has: settings, and a pass over its loader for each epoch."""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gather._comm import CommContext
from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._plan import EpochPlan
from lightning_gather._sharding._seeding import mix
from lightning_gather._sharding._step import Step

Steps = Iterator[tuple[Any, Step]]


@dataclasses.dataclass(frozen=True)
class Settings:
    comm: CommContext
    is_training: bool
    warn: Callable[[str], None]  # says each text once
    tell: Callable[[str], None]  # the same, where nothing is wrong
    may_shard: bool = True  # Lightning's use_distributed_sampler
    seeds_samples: bool = True
    # For a loader that ignores the samplers that we give it: the host's own way to shard it.
    shard_by_host: Callable[[Any], Any] | None = None


@dataclasses.dataclass(frozen=True)
class Start:
    """How a pass begins. It is alike on all ranks, but for the cursor."""

    seed: int  # of the order, and with `salt` of all other draws
    epoch: int = 0
    loader: int = 0  # its place among the loop's loaders
    cycle: int = 0
    salt: int = 0
    cursor: Cursor | None = None
    is_combined: bool = False  # other loaders feed the same steps, so no rank may idle needlessly
    saves_every: int | None = None  # steps between copies of a stream's state; None for no copies

    def seed_for(self, *purpose: int | str) -> int:
        return mix(self.seed, self.salt, self.epoch, self.loader, self.cycle, *purpose)


class Pass(abc.ABC):
    """One epoch of one loader. Every rank must take all of the same steps."""

    length: int | None  # in steps; None if only the end will tell
    first_step = 0
    plan: EpochPlan | None = None  # if all shares are known ahead

    @abc.abstractmethod
    def steps(self, stop: int | None) -> Steps:
        """Each batch with its ``Step``, up to the step ``stop``."""

    @abc.abstractmethod
    def cursor(self, steps: int, is_complete: bool) -> Cursor:
        """The place after ``steps`` steps, which must be one of the latest few."""


class Dealer(abc.ABC):
    """Shares out one loader among the ranks. Every rank must call each method."""

    original: Any
    shown: Any  # for user code: of the loader's class, with this rank's share

    @abc.abstractmethod
    def count_steps(self, start: Start, may_read: bool) -> int | None:
        """Of the next epoch. Unless it ``may_read`` the loader now, it can only estimate."""

    @abc.abstractmethod
    def start(self, start: Start) -> Pass: ...

    @abc.abstractmethod
    def catch_up(self, start: Start) -> None:
        """Leave the loader as the complete epoch of ``start.cursor`` left it."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the workers. It does not communicate."""
