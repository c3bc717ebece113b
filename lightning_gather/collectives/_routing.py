"""Which process group and which device carry which data."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from lightning_gather.collectives._internals import group_by_name


@dataclass(frozen=True, eq=False)
class Channel:
    """A process group, and the device that its buffers live on."""

    group: ProcessGroup
    device: torch.device
    rank: int  # within the group
    ranks: tuple[int, ...]  # the members' global ranks
    # The one choice of algorithm. gloo is fastest with messages between pairs of ranks; other
    # backends get collectives over one fused buffer.
    pairwise: bool


@dataclass(frozen=True)
class Route:
    """The ranks of a call and the channels among them. One rank needs no channel."""

    rank: int = 0
    ranks: tuple[int, ...] = (0,)
    host: Channel | None = None
    accelerator: Channel | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def header_channel(self) -> Channel:
        """Where each call begins, whatever its data."""
        return self.channel_for("cpu")

    def channel_for(self, device_type: str) -> Channel:
        """Data is staged through the channel's device when it has no channel of its own."""
        if self.accelerator is not None and self.accelerator.device.type == device_type:
            return self.accelerator
        channel = self.host or self.accelerator
        assert channel is not None
        return channel

    def device_for(self, device_type: str) -> torch.device:
        """This rank's own device of a type."""
        if self.accelerator is not None and self.accelerator.device.type == device_type:
            return self.accelerator.device
        return torch.device(device_type)


class _Description(NamedTuple):
    rank: int
    ranks: tuple[int, ...]
    backends: dict[str, str]  # by device type


class _Installed(NamedTuple):
    world: ProcessGroup | None
    group: ProcessGroup
    route: Route


ALONE = Route()
_CPU = torch.device("cpu")
# Not whole routes, which would keep a destroyed group alive.
_descriptions: weakref.WeakKeyDictionary[ProcessGroup, _Description] = weakref.WeakKeyDictionary()
_installed: _Installed | None = None


def find_route(group: ProcessGroup | None = None) -> Route:
    """The route of ``group``; by default the installed route, or else that of the world."""
    global _installed
    if _installed is not None and _installed.world is not dist.group.WORLD:
        _installed = None  # Fabric never tears a strategy down
    if group is None and not _has_world():
        return ALONE
    if _installed is not None and (group is None or group is _installed.group):
        return _installed.route
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise _not_a_group(group)
    return _make_route(group, group, group.bound_device_id)


def name_group(group: ProcessGroup | None) -> str:
    """A name for ``find_named_route``, since an operator cannot take a group."""
    if isinstance(group, int):  # what `new_group` gives the ranks that it leaves out
        raise _not_a_group(group)
    return "" if group is None else group.group_name


def find_named_route(group_name: str) -> Route:
    return find_route(group_by_name(group_name) if group_name else None)


def count_ranks(group: ProcessGroup | None) -> int:
    """``find_route(group).size``, in terms that the compiler can trace."""
    if not torch.compiler.is_compiling():
        return find_route(group).size
    if group is not None:
        return group.size()
    world_size = place_in_world()[1]
    return world_size if _installed is None or world_size == 1 else _installed.route.size


def world_route() -> Route:
    """The route among all ranks, even where the default is among the data-parallel ones."""
    return find_route(dist.group.WORLD if dist.is_available() else None)


def place_in_world() -> tuple[int, int]:
    """The rank and size of ``world_route()``, in terms that the compiler can trace."""
    if not _has_world():
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def world_device() -> torch.device | None:
    """The device whose tensors torch's own collectives take in the default group."""
    if not _has_world():
        return None
    backends = _describe(dist.group.WORLD).backends.values()  # type: ignore[arg-type]
    if "nccl" in backends and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if "gloo" in backends else None


def install_route(
    group: ProcessGroup | None,
    device: torch.device,
    timeout: timedelta | None,
    peer_sets: list[list[int]] | None = None,
) -> Callable[[], None]:
    """Make ``group`` the default, with a new gloo group beside it for headers and CPU data.

    Every rank of the world must call this. Where ``group`` is not the world, ``peer_sets`` lists
    the ranks of every group like it. The returned function undoes it all.
    """
    global _installed
    group = dist.group.WORLD if group is None else group
    assert group is not None
    side_group: Any
    if peer_sets is None:
        side_group = dist.new_group(backend="gloo", timeout=timeout)
    else:
        side_group, _ = dist.new_subgroups_by_enumeration(peer_sets, timeout, "gloo")
    world = dist.group.WORLD
    _installed = _Installed(world, group, _make_route(side_group, group, device))

    def uninstall() -> None:
        global _installed
        _installed = None
        if dist.group.WORLD is world:  # or else the side group went with its world
            dist.destroy_process_group(side_group)

    return uninstall


def _make_route(
    host_group: ProcessGroup, device_group: ProcessGroup, own_device: torch.device | None
) -> Route:
    rank, ranks, backends = _describe(device_group)
    host = accelerator = None
    if backend := _describe(host_group).backends.get("cpu"):
        host = Channel(host_group, _CPU, rank, ranks, pairwise=backend == "gloo")
    # gloo lists CUDA too, but only by copying through the host.
    native = [kind for kind, backend in backends.items() if backend != backends.get("cpu")]
    if native:
        is_own = own_device is not None and own_device.type in native
        device = own_device if own_device is not None and is_own else torch.device(native[0])
        accelerator = Channel(device_group, device, rank, ranks, pairwise=False)
    return Route(rank, ranks, host, accelerator)


def _has_world() -> bool:
    return dist.is_available() and dist.is_initialized()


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
        known = _descriptions[group] = _Description(group.rank(), ranks, backends)
    return known
