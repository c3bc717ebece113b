"""A stand-in step: a rank with no sample left repeats one, and what that adds up is taken back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._comm import StepState, use_step
from lightning_gather._lightning import RunningLoop, overridden
from lightning_gather.strategies._evaluation._side_effects import StateSummary, handles_stand_ins
from lightning_gather.strategies._stand_in_metrics import StandInMetrics


@contextlib.contextmanager
def stand_in_step(
    trainer: Trainer, loop: RunningLoop, warn: Callable[[str, str], None]
) -> Iterator[None]:
    """Around a step and its hooks: drop metric updates and outputs, and warn of the rest.

    ``self.log``, the gathers and this package's callbacks ask ``current_step()`` themselves.
    """
    metrics, before = StandInMetrics(trainer), StateSummary(trainer)
    with contextlib.ExitStack() as stack:
        stack.enter_context(use_step(StepState(is_stand_in=True)))
        stack.enter_context(metrics.unchanged())
        if trainer.predicting:
            stack.enter_context(loop.predictions_dropped())
            # This hook is where predictions are written. In the other stages it must run, to log.
            callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
            for owner in [trainer.lightning_module, *callbacks]:
                if not handles_stand_ins(owner):
                    stack.enter_context(overridden(owner, "on_predict_batch_end", _do_nothing))
        yield
    if changed := StateSummary(trainer).changes_since(before):
        warn(
            f"cannot take a stand-in step out of {', '.join(changed)}, so a sample is repeated "
            "there. Keep such state in a torchmetrics metric, collect outputs with GatherOutputs, "
            "or change nothing while trainer.strategy.in_stand_in_step is true",
            "side effects of a stand-in",
        )


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
