"""Gives one training step one process's gradient, with one exchange before each backward pass."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather._comm import (
    FREE,
    DirectCall,
    PartnerNeeded,
    current_step,
    watch_collectives,
)
from lightning_gather._errors import GatherMismatchError, name_sources
from lightning_gather._lightning import Fetched, TrainingLoop, losses_withheld, step_run_by
from lightning_gather._sharding import (
    Count,
    Weighing,
    broadcast_object,
    checksum,
    copy_batch,
)
from lightning_gather.strategies._logs import Logs
from lightning_gather.strategies._run import Run, drawing
from lightning_gather.strategies._sharded_models import is_model_sharded
from lightning_gather.strategies._stand_in_metrics import StandInMetrics
from lightning_gather.strategies._training._batch_norm import JoinedLayers, is_layer_call
from lightning_gather.strategies._training._skipping import (
    in_one_pass,
    reached,
    statistics_kept,
    zero_loss,
)

_CALL = "the end of training_step"
_HOW_TO_STATE = "self.trainer.strategy.set_batch_size"
_HOW_TO_SKIP = (
    "To leave a rank's batch out, run the step as usual, give gathers and losses none of its rows "
    f"(x[:0]), and call {_HOW_TO_STATE}(0)."
)


class _Report(NamedTuple):
    counted: Count
    has_loss: bool
    has_loss_rows: bool


class ExactSteps:
    """For one fit. The strategy hands it ``training_step``, ``backward`` and ``optimizer_step``."""

    def __init__(self, run: Run, loop: TrainingLoop, logs: Logs, joins_batch_norm: bool) -> None:
        self.stated_rows: int | None = None
        self._run, self._trainer, self._comm = run, run.trainer, run.comm
        self._loop, self._logs = loop, logs
        self._layers = JoinedLayers(run, joins_all=joins_batch_norm)
        self._effects = contextlib.ExitStack()  # of a stand-in, until the step's hooks are over
        self._metrics: StandInMetrics | None = None
        self._spare: Any = None  # a batch on which a rank can stand in
        self._is_spare_proven = self._has_watched = self._is_sharded = False
        self._has_stray_gradients = False
        self._fetched: list[Fetched] = []
        self._reports: list[_Report] | None = None  # of the latest exchange in this step
        self._has_skipped = self._has_reduced = self._is_in_backward = self._is_reordered = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._run.direct_calls.reaches_uneven_step = self._reaches_uneven_step
        with (
            losses_withheld(self._trainer, lambda: (self._has_skipped, self._is_void())),
            contextlib.ExitStack() as self._patches,
        ):
            yield

    def start_epoch(self) -> None:
        module = self._trainer.lightning_module
        self._is_sharded = is_model_sharded(self._trainer.strategy)
        self._layers.join(module, self._patches)
        self._loop.feed.on_later_fetch = self._note_later_fetch
        is_manual = not module.automatic_optimization and self._comm.size > 1
        for each in module.parameters() if is_manual and not self._has_watched else ():
            if each.requires_grad:
                hook = each.register_post_accumulate_grad_hook(self._note_gradient)
                self._patches.callback(hook.remove)

    def with_a_batch(self, fetched: Fetched) -> Fetched:
        """If ``collate_fn`` has given None, Lightning would skip the step on this rank alone."""
        if self._comm.size == 1 or fetched.step.rows_after is None:
            return fetched  # a stream's ranks have already met
        if self._spare is None:  # on all ranks or on none
            has_batch = self._comm.handshake("the first training step", fetched.batch is not None)
            self._spare = _shallow_copy(fetched.batch)
            if any(has_batch) and not all(has_batch):
                self._spare = broadcast_object(
                    self._comm, _CALL, self._spare, has_batch.index(True)
                )
        if fetched.batch is not None or self._spare is None:
            return fetched
        return Fetched(copy_batch(self._spare), dataclasses.replace(fetched.step, is_stand_in=True))

    @contextlib.contextmanager
    def taking(self, fetched: Fetched) -> Iterator[None]:
        """Around the step and its hooks."""
        self._fetched, self._reports, self._has_skipped = [fetched], None, False
        spare = _shallow_copy(fetched.batch)
        with self._effects:
            if fetched.step.is_stand_in:
                self._become_stand_in()
            yield
        if spare is not None and not self._has_skipped:
            self._spare, self._is_spare_proven = spare, True
        self._fetched = []

    def metrics_as_counted(self) -> contextlib.AbstractContextManager[None]:
        """For a checkpoint, which may be saved within a stand-in step."""
        return contextlib.nullcontext() if self._metrics is None else self._metrics.as_counted()

    def training_step(self, outer_step: Callable[..., Any], *args: Any) -> Any:
        if not self._fetched:  # called outside the loop
            return outer_step(*args)
        module = self._trainer.lightning_module
        self.stated_rows, self._reports, self._has_skipped = None, None, False
        self._has_reduced = self._is_reordered = False
        self._logs.batch_sizes.clear()
        self._layers.calls = 0
        inner = self._automatic_step if module.automatic_optimization else self._manual_step
        # DDP looks at the loss as its forward pass ends, so None must be replaced before.
        with step_run_by(module, inner), self._layers.active(), drawing(own=True):
            return outer_step(*args)

    def backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kw: Any) -> Any:
        if not self._fetched:
            return backward(loss, *args, **kw)
        if not self._trainer.lightning_module.automatic_optimization:
            self._exchange_manually(loss)
        # If all ranks skip, the pass is only there to average the gradients of earlier batches.
        is_void = self._is_void()
        parameters = self._parameters() if is_void or self._is_reordered else []
        has_gradients = not is_void or any(each.grad is not None for each in parameters)
        weight, self._is_in_backward = current_step().loss_weight, True
        try:
            with self._weighing.undo, self._layers.active():
                loss = loss if weight == 1 else loss * weight
                loss = in_one_pass(loss, parameters) if self._is_reordered else loss
                result = backward(loss, *args, **kw)
        finally:
            self._is_in_backward = False
        for parameter in () if has_gradients else parameters:
            parameter.grad = None
        return result

    def optimizer_step(
        self,
        step: Callable[..., Any],
        optimizer: Any,
        closure: Callable[[], Any],
        *args: Any,
        **kw: Any,
    ) -> Any:
        is_manual = not self._trainer.lightning_module.automatic_optimization
        if not self._fetched or not (is_manual or _searches(optimizer)):
            return step(optimizer, closure, *args, **kw)

        def run_closure() -> Any:
            with drawing(own=is_manual):
                loss = closure()
            if is_manual and self._reports is None:
                self._exchange_manually(None)
            if is_manual and (self._has_stray_gradients or self._is_void()):
                self._check_gradients(optimizer)
            if not (_searches(optimizer) and isinstance(loss, Tensor)) or self._comm.size == 1:
                return loss
            share = loss.detach().reshape(1) * (current_step().loss_weight / self._comm.size)
            return self._comm.all_reduce(share)[0]  # so that all ranks search the line alike

        with drawing(own=False):
            return step(optimizer, run_closure, *args, **kw)

    def _automatic_step(self, step: Callable[..., Any], *args: Any) -> Any:
        state = current_step()
        gathered: list[Tensor] = []
        state.gathered = gathered
        with self._watching():
            output = step(*args)
            self._has_skipped = output is None
            if output is None and self._comm.size > 1 and self._is_sharded:
                raise RuntimeError(
                    "training_step returned None, but every rank must take part in the forward "
                    f"and backward passes of a sharded model. {_HOW_TO_SKIP}"
                )
            may_repeat = output is None and self._is_spare_proven and not self._layers.calls
            while self._reports is None:
                try:
                    self._exchange(_loss_of(output), FREE + _CALL)
                except PartnerNeeded as need:
                    if may_repeat and not self._loop.feed.step_fetches:
                        may_repeat = False
                        self._become_stand_in()
                        output = step(self._loop.to_device(copy_batch(self._spare)), *args[1:])
                    elif output is None and is_layer_call(need.call):
                        self._layers.serve(need.call, self._parameters())
                    else:
                        self._exchange(_loss_of(output), _CALL)  # which raises on all ranks
        state.gathered = None
        if all(each.has_loss for each in self._reports) and not self._is_void():
            return output
        return self._in_place_of_none(output, gathered)

    def _in_place_of_none(self, output: Any, gathered: list[Tensor]) -> Any:
        """Some rank has no loss, and must still join all collectives of the backward pass."""
        assert self._reports is not None
        parameters = self._parameters()
        if self._is_void():
            if self._comm.size == 1:
                return output
            warnings.warn(  # as Lightning does on one device
                "`training_step` returned `None`. If this was on purpose, ignore this warning...",
                stacklevel=1,
            )
            return output if output is not None and self._is_sharded else zero_loss(parameters)
        late = [each.has_loss_rows and not each.has_loss for each in self._reports]
        self._refuse(late, "returned None after it gave its rows to a loss")
        own = reached(_loss_of(output), [*parameters, *gathered])
        used = set().union(*self._comm.handshake(_CALL, own))
        if not getattr(self._trainer.model, "find_unused_parameters", False):
            used.update(range(len(parameters)))
        self._is_reordered = self._layers.calls > 0
        if output is not None:
            return output
        return zero_loss([each for at, each in enumerate([*parameters, *gathered]) if at in used])

    def _manual_step(self, step: Callable[..., Any], *args: Any) -> Any:
        with self._watching():
            output = step(*args)
        if self._reports is None:
            self._exchange_manually(None)
        return output

    def _exchange_manually(self, loss: Tensor | None) -> None:
        reports = self._exchange(loss, _CALL)
        if any(each.has_loss for each in reports):
            self._refuse([not each.has_loss for each in reports], "did not call manual_backward")

    def _exchange(self, loss: Tensor | None, call: str) -> list[_Report]:
        state, is_stated = current_step(), self.stated_rows is not None
        with self._comm.preparing(_CALL):
            rows = self._count_rows() if loss is not None and not state.is_stand_in else None
            self._weighing = Weighing(self._comm, loss, rows, is_stated)
        own = _Report(self._weighing.own, loss is not None, state.has_loss_rows)
        by_rank = self._run.meetings.meet(call, own)
        reports = self._reports = [_Report(Count(*count), *rest) for count, *rest in by_rank]
        counts = [each.counted for each in reports]
        is_ragged = len({each.rows for each in counts} - {None}) > 1
        is_users = not self._fetched[0].step.is_split and not any(x.is_stated for x in counts)
        if self._has_reduced and is_ragged and is_users:
            raise GatherMismatchError(
                "training_step makes an all-reduce of its own, and the ranks' batches differ in "
                "size. If that has normalised the loss over all ranks, call "
                f"{_HOW_TO_STATE}(1) to leave it as it is. If the loss is a mean over this "
                "rank's rows, call it with their number."
            )
        self._weighing.apply(counts, state)
        return reports

    def _count_rows(self) -> int:
        if self.stated_rows is not None:
            return self.stated_rows
        steps, logged = [each.step for each in self._fetched], self._logs.batch_sizes
        if len(steps) == 1 == len(logged) and steps[0].share.rows is None:
            return min(logged)
        # Batches that show no size weigh alike, as under Lightning's DDP.
        return sum(1 if step.size is None else step.size for step in steps)

    def _note_later_fetch(self, fetched: Fetched) -> bool:
        if fetched.step.has_idle:
            raise RuntimeError(
                "training_step fetches several batches from dataloader_iter, and some rank has no "
                "sample left for one of them. Give the loader drop_last=True."
            )
        self._fetched.append(fetched)
        return True

    def _watching(self) -> contextlib.AbstractContextManager[None]:
        """To watch costs time, so it is done where it may matter, or has before."""
        step, has_watched = self._fetched[0].step, self._has_watched
        self._has_watched = True
        is_uneven = step.may_be_uneven and (step.is_split or step.is_last)
        if self._comm.size > 1 and (self._run.has_direct_calls or is_uneven or not has_watched):
            return watch_collectives(self._check)
        return contextlib.nullcontext()

    def _check(self, call: DirectCall | None) -> None:
        # DDP's and the optimizer's come after the exchange, and a sharded model's are its own.
        if call is None or self._reports is not None or self._is_sharded:
            return
        if self._run.direct_calls.check(call):
            self._run.has_direct_calls = True
            self._has_reduced |= call.name == "allreduce"

    def _reaches_uneven_step(self) -> bool:
        trainer = self._trainer
        step = self._fetched[0].step if self._fetched else None
        if step is None or step.first_uneven is None or step.first_uneven < step.index:
            return False
        updates = (step.first_uneven - step.index) // trainer.accumulate_grad_batches
        return trainer.max_steps == -1 or trainer.global_step + updates < trainer.max_steps

    def _note_gradient(self, parameter: Tensor) -> None:
        self._has_stray_gradients |= not self._is_in_backward

    def _check_gradients(self, optimizer: Any) -> None:
        """DDP averages only those of ``manual_backward``. The step may have done so by hand."""
        self._has_stray_gradients = False
        if self._comm.size == 1 or self._is_sharded:
            return
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        if len(set(self._comm.handshake("an optimizer's step", checksum(gradients)))) > 1:
            raise RuntimeError(
                "An optimizer is about to step on gradients that differ between the ranks. Call "
                "self.manual_backward(loss) in place of loss.backward()."
            )

    def _become_stand_in(self) -> None:
        state = current_step()
        state.is_stand_in, state.loss_weight = True, 0.0
        if self._metrics is None:
            self._metrics = StandInMetrics(self._trainer)
            self._effects.callback(setattr, self, "_metrics", None)
            self._effects.enter_context(self._metrics.unchanged())
            self._effects.enter_context(statistics_kept(self._trainer.lightning_module))

    def _parameters(self) -> list[Tensor]:
        return [x for x in self._trainer.lightning_module.parameters() if x.requires_grad]

    def _is_void(self) -> bool:
        """Whether the exchange has shown that no rank has a loss on a batch of its own."""
        return self._reports is not None and all(x.counted.rows is None for x in self._reports)

    def _refuse(self, is_at_fault: list[bool], fault: str) -> None:
        if ranks := list(itertools.compress(self._comm.ranks, is_at_fault)):
            raise GatherMismatchError(
                f"On {name_sources(ranks)}, training_step {fault}. The other ranks' backward pass "
                f"needs every rank's. {_HOW_TO_SKIP}"
            )


def check_rows(rows: Any) -> int:
    try:
        if (count := operator.index(rows)) >= 0:
            return count
    except TypeError:
        raise TypeError(f"rows must be an integer, but got {rows!r}.") from None
    raise ValueError(f"rows must be 0 or more, but got {count}.")


def add_advice(error: BaseException, seeds_draws: bool) -> None:
    """Say what to do, if ``error`` comes from ranks that took different ways through a step."""
    calls = error.calls if isinstance(error, GatherMismatchError) else ()
    advice = []
    if any(map(is_layer_call, calls)):
        advice.append(
            "BatchNorm layers are joined over the ranks, so all must run the same ones. To keep "
            "them local, pass sync_batchnorm=False to the strategy."
        )
    elif _CALL in calls:
        advice.append(f"Here training_step has returned on some ranks. {_HOW_TO_SKIP}")
    if advice and seeds_draws:
        advice.append(
            "If a random draw of torch decides the step's way, take it from Python's random, which "
            "the ranks share, or pass seed_draws=False."
        )
    if advice:
        error.args = (" ".join([str(error), *advice]),)


def _loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    # Anything else is for Lightning to refuse.
    return loss if isinstance(loss, Tensor) or output is None else torch.zeros(())


def _searches(optimizer: Any) -> bool:
    """An optimizer that cannot step without a closure goes by the loss, as LBFGS does."""
    return _needs_closure(type(optimizer).step)


@functools.cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _shallow_copy(batch: Any) -> Any:
    """A step may pop entries from its batch."""
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch
