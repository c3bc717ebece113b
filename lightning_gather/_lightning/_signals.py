"""Takes over the signals that Lightning handles: SLURM's call to requeue, and SIGTERM."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._lightning._names import overridden, uses

_HANDLERS = {"requeue": "_slurm_sigusr_handler_fn", "stop": "_sigterm_notifier_fn"}
uses("exact_train exact_eval", *(f"_signal_connector.{name}" for name in _HANDLERS.values()))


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


def sigterm_exception(trainer: Trainer) -> BaseException:
    """Of the Trainer's own package."""
    package = next(x for x in type(trainer).__mro__ if x.__name__ == "Trainer").__module__
    root = "pytorch_lightning" if package.startswith("pytorch_lightning") else "lightning.pytorch"
    return importlib.import_module(f"{root}.utilities.exceptions").SIGTERMException()
