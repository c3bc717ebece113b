"""Which process group and which device carry which data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

ReduceOp: TypeAlias = Literal["sum", "min", "max"]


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

    def stage(self, tensor: Tensor) -> Tensor:
        """``tensor`` on the channel's device. The host waits only for a copy that comes to it."""
        if tensor.device == self.device:
            return tensor
        # Pageable memory has been read when the call returns, but pinned memory is read later.
        return tensor.to(self.device, non_blocking=tensor.is_cpu and not tensor.is_pinned())


class PendingSum(NamedTuple):
    """A reduction that may still be under way on a channel."""

    work: Any  # torch's handle, or None
    result: Callable[[], Tensor]

    def wait(self) -> Tensor:
        """On an accelerator only the stream waits, not the host."""
        if self.work is not None:
            self.work.wait()
        return self.result()

    def then(self, change: Callable[[Tensor], Tensor]) -> "PendingSum":
        return PendingSum(self.work, lambda: change(self.result()))


@dataclass(frozen=True)
class Topology:
    """The ranks of a call and the channels among them. One rank needs no channel."""

    rank: int = 0  # within `ranks`
    ranks: tuple[int, ...] = (0,)  # global
    host: Channel | None = None
    accelerator: Channel | None = None
    group: ProcessGroup | None = None  # the one by which users name these ranks
    size: int = field(init=False, default=1)
    # Where each call begins, whatever its data.
    header_channel: Channel = field(init=False, default=None)  # type: ignore[assignment, arg-type]

    def __post_init__(self) -> None:
        """Not properties, which a small call would run dozens of times."""
        vars(self).update(size=len(self.ranks), header_channel=self.host or self.accelerator)

    def channel_for(self, device_type: str) -> Channel:
        """Data is staged through the channel's device when it has no channel of its own."""
        if self.accelerator is not None and self.accelerator.device.type == device_type:
            return self.accelerator
        return self.header_channel

    def device_for(self, device_type: str) -> torch.device:
        """This rank's own device of a type."""
        if self.accelerator is not None and self.accelerator.device.type == device_type:
            return self.accelerator.device
        return torch.device(device_type)
