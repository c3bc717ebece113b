"""From torch's process groups to contexts, and which context is the default."""

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from lightning_gather._comm._channels import Channel
from lightning_gather._comm._context import CommContext
from lightning_gather._torch_internals import free_without_the_gil, group_by_name


class _Description(NamedTuple):
    rank: int
    ranks: tuple[int, ...]
    backends: dict[str, str]  # by device type
    native: list[str]  # the accelerators whose tensors it carries itself


class _Default(NamedTuple):
    world: ProcessGroup | None
    comm: CommContext


LOCAL = CommContext()  # that of a process with no process group
_CPU = torch.device("cpu")
# Not whole contexts, which would keep a destroyed group alive.
_descriptions: weakref.WeakKeyDictionary[ProcessGroup, _Description] = weakref.WeakKeyDictionary()
_defaults: list[_Default] = []  # the innermost `use_context` is last
# A gloo group's destructor waits for its threads, which a forked DataLoader worker does not have.
# So the worker's garbage collector must not free a group that a finished fit has left in a cycle.
_inherited: list[ProcessGroup] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_descriptions))
# After a collective, gloo's thread needs the GIL to free its tensors. If it gets the GIL only once
# Python is finalizing, the process aborts, so that a job whose work is done counts as failed.
atexit.register(time.sleep, 0.02)


def get_context(group: ProcessGroup | None = None) -> CommContext:
    """The context of ``group``; by default that of ``use_context``, or else of the world."""
    world = _world()
    while _defaults and _defaults[-1].world is not world:
        _defaults.pop()  # Fabric never tears a strategy down
    if group is None:
        if _defaults:
            return _defaults[-1].comm
        if world is None:
            return LOCAL
        group = world
    elif not isinstance(group, ProcessGroup):
        raise _not_a_group(group)
    for _, comm in reversed(_defaults):
        if comm.group is group:
            return comm
    return _connect(group, group, group.bound_device_id)


def get_world_context() -> CommContext:
    """The context of all ranks, even where the default is that of the data-parallel ones."""
    return get_context(_world())


@contextlib.contextmanager
def use_context(comm: CommContext) -> Iterator[CommContext]:
    """Make ``comm`` the default. Uses nest, and may end in any order."""
    entry = _Default(_world(), comm)
    _defaults.append(entry)
    try:
        yield comm
    finally:
        _defaults[:] = [each for each in _defaults if each is not entry]


@contextlib.contextmanager
def make_context(
    group: ProcessGroup | None,
    device: torch.device,
    timeout: timedelta | None,
    peer_sets: list[list[int]] | None = None,
    side_group: bool = True,
) -> Iterator[CommContext]:
    """A context for ``group``, with a gloo group beside it for headers and CPU data.

    Every rank of the world must enter this. Where ``group`` is not the world, ``peer_sets`` lists
    the ranks of every group like it. The gloo group lives as long as the block.
    """
    world = _world()
    group = world if group is None else group
    assert group is not None
    host_group = _new_side_group(timeout, peer_sets) if side_group else group
    try:
        yield _connect(host_group, group, device)
    finally:
        if side_group and _world() is world:  # or else it went with its world
            dist.destroy_process_group(host_group)


def can_communicate() -> bool:
    """Whether torch was built with what ``join_world`` needs."""
    return dist.is_available() and dist.is_gloo_available()


def join_world(store: str, rank: int, size: int, timeout: timedelta) -> None:
    """Make the default process group, with gloo. ``store`` is the URL at which the ranks meet."""
    dist.init_process_group("gloo", store, timeout, size, rank)


def name_group(group: ProcessGroup | None) -> str:
    """A name for ``get_named_context``, since an operator cannot take a group."""
    if isinstance(group, int):  # what `new_group` gives the ranks that it leaves out
        raise _not_a_group(group)
    return "" if group is None else group.group_name


def get_named_context(group_name: str) -> CommContext:
    return get_context(group_by_name(group_name) if group_name else None)


def count_ranks(group: ProcessGroup | None) -> int:
    """``get_context(group).size``, in terms that the compiler can trace."""
    if not torch.compiler.is_compiling():
        return get_context(group).size
    if group is not None:
        return group.size()
    world_size = place_in_world()[1]
    return _defaults[-1].comm.size if _defaults and world_size > 1 else world_size


def place_in_world() -> tuple[int, int]:
    """The rank and size of ``get_world_context()``, in terms that the compiler can trace."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def world_device() -> torch.device | None:
    """The device whose tensors torch's own collectives take in the default group."""
    if (world := _world()) is None:
        return None
    backends = _describe(world).backends.values()
    if "nccl" in backends and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return _CPU if "gloo" in backends else None


def _new_side_group(timeout: timedelta | None, peer_sets: list[list[int]] | None) -> Any:
    try:
        if peer_sets is None:
            group: Any = dist.new_group(backend="gloo", timeout=timeout)
        else:
            group = dist.new_subgroups_by_enumeration(peer_sets, timeout, "gloo")[0]
        free_without_the_gil(group)
        # Or a quick rank may destroy the group while a slow one is still connecting to it.
        group.allreduce([torch.zeros(1, device=_CPU)]).wait()
        return group
    except (RuntimeError, OSError) as error:
        raise RuntimeError(
            "The gloo group that carries headers and CPU data beside the strategy's own group "
            "could not be made. Set GLOO_SOCKET_IFNAME to an interface on which the nodes reach "
            "each other (gloo ignores NCCL_SOCKET_IFNAME), raise the limit of open files "
            "(ulimit -n) well above the number of ranks, or pass side_group=False to the "
            f"strategy. gloo said: {error}"
        ) from error


def _connect(
    host_group: ProcessGroup, device_group: ProcessGroup, own_device: torch.device | None
) -> CommContext:
    rank, ranks, backends, native = _describe(device_group)
    host = accelerator = None
    of_host = backends if host_group is device_group else _describe(host_group).backends
    if backend := of_host.get("cpu"):
        host = Channel(host_group, _CPU, rank, ranks, pairwise=backend == "gloo")
    if native:
        if own_device is None or own_device.type not in native or own_device.index is None:
            own_device = _current_device(native[0])
        accelerator = Channel(device_group, own_device, rank, ranks, pairwise=False)
    return CommContext(rank, ranks, host, accelerator, device_group)


def _current_device(device_type: str) -> torch.device:
    """With its index, or no tensor would count as being on it already."""
    module = torch.get_device_module(device_type)
    index: Any = module.current_device() if module.is_available() else None
    return torch.device(device_type, index)


def _world() -> ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() else None


def _not_a_group(given: object) -> ValueError:
    return ValueError(
        f"group must be a process group that this rank belongs to, but got {given!r}."
    )


def _describe(group: ProcessGroup) -> _Description:
    if (known := _descriptions.get(group)) is None:
        # `get_backend` only echoes how the group was asked for.
        entries = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
        backends = {device_type: backend for device_type, _, backend in entries}
        ranks = tuple(dist.get_process_group_ranks(group))
        # gloo lists CUDA too, but only by copying through the host.
        native = [kind for kind, backend in backends.items() if backend != backends.get("cpu")]
        known = _descriptions[group] = _Description(group.rank(), ranks, backends, native)
    return known
