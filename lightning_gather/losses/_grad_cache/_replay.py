"""Runs each chunk without keeping its activations, and replays it in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_gather._torch_internals import is_compiled
from lightning_gather.losses._grad_cache._modules import before_each_module
from lightning_gather.losses._grad_cache._state import BufferCopies, ChunkState, accelerators_in_use

Encode = Callable[[Sequence[Tensor]], Any]


def run_with_replay(
    encode: Encode, chunks: Sequence[Sequence[Tensor]], modules: Sequence[nn.Module]
) -> tuple[list[Any], list[nn.Module]]:
    """``encode(chunk)`` for each chunk, and the modules that it called beside ``modules``.

    The backward pass runs each chunk again from the same ``ChunkState``, so dropout repeats and
    BatchNorm's statistics see each chunk once.
    """
    parameters = (parameter for module in modules for parameter in module.parameters(False))
    runner = _ChunkRunner(encode, modules, accelerators_in_use([*chunks[0], *parameters]))
    with _refusing_ddp(modules):
        outputs = [runner.run(chunk) for chunk in chunks]
    runner.buffers.clear()  # the graph keeps the runner
    if not runner.accelerators and accelerators_in_use([]):
        raise RuntimeError(
            "The encoder was the first to use the accelerator, so chunked_forward could not save "
            "its random generator. Move the model or the inputs to the device before the call."
        )
    return outputs, list(runner.modules)[len(modules) :]


class _ChunkRunner:
    def __init__(
        self, encode: Encode, modules: Sequence[nn.Module], accelerators: list[torch.device]
    ) -> None:
        self._encode, self.accelerators = encode, accelerators
        self.modules = dict.fromkeys(modules)  # an ordered set
        self.buffers = BufferCopies()
        self._may_hook = not any(map(is_compiled, modules))  # which warn of any global hook
        # A checkpoint restores autocast only for the device type of its arguments.
        self._markers = [torch.empty(0, device=device) for device in accelerators]

    def run(self, chunk: Sequence[Tensor]) -> Any:
        state, is_replay = ChunkState(self.accelerators), False
        failures: list[Exception] = []

        def run_or_replay(*_: Tensor) -> Any:
            if is_replay:
                # With the hook here too, compiled code takes the same graph in both passes.
                with state.restored(), _uncached_casts(), self._hooked(lambda module: None):
                    return self._encode(chunk)
            try:
                return self._run_first_pass(chunk, state)
            except Exception as error:
                # torch 2.6 would leave the checkpoint's hooks on while the error lives.
                failures.append(error)
                return None

        # A reentrant checkpoint would finish a backward pass, and so DDP's average, for each chunk.
        # The generators are left to `state`, since a checkpoint does not save that of MPS.
        output = checkpoint(
            run_or_replay, *self._markers, *chunk, use_reentrant=False, preserve_rng_state=False
        )
        if failures:
            raise failures.pop()
        is_replay = True
        return output

    def _run_first_pass(self, chunk: Sequence[Tensor], state: ChunkState) -> Any:
        def save(module: nn.Module) -> None:
            state.training[module] = module.training
            self.buffers.add(module)

        def save_if_new(called: nn.Module) -> None:
            if called not in self.modules:
                for module in called.modules():
                    if module not in self.modules:
                        self.modules[module] = None
                        save(module)

        for module in self.modules:
            save(module)
        with _uncached_casts(), self._hooked(save_if_new):
            output = self._encode(chunk)
        state.buffers = self.buffers.take_changed()
        return output

    def _hooked(
        self, listener: Callable[[nn.Module], None]
    ) -> contextlib.AbstractContextManager[None]:
        return before_each_module(listener) if self._may_hook else contextlib.nullcontext()


@contextlib.contextmanager
def _refusing_ddp(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Only a call counts, since a function may see a DDP wrapper that it does not use."""

    def refuse(*_: Any) -> None:
        raise TypeError(
            "encoder is wrapped in DistributedDataParallel, which expects one forward pass for "
            "each backward pass. Call chunked_forward inside the module that DDP wraps."
        )

    with contextlib.ExitStack() as hooks:
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield


@contextlib.contextmanager
def _uncached_casts() -> Iterator[None]:
    """If chunks shared autocast's copy of a weight, their gradients would add up in its dtype."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
