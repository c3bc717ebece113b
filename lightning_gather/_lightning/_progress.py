"""Reads from a checkpoint's counters where training stood, and makes Lightning go on from there.

Left alone, Lightning takes an epoch that ``max_steps`` cut short as finished, and counts the
steps of an unfinished accumulation although their gradients are gone.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Position(NamedTuple):
    epoch: int  # the one that was running
    steps: int  # of that epoch, those that need not be taken again
    is_complete: bool  # it has no step left
    resumes_within: bool  # otherwise the run goes on with the start of an epoch
    owes_step_end: bool  # the last step's validation and plateau schedulers are still to come
    owes_epoch_end: bool  # so are the epoch's plateau schedulers, though its last hooks have run


def rewind_progress(
    checkpoint: Mapping[str, Any], epoch: int | None, length: int | None, accumulation: int
) -> Position:
    """Change the counters in place. ``epoch`` and its ``length`` are None where unknown."""
    loops = checkpoint["loops"]["fit_loop"]
    epochs, batches = loops["epoch_progress"], loops["epoch_loop.batch_progress"]
    current, ended_epochs = batches["current"], epochs["current"]["processed"]
    steps = current["processed"]
    is_complete = batches["is_last_batch"] and steps == current["ready"]
    if epoch is None:
        is_running = epochs["current"]["started"] > ended_epochs
        epoch, is_complete = (ended_epochs, is_complete) if is_running else (ended_epochs - 1, True)
    is_complete = is_complete or (length is not None and steps >= length)
    in_step_end = current["completed"] < steps
    owes_epoch_end = is_complete and epochs["current"]["completed"] < ended_epochs == epoch + 1
    lost_steps = 0 if is_complete else steps % accumulation
    steps -= lost_steps
    # Like Lightning, run the hooks at a complete epoch's end only if its validation has begun.
    resumes_within = ended_epochs == epoch and not in_step_end if is_complete else steps > 0

    _set_counters(batches["total"], batches["total"]["processed"] - lost_steps)
    _set_counters(current, steps if resumes_within else 0)
    batches["is_last_batch"] = is_complete and resumes_within
    for counters in epochs["total"], epochs["current"]:
        _set_counters(counters, epoch + (is_complete and not resumes_within))
        if resumes_within:
            counters.update(ready=epoch + 1, started=epoch + 1)
    if in_step_end and is_complete:
        loops["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    owes_step_end = in_step_end and resumes_within and not lost_steps
    return Position(epoch, steps, is_complete, resumes_within, owes_step_end, owes_epoch_end)


def _set_counters(counters: dict[str, int], value: int) -> None:
    counters.update(dict.fromkeys(counters, value))
