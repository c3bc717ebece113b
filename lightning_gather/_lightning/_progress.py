"""Reads from a checkpoint's counters where training stood, and sets them to go on from there.

Left alone, Lightning takes an epoch that ``max_steps`` cut short as finished, and counts the
steps of an unfinished accumulation although their gradients are gone.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

_LOADER_STATES = "combined_loader"


class Position(NamedTuple):
    epoch: int  # the one that was running
    steps: int  # of that epoch, those that need not be taken again
    is_complete: bool  # it has no step left
    owes_step_end: bool  # the last step's plateau schedulers are still to come
    owes_validation: bool  # and before them its validation, if one is due
    has_ended: bool  # the hooks at the epoch's end have begun

    @property
    def resumes_within(self) -> bool:
        """Otherwise the run goes on with the start of an epoch."""
        return not self.has_ended if self.is_complete else self.steps > 0


def read_position(
    checkpoint: Mapping[str, Any], epoch: int | None, length: int | None, accumulation: int
) -> Position:
    """For a checkpoint that does not state it. ``epoch`` and ``length`` are None where unknown."""
    epochs, batches = _counters(checkpoint)
    current, ended_epochs = batches["current"], epochs["current"]["processed"]
    steps = current["processed"]
    is_complete = batches["is_last_batch"] and steps == current["ready"]
    if epoch is None:
        is_running = epochs["current"]["started"] > ended_epochs
        epoch, is_complete = (ended_epochs, is_complete) if is_running else (ended_epochs - 1, True)
    is_complete = is_complete or (length is not None and steps >= length)
    lost_steps = 0 if is_complete else steps % accumulation
    owes = current["completed"] < steps and not lost_steps
    return Position(epoch, steps - lost_steps, is_complete, owes, owes, ended_epochs > epoch)


def owes_plateau_step(checkpoint: Mapping[str, Any], position: Position) -> bool:
    """Whether it was saved in the hooks at an epoch's end. Ask this before ``go_to``."""
    current = _counters(checkpoint)[0]["current"]
    return (
        position.is_complete and current["completed"] < current["processed"] == position.epoch + 1
    )


def loader_states(checkpoint: Mapping[str, Any]) -> list[Any]:
    return list(checkpoint["loops"]["fit_loop"]["state_dict"].get(_LOADER_STATES, ()))


def go_to(checkpoint: Mapping[str, Any], position: Position) -> None:
    """Change the counters in place."""
    checkpoint["loops"]["fit_loop"]["state_dict"].pop(_LOADER_STATES, None)  # dealers load them
    epochs, batches = _counters(checkpoint)
    is_within = position.resumes_within
    lost_steps = 0 if position.is_complete else batches["current"]["processed"] - position.steps
    _set(batches["total"], batches["total"]["processed"] - max(lost_steps, 0))
    _set(batches["current"], position.steps if is_within else 0)
    batches["is_last_batch"] = position.is_complete and is_within
    for counters in epochs["total"], epochs["current"]:
        _set(counters, position.epoch + (position.is_complete and not is_within))
        if is_within:
            counters.update(ready=position.epoch + 1, started=position.epoch + 1)


def _counters(checkpoint: Mapping[str, Any]) -> tuple[Any, Any]:
    loop = checkpoint["loops"]["fit_loop"]
    return loop["epoch_progress"], loop["epoch_loop.batch_progress"]


def _set(counters: dict[str, int], value: int) -> None:
    counters.update(dict.fromkeys(counters, value))
