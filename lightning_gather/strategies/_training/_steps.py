"""Gives one training step one process's gradient, with one exchange before each backward pass."""

import contextlib
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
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
from lightning_gather._sharding import Count, RunningStep, Weighing
from lightning_gather.strategies._batch_norm import JoinedLayers, is_layer_call
from lightning_gather.strategies._logs import Logs
from lightning_gather.strategies._run import Run, drawing
from lightning_gather.strategies._sharded_models import is_model_sharded
from lightning_gather.strategies._stand_in_metrics import StandInMetrics
from lightning_gather.strategies._training._advice import END_OF_STEP, HOW_TO_SKIP, HOW_TO_STATE
from lightning_gather.strategies._training._optimizers import OptimizerSteps
from lightning_gather.strategies._training._skipping import (
    in_one_pass,
    reached,
    statistics_kept,
    zero_loss,
)
from lightning_gather.strategies._training._spare import SpareBatch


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
        self.spare, self.optimizers = SpareBatch(run.comm), OptimizerSteps(run.comm)
        self._has_watched = self._is_sharded = False
        self._fetched: list[Fetched] = []
        self._reports: list[_Report] | None = None  # of the latest exchange in this step
        self._has_skipped = self._has_reduced = self._is_reordered = False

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
        if not (module.automatic_optimization or self._is_sharded or self._has_watched):
            self.optimizers.watch(self._parameters(), self._patches)

    @contextlib.contextmanager
    def taking(self, fetched: Fetched) -> Iterator[None]:
        """Around the step and its hooks."""
        self._fetched, self._reports, self._has_skipped = [fetched], None, False
        with self._effects, self.spare.renewed(fetched.batch, lambda: self._has_skipped):
            if fetched.step.is_stand_in:
                self._become_stand_in()
            yield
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
        current_step().joined_layers.clear()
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
        weight = (state := current_step()).loss_weight
        if isinstance(state, RunningStep):  # a checkpoint replays layers that ran before the gather
            state.has_gathered_directly = False
        with self._weighing.undo, self._layers.active(), self.optimizers.averaging():
            loss = loss if weight == 1 else loss * weight
            loss = in_one_pass(loss, parameters) if self._is_reordered else loss
            result = backward(loss, *args, **kw)
        self.optimizers.average_unfrozen()
        for parameter in () if has_gradients else parameters:
            parameter.grad = None
        return result

    def optimizer_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._fetched:
            return step(*args, **kwargs)
        is_manual = not self._trainer.lightning_module.automatic_optimization
        return self.optimizers.step(
            step, self._has_averaged if is_manual else None, *args, **kwargs
        )

    def _has_averaged(self) -> bool:
        """Whether a ``manual_backward`` has run in this step. All ranks raise unless they agree."""
        if self._reports is None:
            self._exchange_manually(None)
        return self._is_sharded or not self._is_void()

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
                    f"and backward passes of a sharded model. {HOW_TO_SKIP}"
                )
            may_repeat = output is None and self.spare.is_proven and not state.joined_layers
            while self._reports is None:
                try:
                    self._exchange(_loss_of(output), FREE + END_OF_STEP)
                except PartnerNeeded as need:
                    if may_repeat and not self._loop.feed.step_fetches:
                        may_repeat = False
                        self._become_stand_in()
                        output = step(self._loop.to_device(self.spare.copy()), *args[1:])
                    elif output is None and is_layer_call(need.call):
                        self._layers.serve(need.call, zero_loss(self._parameters()[:1]))
                    else:
                        self._exchange(_loss_of(output), END_OF_STEP)  # which raises on all ranks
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
        layers = current_step().joined_layers
        if any(
            self._comm.handshake(END_OF_STEP, len(layers) > len(gathered))
        ):  # a graph notes no result
            fault = "returned None beside BatchNorm layers that are compiled and joined"
            self._refuse([not each.has_loss for each in self._reports], fault)
        own = reached(_loss_of(output), [*parameters, *gathered])
        used = set().union(*self._comm.handshake(END_OF_STEP, own))
        if not getattr(self._trainer.model, "find_unused_parameters", False):
            used.update(range(len(parameters)))
        self._is_reordered = bool(layers)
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
        reports = self._exchange(loss, END_OF_STEP)
        if any(each.has_loss for each in reports):
            self._refuse([not each.has_loss for each in reports], "did not call manual_backward")

    def _exchange(self, loss: Tensor | None, call: str) -> list[_Report]:
        state, is_stated = current_step(), self.stated_rows is not None
        with self._comm.preparing(END_OF_STEP):
            rows = self._count_rows() if loss is not None and not state.is_stand_in else None
            if rows is not None and not self._fetched[0].step.index:
                self._layers.check_calls(rows)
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
                f"{HOW_TO_STATE}(1) to leave it as it is. If the loss is a mean over this "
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
                f"needs every rank's. {HOW_TO_SKIP}"
            )


def check_rows(rows: Any) -> int:
    try:
        if (count := operator.index(rows)) >= 0:
            return count
    except TypeError:
        raise TypeError(f"rows must be an integer, but got {rows!r}.") from None
    raise ValueError(f"rows must be 0 or more, but got {count}.")


def _loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    # Anything else is for Lightning to refuse.
    return loss if isinstance(loss, Tensor) or output is None else torch.zeros(())
