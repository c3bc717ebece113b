"""Takes over the signals that Lightning handles: SLURM's call to requeue, and SIGTERM."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._lightning._names import overridden, uses

_HANDLERS = {"requeue": "_slurm_sigusr_handler_fn", "stop": "_sigterm_notifier_fn"}
_STEP_BROADCAST = "_broadcast_sigterm_tensor"  # Lightning 2.4 has none
uses(*(f"_signal_connector.{name}" for name in _HANDLERS.values()))


@contextlib.contextmanager
def signals_intercepted(
    trainer: Trainer, intercept: Callable[[str, int], bool]
) -> Iterator[dict[str, Callable[..., None]]]:
    """Lightning handles a signal unless ``intercept(kind, number)``. Yields its handlers by kind.

    Enter this before the Trainer registers them.
    """
    connector = trainer._signal_connector
    handlers: dict[str, Any] = {kind: getattr(connector, name) for kind, name in _HANDLERS.items()}

    def receive(kind: str, number: int, frame: Any) -> None:
        if not intercept(kind, number):
            handlers[kind](number, frame)

    with contextlib.ExitStack() as stack:
        for kind, name in _HANDLERS.items():
            stack.enter_context(overridden(connector, name, functools.partial(receive, kind)))
        yield handlers


def sigterm_broadcast_skipped(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Lightning asks rank 0 for SIGTERM before each training step, and waits for the device."""
    loop = trainer.fit_loop.epoch_loop
    if not hasattr(loop, _STEP_BROADCAST):
        return contextlib.nullcontext()
    return overridden(loop, _STEP_BROADCAST, lambda: None)
