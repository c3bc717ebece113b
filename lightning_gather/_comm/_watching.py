"""Tells a callback of each collective before it starts, whoever makes it.

A ``TorchDispatchMode`` could do so too, but it slows every operator down and turns the compiler
off. Here only the ``c10d`` operators get one more kernel, and only while someone watches.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

# The operators whose tensors must be of one size on all ranks, and the argument that shows it.
_SIZED_BY = {
    "allgather_": 0,
    "_allgather_base_": 1,
    "allreduce_": 0,
    "reduce_": 0,
    "gather_": 1,
    "reduce_scatter_": 1,
    "_reduce_scatter_base_": 1,
    "broadcast_": 0,
    "scatter_": 0,
}


class DirectCall(NamedTuple):
    """A collective of torch that was not made through this package."""

    name: str
    group: ProcessGroup
    sizes: list[int] | None  # elements in each tensor, where they must be alike on all ranks
    rows: int | None  # of the tensor that this rank gives to a gather


@dataclass
class _Watch:
    callback: Callable[[DirectCall | None], None]
    thread: int
    depth: int = 0  # of the calls that are running, whose own collectives are not reported


watches: list[_Watch] = []


@contextlib.contextmanager
def watch_collectives(callback: Callable[[DirectCall | None], None]) -> Iterator[None]:
    """Run ``callback`` before each collective of this thread, with None for this package's own.

    The callback may communicate.
    """
    library = torch.library.Library("c10d", "IMPL")
    for name, kernel in () if watches else _kernels().items():
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    watches.append(_Watch(callback, threading.get_ident()))
    try:
        yield
    finally:
        watches.pop()
        library._destroy()


class reported:
    """Around a collective: tell the watcher, but not of the collectives that it is made of."""

    _watch: _Watch | None = None

    def __init__(self, call: DirectCall | None = None) -> None:
        self._call = call

    def __enter__(self) -> None:
        if watches and (watch := watches[-1]).thread == threading.get_ident():
            watch.depth += 1
            try:
                if watch.depth == 1:
                    watch.callback(self._call)
            except BaseException:
                watch.depth -= 1
                raise
            self._watch = watch

    def __exit__(self, *error: object) -> None:
        if self._watch is not None:
            self._watch.depth -= 1


@functools.cache
def _kernels() -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and "." not in name:
            operator = getattr(torch.ops.c10d, name).default
            arguments = [argument.name for argument in operator._schema.arguments]
            if "process_group" in arguments:
                group_at = arguments.index("process_group")
                kernels[name] = functools.partial(_report_and_run, name, operator, group_at)
    return kernels


def _report_and_run(name: str, operator: Any, group_at: int, keys: Any, *args: Any) -> Any:
    sizes = _sizes(args[_SIZED_BY[name]]) if name in _SIZED_BY else None
    group = ProcessGroup.unbox(args[group_at])
    given = args[1] if "gather" in name and name in _SIZED_BY else None
    given = given[0] if isinstance(given, list | tuple) and given else given
    rows = len(given) if isinstance(given, Tensor) and given.ndim else None
    with reported(DirectCall(name.strip("_").removesuffix("_base"), group, sizes, rows)):
        return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args)


def _sizes(tensors: Any) -> list[int]:
    if isinstance(tensors, Tensor):
        return [tensors.numel()]
    return [size for each in tensors for size in _sizes(each)]
