"""Lets all ranks stop, or handle a signal, together.

Lightning's handlers communicate, and Python runs none while it waits in a collective. So a signal
is only noted, and rides to the other ranks in the next exchange, as ``should_stop`` does.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext
from lightning_gather._lightning import signals_intercepted, sigterm_exception


class Meetings:
    def __init__(self, trainer: Trainer, comm: CommContext) -> None:
        self.all_ranks_stop = False  # since one of them got SIGTERM
        # The handlers need all ranks, and those of other data-parallel groups never meet us.
        self.defers_signals = comm.size == trainer.world_size
        self._trainer, self._comm = trainer, comm
        self._handlers: dict[str, Any] = {}
        self._received: dict[str, int] = {}  # by this rank, and not handled yet
        self._agreed: dict[str, int] = {}
        self._handled_early: set[str] = set()  # before this rank's own copy of the signal came

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with signals_intercepted(self._trainer, self._intercept) as self._handlers:
            yield

    def meet(self, call: str, own: Any = None) -> list[Any]:
        """As ``CommContext.handshake``."""
        stops = bool(self._trainer.should_stop)
        by_rank = self._comm.handshake(call, [own, self._received.copy(), stops])
        for _, received, stops in by_rank:
            self._agreed.update(received)
            if stops:
                self._trainer.should_stop = True
        return [each for each, _, _ in by_rank]

    def handle_signals(self) -> None:
        """Those that some rank had received by the latest meeting. SIGTERM raises."""
        for kind in sorted(self._agreed):
            if self._received.pop(kind, None) is None:
                self._handled_early.add(kind)
            self._handlers[kind](self._agreed.pop(kind), None)
            if kind == "stop":
                self.all_ranks_stop = True
                raise sigterm_exception(self._trainer)

    def _intercept(self, kind: str, number: int) -> bool:
        if kind in self._handled_early:
            self._handled_early.remove(kind)
        elif self.defers_signals:
            self._received[kind] = number
        return self.defers_signals
