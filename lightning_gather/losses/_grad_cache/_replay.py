"""Runs an encoder without keeping its activations, and again, alike, in the backward pass."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_Buffers = dict[tuple[nn.Module, str], Tensor]
_Modes = dict[nn.Module, bool]
_SEARCH_DEPTH = 3
_MOST_ITEMS = 16


def modules_behind(encoder: Any, depth: int = _SEARCH_DEPTH) -> list[nn.Module]:
    """The modules that a callable can be seen to use: as itself, its object or its variables."""
    if isinstance(encoder, nn.Module):
        return list(encoder.modules())
    held: list[Any] = []
    if inspect.ismethod(encoder):
        held = [encoder.__self__, encoder.__func__]
    elif isinstance(encoder, functools.partial):
        held = [encoder.func, *encoder.args, *encoder.keywords.values()]
    elif inspect.isfunction(encoder):
        held = [encoder.__globals__.get(name) for name in encoder.__code__.co_names]
        held += encoder.__defaults__ or ()
        for cell in encoder.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                held.append(cell.cell_contents)
    elif isinstance(encoder, list | tuple | dict):  # of towers, perhaps, but not a whole data set
        items = encoder.values() if isinstance(encoder, dict) else encoder
        held = list(itertools.islice(items, _MOST_ITEMS))
    elif not (inspect.ismodule(encoder) or inspect.isclass(encoder)):
        held = list(getattr(encoder, "__dict__", {}).values())
    found = (module for value in held if depth for module in modules_behind(value, depth - 1))
    return list(dict.fromkeys(found))


def run_and_replay(
    run: Callable[[], Any], inputs: Sequence[Tensor], modules: Sequence[nn.Module]
) -> Any:
    """The result of ``run``, whose backward pass first runs it again from the same state.

    That state is the random generators, autocast, the default dtype, and the buffers and training
    flags of ``modules``. What the replay does to the buffers is dropped, so BatchNorm's statistics
    see each chunk once.
    """
    earlier: list[_Buffers] = []
    failures: list[Exception] = []
    # Lightning's true precisions set the default dtype for the step, but not for its backward pass.
    dtype, modes = torch.get_default_dtype(), {module: module.training for module in modules}

    def run_or_replay(*_: Tensor) -> Any:
        with _uncached_casts():
            if earlier:
                with _swapped_in(earlier[0]), _default_dtype(dtype), _in_modes(modes):
                    return run()
            with _noting_changes(modules) as changed:
                earlier.append(changed)
                try:
                    return run()
                except Exception as error:
                    # torch 2.6 would leave the checkpoint's hooks on while the error lives.
                    failures.append(error)
                    return None

    # Of the accelerators, a checkpoint replays those that its arguments are on.
    parameters = (parameter for module in modules for parameter in module.parameters(False))
    devices = {tensor.device for tensor in (*inputs, *parameters) if not tensor.is_meta}
    markers = [torch.empty(0, device=device) for device in devices]
    # A reentrant checkpoint would finish a backward pass, and so DDP's average, for each chunk.
    result = checkpoint(run_or_replay, *markers, *inputs, use_reentrant=False)
    if failures:
        raise failures.pop()
    return result


@contextlib.contextmanager
def _noting_changes(modules: Sequence[nn.Module]) -> Iterator[_Buffers]:
    """Fill a dict with the former values of the buffers that change in the block."""
    before = [
        (module, name, buffer, _count_writes(buffer), buffer.detach().clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
        if not (nn.parameter.is_lazy(buffer) or buffer.is_inference())
    ]
    changed: _Buffers = {}
    yield changed
    for module, name, buffer, version, value in before:
        # The normalisation kernels write their statistics without counting a version.
        tracks = module.training and getattr(module, "track_running_stats", False)
        if tracks or getattr(module, name) is not buffer or _count_writes(buffer) != version:
            changed[module, name] = value


@contextlib.contextmanager
def _swapped_in(buffers: _Buffers) -> Iterator[None]:
    current = {place: getattr(*place) for place in buffers}
    try:
        for place, value in buffers.items():
            setattr(*place, value.clone())  # a graph that is retained replays again
        yield
    finally:
        for place, value in current.items():
            setattr(*place, value)


@contextlib.contextmanager
def _in_modes(modes: _Modes) -> Iterator[None]:
    switched = [module for module, training in modes.items() if module.training != training]
    try:
        for module in switched:
            module.training = modes[module]
        yield
    finally:
        for module in switched:
            module.training = not modes[module]


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    current = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(current)


@contextlib.contextmanager
def _uncached_casts() -> Iterator[None]:
    """If chunks shared autocast's copy of a weight, their gradients would add up in its dtype."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _count_writes(tensor: Tensor) -> int:
    """Unlike a comparison of values, this finds a change without a wait for the device."""
    return tensor._version
