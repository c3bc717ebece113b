"""Runs each chunk without keeping its activations, and replays it in the backward pass."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.utils.checkpoint import checkpoint

from lightning_gather._comm import StepState, current_step, use_step
from lightning_gather._torch_internals import is_compiled
from lightning_gather._tree import map_tensors
from lightning_gather.losses._grad_cache._ddp import Wrappers
from lightning_gather.losses._grad_cache._inputs import Batch
from lightning_gather.losses._grad_cache._modules import Listener, before_each_module
from lightning_gather.losses._grad_cache._replay_check import ReplayCheck
from lightning_gather.losses._grad_cache._rounding import Rounding
from lightning_gather.losses._grad_cache._splitting import Chunk
from lightning_gather.losses._grad_cache._state import BufferCopies, ChunkState, accelerators_in_use


class ChunkRunner:
    """Runs the chunks of one call. ``modules`` grows by those that the encoder is seen to call.

    The backward pass runs each chunk again from the same ``ChunkState``, so dropout repeats and
    BatchNorm's statistics see each chunk once.
    """

    def __init__(
        self, encode: Callable[[Sequence[Tensor]], Any], batch: Batch, modules: Sequence[nn.Module]
    ) -> None:
        self._encode = encode
        self._mask_places = [place for place, x in enumerate(batch.tensors) if x is batch.mask]
        self.modules = dict.fromkeys(modules)  # an ordered set
        self.wrappers, self.rounding = Wrappers(), Rounding()
        for module in modules:
            self.wrappers.add(module)
        parameters = (parameter for module in modules for parameter in module.parameters(False))
        self._accelerators = accelerators_in_use([*batch.tensors, *parameters])
        self._buffers, self._check = BufferCopies(), ReplayCheck(self.rounding)
        self._may_hook = self._is_first_chunk = True

    def run(self, chunks: Sequence[Chunk]) -> list[Any]:
        if not torch.is_grad_enabled():
            return [self._run_once(chunk, _step_of(chunk)) for chunk in chunks]
        self._may_hook = not any(map(is_compiled, self.modules))  # which warn of any global hook
        if self._accelerators and not self._may_hook:
            self.rounding.assume(torch.bfloat16)
        outputs = [self._run_for_replay(chunk) for chunk in chunks]
        self._buffers.clear()  # the graph keeps the runner
        if not self._accelerators and accelerators_in_use([]):
            raise RuntimeError(
                "The encoder was the first to use the accelerator, so chunked_forward could not "
                "save its random generator. Move the model or the inputs to the device before the "
                "call."
            )
        return outputs

    def rehearse(self, chunk: Chunk) -> Any:
        """A run in evaluation mode, which leaves the generators and the modes as they were."""
        with contextlib.ExitStack() as stack:

            def stop_training(module: nn.Module) -> None:
                if module.training:  # not by `eval()`, which may merge weights
                    stack.callback(setattr, module, "training", True)
                    module.training = False

            stack.enter_context(ChunkState(self._accelerators).restored())
            # torch's transformers take a path of their own here. Unlike training's it zeroes the
            # padding, and it fails under the CPU's autocast.
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            for module in self.modules:
                stop_training(module)
            with torch.no_grad(), _uncached_casts(), before_each_module(self._meet(stop_training)):
                output = self._run_once(chunk, current_step())
            map_tensors(lambda tensor: self.rounding.note([tensor]), output)
            return output

    def _run_once(self, chunk: Chunk, step: StepState) -> Any:
        with use_step(step), self.wrappers.bypassed():
            output = self._encode(chunk.tensors)
        masks = [id(chunk.tensors[place]) for place in self._mask_places]
        # A view, such as a first token, would keep the whole activation that it is part of.
        return map_tensors(lambda x: x if id(x) in masks else self._check.copy(x), output)

    def _run_for_replay(self, chunk: Chunk) -> Any:
        state, step, is_replay = ChunkState(self._accelerators), _step_of(chunk), False
        failures: list[Exception] = []

        def run_or_replay(*_: Tensor) -> Any:
            if is_replay:
                # With the hook here too, compiled code takes the same graph in both passes.
                with state.restored(), _uncached_casts(), self._hooked(lambda module, args: None):
                    return self._run_once(chunk, step)
            try:
                return self._run_first_pass(chunk, step, state)
            except Exception as error:
                # torch 2.6 would leave the checkpoint's hooks on while the error lives.
                failures.append(error)
                return None

        # A checkpoint restores autocast only for the device type of its arguments.
        markers = [torch.empty(0, device=device) for device in self._accelerators]
        # A reentrant checkpoint would finish a backward pass, and so DDP's average, for each chunk.
        # The generators are left to `state`, since a checkpoint does not save that of MPS.
        output = checkpoint(run_or_replay, *markers, use_reentrant=False, preserve_rng_state=False)
        if failures:
            raise failures.pop()
        is_replay = True
        return output

    def _run_first_pass(self, chunk: Chunk, step: StepState, state: ChunkState) -> Any:
        def save(module: nn.Module) -> None:
            state.training[module] = module.training
            self._buffers.add(module)

        for module in self.modules:
            save(module)
        with _uncached_casts(), self._hooked(self._meet(save)):
            output = self._run_once(chunk, step)
        state.buffers = self._buffers.take_changed()
        self._is_first_chunk = False
        return output

    def _meet(self, on_new: Callable[[nn.Module], None]) -> Listener:
        def meet(called: nn.Module, args: Sequence[Any]) -> None:
            if self._is_first_chunk:
                self.rounding.note(args[:1])
            if called not in self.modules:
                for module in called.modules():
                    if module not in self.modules:
                        self.modules[module] = None
                        self.wrappers.add(module)
                        on_new(module)

        return meet

    def _hooked(self, listener: Listener) -> contextlib.AbstractContextManager[None]:
        return before_each_module(listener) if self._may_hook else contextlib.nullcontext()


def _step_of(chunk: Chunk) -> StepState:
    """In a stand-in step, the collectives and joined layers leave this rank's rows out."""
    step = current_step()
    return dataclasses.replace(step, is_stand_in=True) if chunk.is_filler else step


@contextlib.contextmanager
def _uncached_casts() -> Iterator[None]:
    """If chunks shared autocast's copy of a weight, their gradients would add up in its dtype."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
