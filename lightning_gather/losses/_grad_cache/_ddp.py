"""Makes all chunks of a call one forward pass of DDP, and notices gradients that miss DDP."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from lightning_gather._comm import place_in_world
from lightning_gather._torch_internals import (
    after_backward,
    begin_ddp_forward,
    count_writes,
    ddp_in_forward,
    ddp_progress,
    end_ddp_forward,
    never_compiled,
    replaced_ddp_steps,
)
from lightning_gather._tree import map_tensors
from lightning_gather.losses._grad_cache._inputs import tensors_in, with_tensors
from lightning_gather.losses._grad_cache._reminders import reminder_for


class _Outputs:
    """Those of one call. Its graph keeps this alive."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors


# For each wrapper that looks for unused parameters, the calls that await a backward pass.
_awaiting: weakref.WeakKeyDictionary[DDP, weakref.WeakSet[_Outputs]] = weakref.WeakKeyDictionary()


class Wrappers:
    """The DDP wrappers that one call goes through.

    A wrapper's forward pass communicates and prepares the backward pass. So it begins once, when
    the first chunk reaches it, and ends once, on the joined output.
    """

    def __init__(self) -> None:
        self._known: list[DDP] = []
        self._begun: list[DDP] = []
        self._has_gradients = torch.is_grad_enabled()
        self._bypasses: contextlib.ExitStack | None = None

    def add(self, module: nn.Module) -> None:
        if isinstance(module, DDP) and module not in self._known:
            self._known.append(module)
            if self._bypasses is not None:
                self._bypass(module, self._bypasses)

    def begin(self, wrapper: nn.Module) -> None:
        if isinstance(wrapper, DDP) and wrapper not in (*self._begun, ddp_in_forward()):
            if wrapper.mixed_precision is not None:
                raise ValueError(
                    "chunked_forward cannot replay DDP's own mixed_precision. Use torch.autocast."
                )
            self._begun.append(wrapper)
            with torch.set_grad_enabled(self._has_gradients):
                begin_ddp_forward(wrapper)

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Around each run of the encoder: a wrapper then only calls its module."""
        with contextlib.ExitStack() as self._bypasses:
            for wrapper in self._known:
                self._bypass(wrapper, self._bypasses)
            yield

    def end(self, output: Any, encoder: Any, modules: Sequence[nn.Module]) -> Any:
        if not self._begun and ddp_in_forward() is not None:  # as in Lightning's training_step
            return output
        tensors = tensors_in(output)
        for wrapper in self._begun:
            tensors = _end_forward(wrapper, tensors)
        if self._has_gradients and modules and place_in_world()[1] > 1:
            reminder = reminder_for(encoder, modules, "wrappers")
            if reminder.count_call():
                reminder.finding = weakref.WeakSet(_wrappers_around(modules))
            if set(reminder.finding) - set(self._begun):
                _SyncCheck(reminder.finding, modules).watch(tensors)
        return with_tensors(output, tensors)

    def _bypass(self, wrapper: DDP, stack: contextlib.ExitStack) -> None:
        stack.enter_context(replaced_ddp_steps(wrapper, functools.partial(self._enter, wrapper)))

    @never_compiled
    def _enter(self, wrapper: DDP, /, *args: Any, **kwargs: Any) -> Any:
        self.begin(wrapper)
        if not wrapper.device_ids:
            return args, kwargs
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        return map_tensors(lambda x: x.to(device, non_blocking=x.is_cpu), (args, kwargs))


def _end_forward(wrapper: DDP, tensors: list[Tensor]) -> list[Tensor]:
    if not (wrapper.find_unused_parameters and torch.is_grad_enabled()):
        return end_ddp_forward(wrapper, tensors)
    # DDP takes all that its last output does not use for unused, so it gets the earlier ones too.
    calls, own = _awaiting.setdefault(wrapper, weakref.WeakSet()), _Outputs(tensors)
    earlier = [tensor for call in calls for tensor in call.tensors]
    calls.add(own)
    views = [tensor.view_as(tensor) for tensor in tensors]
    for view in views:
        if view.requires_grad:
            view.register_hook(lambda _, kept_alive=own: calls.clear())
    return end_ddp_forward(wrapper, views + earlier)[: len(views)]


def _wrappers_around(modules: Sequence[nn.Module]) -> list[DDP]:
    """A module does not know its wrapper, but each object refers to its class."""
    classes: list[type] = [DDP]
    for cls in classes:
        classes += cls.__subclasses__()
    wrappers = [each for each in gc.get_referrers(*classes) if type(each) in classes]
    used = set(modules)
    return [x for x in wrappers if "reducer" in vars(x) and not used.isdisjoint(x.modules())]


class _SyncCheck:
    """Raises after a backward pass that gave a wrapper's parameters gradients behind its back."""

    def __init__(self, wrappers: Iterable[DDP], modules: Sequence[nn.Module]) -> None:
        # None where the wrapper need not average. It may be garbage that a Trainer has left.
        self._progress = weakref.WeakKeyDictionary({x: _progress_of(x) for x in wrappers})
        self._parameters = [each for module in modules for each in module.parameters(False)]

    def watch(self, outputs: Sequence[Tensor]) -> None:
        for output in outputs:
            if output.requires_grad:
                output.register_hook(self._start)

    def _start(self, _: Tensor) -> None:
        after_backward(functools.partial(self._finish, list(map(_state_of, self._parameters))))

    def _finish(self, before: list[Any]) -> None:
        pairs = zip(self._parameters, before, strict=True)
        changed = {parameter for parameter, state in pairs if _state_of(parameter) != state}
        if changed & self._left_alone():
            gc.collect()
            if changed & self._left_alone():
                raise RuntimeError(
                    "chunked_forward ran a module inside DistributedDataParallel without its "
                    "wrapper, so the gradients were not averaged over the ranks. Pass the wrapped "
                    "model as the encoder, or name it, as in chunked_forward(model.module.encode, "
                    "..., chunk_modules=model). If you mean not to average, use model.no_sync()."
                )

    def _left_alone(self) -> set[Tensor]:
        idle: set[Tensor] = set()
        served: set[Tensor] = set()
        for wrapper, before in self._progress.items():
            is_idle = before is not None and _progress_of(wrapper) == before
            (idle if is_idle else served).update(wrapper.parameters())
        return idle - served


def _progress_of(wrapper: DDP) -> Any:
    must_average = wrapper.require_backward_grad_sync and wrapper.process_group.size() > 1
    return ddp_progress(wrapper) if must_average else None


def _state_of(parameter: Tensor) -> tuple[int, int] | None:
    return None if parameter.grad is None else (id(parameter.grad), count_writes(parameter.grad))
