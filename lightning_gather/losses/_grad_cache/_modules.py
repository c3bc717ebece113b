"""Finds the modules that an encoder uses: by a search before it runs, and by a hook as it runs."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lightning_gather._torch_internals import global_forward_pre_hook, is_sharded

Listener = Callable[[nn.Module, Sequence[Any]], None]  # gets the positional arguments too
_SEARCH_DEPTH = 3
_SAMPLED_ITEMS = 16


def find_modules(encoder: Any, chunk_modules: Any) -> list[nn.Module]:
    """``chunk_modules`` and their submodules, or else those that ``encoder`` is seen to hold."""
    if chunk_modules is None:
        return _search(encoder, _SEARCH_DEPTH)
    is_collection = isinstance(chunk_modules, Iterable) and not isinstance(chunk_modules, nn.Module)
    named = list(chunk_modules) if is_collection else [chunk_modules]
    for module in named:
        if not isinstance(module, nn.Module):
            raise TypeError(f"chunk_modules must hold modules, but got a {type(module).__name__}.")
    return _search_all([*named, encoder] if isinstance(encoder, nn.Module) else named, 0)


def communicates(module: nn.Module) -> bool:
    """Whether each forward pass of ``module`` itself needs the other ranks."""
    joins_ranks = isinstance(module, nn.SyncBatchNorm) or _leaves_out_stand_ins(module)
    return (joins_ranks and module.training) or communicates_in_evaluation(module)


def communicates_in_evaluation(module: nn.Module) -> bool:
    if is_sharded(module):
        return True
    # DeepSpeed's ZeRO-3 gives a `ds_id` to the parameters that it shards.
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters(recurse=False))


def takes_fillers(module: nn.Module) -> bool:
    """Whether a repeated row leaves no trace in ``module`` itself. If not, chunks stay empty."""
    keeps_statistics = module.training and hasattr(module, "track_running_stats")
    return not keeps_statistics or _leaves_out_stand_ins(module)


def _leaves_out_stand_ins(module: nn.Module) -> bool:
    """The strategy sets this mark on the layers that it joins over the ranks."""
    return bool(getattr(module, "_joins_ranks", False))


def _search(value: Any, depth: int) -> list[nn.Module]:
    if isinstance(value, nn.Module):
        return list(value.modules())
    if not depth:
        return []
    held: Iterable[Any] = []
    if inspect.ismethod(value):
        held = [value.__self__, value.__func__]
    elif isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        held = _variables_of(value)
    elif isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        # A sample tells a list of towers from a data set, which would take long to search.
        if _search_all(itertools.islice(items, _SAMPLED_ITEMS), depth - 1):
            held = items
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        held = list(getattr(value, "__dict__", {}).values())
    return _search_all(held, depth - 1)


def _search_all(values: Iterable[Any], depth: int) -> list[nn.Module]:
    return list(dict.fromkeys(module for value in values for module in _search(value, depth)))


def _variables_of(function: Any) -> Iterator[Any]:
    yield from map(function.__globals__.get, function.__code__.co_names)
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


class _Listeners(threading.local):
    def __init__(self) -> None:
        self.active: list[Listener] = []


_listeners = _Listeners()


@contextlib.contextmanager
def before_each_module(listener: Listener) -> Iterator[None]:
    """Hand ``listener`` every module that this thread calls outside of compiled code."""
    _listeners.active.append(listener)
    try:
        with global_forward_pre_hook(_notify):
            yield
    finally:
        _listeners.active.pop()


def _notify(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _listeners.active:
            listener(module, args)
