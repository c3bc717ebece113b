"""The state that a chunk's first pass starts from, and that its replay must start from too."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gather._torch_internals import count_writes

_BufferName = tuple[nn.Module, str]
_Generator = tuple[Callable[[], Any], Callable[[Any], object]]  # gets its state, and sets it
# An encoder may draw from numpy or Python too, as wav2vec 2.0 does for its masks.
_HOST_GENERATORS: list[_Generator] = [
    (torch.get_rng_state, torch.set_rng_state),
    (functools.partial(np.random.get_state, legacy=False), np.random.set_state),
    (random.getstate, random.setstate),
]


class ChunkState:
    """The random generators, the default dtype, and modules' training flags and buffers."""

    def __init__(self, accelerators: Iterable[torch.device]) -> None:
        generators = [*_HOST_GENERATORS, *map(_generator_of, accelerators)]
        self._generators = [(read, write, read()) for read, write in generators]
        # Lightning's true precisions set this for the step, but not for its backward pass.
        self._dtype = torch.get_default_dtype()
        self.training: dict[nn.Module, bool] = {}
        self.buffers: dict[_BufferName, Tensor] = {}  # only those that the chunk changes

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Return to this state for the block. What the block does to it is dropped."""
        with contextlib.ExitStack() as undo:
            for read, write, state in self._generators:
                undo.callback(write, read())
                write(state)
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            # The buffers are copied, since a retained graph replays again.
            values = [(*name, value.clone()) for name, value in self.buffers.items()]
            switched = [module for module, was in self.training.items() if module.training != was]
            for module, name, value in values + [(x, "training", not x.training) for x in switched]:
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)
            yield


class BufferCopies:
    """Copies of modules' buffers. One that no chunk changes is copied only once."""

    def __init__(self) -> None:
        self._copies: dict[_BufferName, tuple[Tensor, int, Tensor]] = {}

    def add(self, module: nn.Module) -> None:
        for name, buffer in module.named_buffers(recurse=False):
            is_skipped = nn.parameter.is_lazy(buffer) or buffer.is_inference()
            if not is_skipped and (module, name) not in self._copies:
                self._copies[module, name] = buffer, count_writes(buffer), buffer.detach().clone()

    def take_changed(self) -> dict[_BufferName, Tensor]:
        """Remove and return the former values of the buffers that have changed."""
        changed = [
            (module, name)
            for (module, name), (buffer, writes, _) in self._copies.items()
            # The normalisation kernels write their statistics without counting it.
            if (module.training and getattr(module, "track_running_stats", False))
            or getattr(module, name) is not buffer
            or count_writes(buffer) != writes
        ]
        return {name: self._copies.pop(name)[2] for name in changed}

    def clear(self) -> None:
        self._copies.clear()


def accelerators_in_use(tensors: Iterable[Tensor]) -> list[torch.device]:
    """The devices of ``tensors``, or else the current accelerator, as the encoder may use it."""
    devices = {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}
    if not devices and torch.accelerator.is_available():
        device = torch.accelerator.current_accelerator()
        assert device is not None
        # A job on the CPU must not start CUDA. MPS needs no start.
        if getattr(torch.get_device_module(device), "is_initialized", lambda: True)():
            return [device]
    return list(devices)


def _generator_of(device: torch.device) -> _Generator:
    module = torch.get_device_module(device)
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)
