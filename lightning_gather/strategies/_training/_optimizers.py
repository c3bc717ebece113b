"""Keeps the ranks' optimizers alike: in their draws, their gradients and their line searches."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_gather._comm import CommContext, current_step
from lightning_gather._sharding import checksum
from lightning_gather.strategies._run import drawing


class OptimizerSteps:
    def __init__(self, comm: CommContext) -> None:
        self._comm = comm
        self._frozen: dict[str, Tensor] = {}
        self._is_averaging = self._has_stray_gradients = False

    def note_frozen(self, model: Any) -> None:
        """Call this as DDP wraps the model. It never averages what is frozen then."""
        if isinstance(model, DistributedDataParallel) and self._comm.size > 1:
            named = model.module.named_parameters()
            self._frozen = {
                name: each
                for name, each in named
                if not each.requires_grad and name not in model.parameters_to_ignore
            }

    def average_unfrozen(self) -> None:
        """After each backward pass. To average a sum of averages again changes nothing."""
        if unfrozen := {name: each for name, each in self._frozen.items() if each.requires_grad}:
            own = {name: each.grad for name, each in unfrozen.items() if each.grad is not None}
            for name, total in (self._comm.reduce_tree("unfrozen gradients", own) or {}).items():
                unfrozen[name].grad = total / self._comm.size

    def watch(self, parameters: Iterable[Tensor], patches: contextlib.ExitStack) -> None:
        """Under manual optimization, DDP averages only the gradients of ``manual_backward``."""
        for parameter in parameters if self._comm.size > 1 else ():
            patches.callback(parameter.register_post_accumulate_grad_hook(self._note).remove)

    @contextlib.contextmanager
    def averaging(self) -> Iterator[None]:
        self._is_averaging = True
        try:
            yield
        finally:
            self._is_averaging = False

    def step(
        self,
        step: Callable[..., Any],
        has_averaged: Callable[[], bool] | None,
        optimizer: Any,
        closure: Callable[[], Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """``has_averaged`` is given under manual optimization, where this runs within the step."""
        searches = self._comm.size > 1 and _needs_closure(type(optimizer).step)
        if has_averaged is None and not searches:
            return step(optimizer, closure, *args, **kwargs)

        def run_closure() -> Any:
            with drawing(own=has_averaged is not None):
                loss = closure()
            if has_averaged is not None and (not has_averaged() or self._has_stray_gradients):
                self._check_gradients(optimizer)
            if not (searches and isinstance(loss, Tensor)):
                return loss
            share = loss.detach().reshape(1) * (current_step().loss_weight / self._comm.size)
            return self._comm.all_reduce(share)[0]

        with drawing(own=False):
            return step(optimizer, run_closure, *args, **kwargs)

    def _note(self, parameter: Tensor) -> None:
        self._has_stray_gradients |= not self._is_averaging

    def _check_gradients(self, optimizer: Any) -> None:
        """The step may have averaged them by hand."""
        self._has_stray_gradients = False
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        own = checksum(gradients) if self._comm.size > 1 else None
        if len(set(self._comm.handshake("an optimizer's step", own))) > 1:
            raise RuntimeError(
                "An optimizer is about to step on gradients that differ between the ranks. Call "
                "self.manual_backward(loss) in place of loss.backward()."
            )


@functools.cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    """An optimizer that cannot step without one goes by the loss, as LBFGS does."""
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
