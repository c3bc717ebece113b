"""Checks the collectives that a step makes by other means: ``self.all_gather``, and torch's own.

They know nothing of uneven batches or of stand-ins.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, DirectCall, current_step, get_context
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._sharding import RunningStep

_STACKING = "self.all_gather"
_MOVE_NO_ROWS = "barrier", "monitored_barrier", "broadcast"
_OUR_GATHER = "Use lightning_gather.all_gather or one of its losses, which take any numbers of rows"


class DirectCalls:
    def __init__(self, comm: CommContext, warn: Callable[[str, str], None]) -> None:
        self._comm, self._warn = comm, warn
        self.is_training = False
        self.reaches_uneven_step: Callable[[], bool] = lambda: False

    def gather_and_stack(self, comm: CommContext, tensor: Tensor, sync_grads: bool) -> Tensor:
        """Every rank's ``tensor`` along a new first dimension. Every rank must call this."""
        call = f"{_STACKING}(sync_grads=True)" if sync_grads else _STACKING
        options = {"concat": False, "differentiable": sync_grads, "root": "data"}
        by_rank = comm.all_gather(call, tensor, **options)
        if len({(part.shape, part.dtype) for part in by_rank}) > 1:
            forms = (f"{part.dtype} of shape {tuple(part.shape)}" for part in by_rank)
            raise GatherMismatchError(
                f"{_STACKING}: a tensor is {contrast(zip(comm.ranks, forms, strict=True))}, so it "
                f"cannot be stacked. {self._cure()}"
            )
        self._note(_STACKING, len(tensor) if tensor.ndim else None, is_gather=True)
        return torch.stack(by_rank)

    def check(self, call: DirectCall) -> bool:
        """Raise where the backend would abort. False if it joins no ranks' batches."""
        members = get_context(call.group)
        if len(set(members.ranks) & set(self._comm.ranks)) < 2:  # as in tensor parallelism
            return False
        members = self._comm if members.ranks == self._comm.ranks else members
        name = f"torch.distributed's {call.name}"
        by_rank = members.handshake(name, call.sizes) if call.sizes is not None else []
        if any(sizes != call.sizes for sizes in by_rank):
            counts = (f"{sum(sizes) // max(len(sizes), 1)} elements" for sizes in by_rank)
            raise GatherMismatchError(
                f"A step calls {call.name} of torch.distributed directly, on tensors of "
                f"{contrast(zip(members.ranks, counts, strict=True))}. {self._cure()}"
            )
        if call.name not in _MOVE_NO_ROWS:
            self._note(name, call.rows, is_gather="gather" in call.name)
        return True

    def _note(self, name: str, rows: int | None, is_gather: bool) -> None:
        state = current_step()
        if not isinstance(state, RunningStep) or state.step is None:
            return
        step = state.step
        state.has_gathered_rows |= is_gather
        has_own_rows = rows is not None and set(step.rows_by_rank) == {rows}
        state.has_gathered_directly |= has_own_rows
        if self.is_training and has_own_rows and self.reaches_uneven_step():
            raise GatherMismatchError(
                f"training_step gathers its rows by {name}, but step {step.first_uneven} of this "
                f"epoch gives the ranks different numbers of rows. {self._cure()}"
            )
        if state.is_stand_in:
            self._warn(
                f"cannot take a stand-in step out of {name}, so its result includes a repeated "
                "sample. Use lightning_gather.all_gather, all_reduce or global_mean, which leave "
                "it out",
                "a stand-in in a collective",
            )

    def _cure(self) -> str:
        if self.is_training:
            return f"{_OUR_GATHER}, give the loader drop_last=True, or pass exact_train=False."
        return f"{_OUR_GATHER}, or pass exact_eval=False to pad the batches with repeated samples."
