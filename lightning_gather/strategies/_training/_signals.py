"""Lets all ranks handle a signal together, at the end of a training step.

Lightning's handlers communicate, and Python runs none while it waits in a collective. Signals ride
in the exchange that each step has anyway, which then replaces Lightning's own broadcast.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext
from lightning_gather._lightning import signals_intercepted, sigterm_broadcast_skipped


class SharedSignals:
    def __init__(self, trainer: Trainer, comm: CommContext) -> None:
        self.all_ranks_stop = False  # after this step, since one of them got SIGTERM
        self._trainer, self._comm = trainer, comm
        self._handlers: dict[str, Any] = {}
        self._is_deferring = False
        self._received: dict[str, int] = {}  # by this rank, and not handled yet
        self._agreed: dict[str, int] = {}
        self._handled_early: set[str] = set()  # before this rank's own copy of the signal came

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with signals_intercepted(self._trainer, self._intercept) as self._handlers:
            yield

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Around an epoch in which each step calls ``handshake``. Every rank must enter this."""
        if not 1 < self._comm.size == self._trainer.world_size:  # the handlers need all ranks
            yield
            return
        self._is_deferring = True
        try:
            with sigterm_broadcast_skipped(self._trainer):
                yield
        finally:
            self._is_deferring = False
        self.handshake("the end of a training epoch", None)
        self.handle()

    def handshake(self, call: str, own: Any) -> list[Any]:
        """As ``CommContext.handshake``."""
        by_rank = self._comm.handshake(call, [own, self._received.copy()])
        for _, received in by_rank:
            self._agreed.update(received)
        return [each for each, _ in by_rank]

    def handle(self) -> None:
        """Those that some rank had received by the latest handshake."""
        for kind in sorted(self._agreed):
            if self._received.pop(kind, None) is None:
                self._handled_early.add(kind)
            self.all_ranks_stop |= kind == "stop"
            self._handlers[kind](self._agreed.pop(kind), None)

    def _intercept(self, kind: str, number: int) -> bool:
        if kind in self._handled_early:
            self._handled_early.remove(kind)
        elif self._is_deferring and self._trainer.training:  # a validation may take too long
            self._received[kind] = number
        else:
            return False
        return True
