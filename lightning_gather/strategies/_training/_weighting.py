"""Weighs each rank's loss by its share of the step's rows, which the ranks exchange.

DDP averages the ranks' gradients. With rank r's loss times ``rows_r * W / rows``, that average is
the gradient of the mean over all rows. The weights sum to W, so a global loss keeps its gradient.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_gather._comm import CommContext, StepState, current_step
from lightning_gather._errors import GatherMismatchError, name_sources
from lightning_gather._lightning import losses_withheld, overridden
from lightning_gather.strategies._sharded_models import is_model_sharded
from lightning_gather.strategies._training._counting import RowCounter
from lightning_gather.strategies._training._skipping import (
    collective_counter,
    reached_parameters,
    zero_loss,
)
from lightning_gather.strategies._training._stand_ins import has_sync_batch_norm

_CALL = "the end of training_step(exact_train=True)"
# A rank whose rows are in a fused loss needs a weight to divide by. This one adds nothing else.
_NEGLIGIBLE_WEIGHT = 2.0**-60
_HOW_TO_SKIP = (
    "To leave a rank's batch out, run the step as usual, give gathers and losses none of its rows "
    "(x[:0]), and call self.trainer.strategy.set_batch_size(0)."
)


class _Report(NamedTuple):
    rows: int | None  # None unless the rank has a loss on a batch of its own
    has_loss: bool
    has_loss_rows: bool


class ExactSteps:
    """Wraps ``training_step`` and the backward pass of one fit."""

    def __init__(
        self,
        trainer: Trainer,
        comm: CommContext,
        counter: RowCounter,
        handshake: Callable[[str, Any], list[Any]],
        become_stand_in: Callable[[], None],
    ) -> None:
        self._trainer, self._comm, self._counter = trainer, comm, counter
        self._module, self._become_stand_in = trainer.lightning_module, become_stand_in
        self._handshake = handshake
        self._reports: list[_Report] | None = None  # of this step, once they are exchanged
        self._has_skipped = self._has_run_backward = False
        self._spare_arguments: tuple[Any, ...] | None = None
        self._steps_communicate = comm.size > 1
        self._count_collectives = collective_counter(comm)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        strategy = self._trainer.strategy
        step, backward = strategy.training_step, strategy.backward

        def step_inside_ddp(*args: Any) -> Any:
            self._reports, self._has_skipped = None, False
            is_automatic = self._module.automatic_optimization
            wrapper = self._automatic_step if is_automatic else self._manual_step
            # DDP looks at the loss as its forward pass ends, so None must be replaced before.
            own_step = functools.partial(wrapper, self._module.training_step)
            with overridden(self._module, "training_step", own_step):
                return step(*args)

        with (
            overridden(strategy, "training_step", step_inside_ddp),
            overridden(strategy, "backward", functools.partial(self._backward, backward)),
            losses_withheld(self._trainer, lambda: (self._has_skipped, self.is_step_void())),
        ):
            yield

    def is_step_void(self) -> bool:
        """Whether the step's exchange has shown that no rank has a loss on a batch of its own."""
        return self._reports is not None and all(each.rows is None for each in self._reports)

    def _automatic_step(self, step: Callable[..., Any], *args: Any) -> Any:
        state = current_step()
        gathered: list[Tensor] = []
        state.gathered = gathered
        spare = _copy_arguments(args) if self._steps_communicate else None
        calls_before = self._count_collectives()
        with self._counter.watching(args[0]):
            output = step(*args)
        has_communicated = self._count_collectives() != calls_before
        self._has_skipped = output is None
        if not self._has_skipped:
            self._steps_communicate = has_communicated
            self._spare_arguments = spare if has_communicated else None
        elif self._spare_arguments is not None and not has_communicated:
            # The other ranks wait in a collective of the step. An earlier batch takes us there.
            self._become_stand_in()
            output = step(*_copy_arguments(self._spare_arguments))
        state.gathered = None
        if output is None and has_communicated and has_sync_batch_norm(self._module):
            state.has_loss_rows = True  # as with a loss, the other ranks' results now rest on them
        if output is None and self._comm.size > 1 and is_model_sharded(self._trainer.strategy):
            raise RuntimeError(
                "training_step returned None, but every rank must take part in the forward and "
                f"backward passes of a sharded model. {_HOW_TO_SKIP}"
            )
        reports = self._exchange(state, has_loss=output is not None)
        if all(each.has_loss for each in reports) and not self.is_step_void():
            return output
        parameters = [each for each in self._module.parameters() if each.requires_grad]
        if self.is_step_void():
            is_needed = output is not None and is_model_sharded(self._trainer.strategy)
            return output if is_needed else zero_loss(parameters)
        late = [each.has_loss_rows and not each.has_loss for each in reports]
        self._refuse(late, "returned None after it gave its rows to a loss or to SyncBatchNorm")
        if getattr(self._trainer.model, "find_unused_parameters", False):
            # A parameter that no rank used must keep its gradient of None.
            loss = output.get("loss") if isinstance(output, Mapping) else output
            own = [] if loss is None else reached_parameters(loss, parameters)
            used = set().union(*self._comm.handshake(_CALL, own))
            parameters = [parameters[index] for index in sorted(used)]
        return zero_loss([*parameters, *gathered]) if output is None else output

    def _manual_step(self, step: Callable[..., Any], *args: Any) -> Any:
        steps_before = self._trainer.global_step
        with self._counter.watching(args[0]):
            output = step(*args)
        if self._reports is None:
            self._exchange_manually(has_loss=False)
        if self._trainer.global_step > steps_before and not self._has_run_backward:
            raise RuntimeError(
                "exact_train weighs the loss in self.manual_backward(loss), but an optimizer has "
                "stepped without it. Call that in place of loss.backward()."
            )
        return output

    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kw: Any) -> Any:
        if self._reports is None:
            self._exchange_manually(has_loss=True)
        self._has_run_backward = True
        # If all ranks skip, the pass is only there to average the gradients of earlier batches.
        parameters = list(self._module.parameters()) if self.is_step_void() else []
        has_gradients = any(each.grad is not None for each in parameters)
        result = weighted_backward(backward, loss, *args, **kw)
        for parameter in () if has_gradients else parameters:
            parameter.grad = None
        return result

    def _exchange_manually(self, has_loss: bool) -> None:
        reports = self._exchange(current_step(), has_loss)
        if any(each.has_loss for each in reports):
            self._refuse([not each.has_loss for each in reports], "did not call manual_backward")

    def _exchange(self, state: StepState, has_loss: bool) -> list[_Report]:
        """Every rank must call this once in a step. It sets the step's final weight."""
        with self._comm.preparing(_CALL):
            is_real = has_loss and not state.is_stand_in
            rows = self._counter.count() if is_real else None
        own = _Report(rows, has_loss, state.has_loss_rows)
        reports = self._reports = [_Report(*each) for each in self._handshake(_CALL, own)]
        real = [each.rows for each in reports if each.rows is not None]
        if rows is None:
            state.loss_weight = 0.0
        elif not any(real):
            state.loss_weight = self._comm.size / len(real)
        else:
            least = _NEGLIGIBLE_WEIGHT if state.has_loss_rows else 0.0
            state.loss_weight = rows * self._comm.size / sum(real) or least
        return reports

    def _refuse(self, is_at_fault: list[bool], fault: str) -> None:
        if ranks := list(itertools.compress(self._comm.ranks, is_at_fault)):
            raise GatherMismatchError(
                f"On {name_sources(ranks)}, training_step {fault}. The other ranks' backward pass "
                f"needs every rank's. {_HOW_TO_SKIP}"
            )


def weighted_backward(backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
    weight = current_step().loss_weight
    return backward(loss if weight == 1 else loss * weight, *args, **kwargs)


def _copy_arguments(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A step may pop entries from its batch."""
    return tuple(copy.copy(x) if isinstance(x, MutableMapping | list) else x for x in arguments)


def add_advice(error: BaseException) -> None:
    """Say what to do, if ``error`` comes from a rank that left its step before the others."""
    if isinstance(error, GatherMismatchError) and _CALL in error.calls:
        error.args = (f"{error} Here training_step has returned on some ranks. {_HOW_TO_SKIP}",)
