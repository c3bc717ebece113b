"""A stand-in step: a rank with no sample left repeats one, and what that adds up is taken back."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._lightning import RunningLoop, overridden
from lightning_gather.strategies._metrics import find_metrics, updates_dropped


@contextlib.contextmanager
def effects_dropped(
    trainer: Trainer, loop: RunningLoop, warn: Callable[[str], None]
) -> Iterator[None]:
    """Around a step and its hooks: drop metric updates, logs and outputs, and warn of the rest."""
    stage = "predict" if trainer.predicting else "test" if trainer.testing else "validation"
    hook = f"on_{stage}_batch_end"
    callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
    others = [trainer.lightning_module, *(each for each in callbacks if not _is_ours(each))]
    sizes = _container_sizes(others)
    with contextlib.ExitStack() as stack:
        stack.enter_context(updates_dropped(find_metrics(trainer)))
        for ours in filter(_is_ours, callbacks):
            blind = functools.partial(_without_outputs, getattr(ours, hook))
            stack.enter_context(overridden(ours, hook, blind))
        if trainer.predicting:
            # This hook is where predictions are written. In the other stages it must run, to log.
            for other in others:
                stack.enter_context(overridden(other, hook, lambda *args, **kwargs: None))
        stack.enter_context(
            loop.predictions_dropped() if trainer.predicting else loop.logs_dropped()
        )
        yield
    after = _container_sizes(others)
    if grown := [name for name, size in sizes.items() if after.get(name, 0) > size]:
        warn(
            f"cannot take a stand-in step out of {', '.join(grown)}, so a sample is repeated "
            "there. Collect outputs with GatherOutputs or a GatherMetric, or add nothing while "
            "trainer.strategy.in_stand_in_step is true"
        )


def _is_ours(callback: object) -> bool:
    return getattr(callback, "handles_stand_ins", False)


def _without_outputs(
    hook: Callable[..., None], trainer: Trainer, module: Any, outputs: Any, *args: Any
) -> None:
    hook(trainer, module, None, *args)


def _container_sizes(owners: list[Any]) -> dict[str, int]:
    """The items in each list or dict that the user's code may collect outputs in."""
    return {
        f"{type(owner).__name__}.{name}": _count_items(value)
        for owner in owners
        if not type(owner).__module__.startswith(("lightning.", "pytorch_lightning."))
        for name, value in vars(owner).items()
        if isinstance(value, list | dict)
    }


def _count_items(container: list[Any] | dict[Any, Any]) -> int:
    items = container.values() if isinstance(container, dict) else container
    return sum(len(item) if isinstance(item, list) else 1 for item in items)
