"""The names of the gather snippets that people paste, over this package's exact gathers.

Delete the snippet and import its name from here. Every rank must call each gather, with any number
of rows. All of these work with no process group too.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import (
    LOCAL,
    get_context,
    get_world_context,
    place_in_world,
    world_device,
)
from lightning_gather._errors import shorten
from lightning_gather._torch_internals import never_compiled
from lightning_gather.collectives import GatherLayer, Rows, all_gather

__all__ = [
    "GatherLayer",
    "all_gather_multigpu",
    "all_gather_op",
    "barrier",
    "dist_gather",
    "dist_gather_nograd",
    "evenly_divisible_all_gather",
    "gather_tensors",
    "gather_tensors_batch",
    "get_dist_device",
    "get_rank",
    "get_world_size",
    "is_main",
    "varsize_gather_nograd",
]


def get_rank() -> int:
    """This process's global rank, or 0."""
    return place_in_world()[0]


def get_world_size() -> int:
    """The number of ranks in the world, or 1."""
    return place_in_world()[1]


def is_main() -> bool:
    """Whether this is global rank 0."""
    return get_rank() == 0


@never_compiled
def barrier() -> None:
    """Wait until every rank of the world has called this."""
    get_world_context().handshake("barrier")


@never_compiled
def get_dist_device() -> torch.device | None:
    """The current CUDA device under NCCL, the CPU under gloo, and else None."""
    return world_device()


def dist_gather(x: Tensor) -> Tensor:
    """The rows of all ranks, with a gradient that is summed over ranks."""
    return all_gather(x)


def dist_gather_nograd(x: Tensor) -> Tensor:
    """The rows of all ranks, detached."""
    with torch.no_grad():
        return all_gather(x)


def varsize_gather_nograd(x: Tensor) -> Tensor:
    """The same as ``dist_gather_nograd``, since every gather here takes uneven ranks."""
    return dist_gather_nograd(x)


@never_compiled
def all_gather_op(single_node_output: Tensor, verbose: bool = False) -> Tensor:
    """The rows of all ranks, detached. ``verbose`` prints a line if there is no process group."""
    if verbose and get_context() is LOCAL:
        print("all_gather_op: there is no process group, so the result holds this process's data.")
    return dist_gather_nograd(single_node_output)


@never_compiled
def evenly_divisible_all_gather(data: Tensor, concat: bool = True) -> Any:
    """The rows of all ranks, detached, joined or as a list. One process gets ``data`` itself."""
    comm = get_context()
    with comm.preparing("evenly_divisible_all_gather"):
        if not isinstance(data, Tensor):
            raise ValueError(f"data must be a Tensor, but got a {type(data).__name__}.")
    with torch.no_grad():
        return data if comm.size == 1 else all_gather(data, concat=concat)


@never_compiled
def gather_tensors(input_array: ArrayLike) -> list[NDArray[Any]]:
    """Each rank's numpy array, of any shapes, with the dtype kept."""
    comm, call = get_context(), "gather_tensors"
    with comm.preparing(call):
        array = np.asarray(input_array)
    return comm.all_gather(call, array, concat=False, root="input_array")


@never_compiled
def gather_tensors_batch(
    input_array: ArrayLike, part_size: int = 100, ret_rank: int = -1
) -> list[NDArray[Any]] | None:
    """As ``gather_tensors``, with about ``part_size`` rows of each rank under way at a time.

    With a ``ret_rank`` of 0 or more, the other ranks get None.
    """
    comm, call = get_context(), f"gather_tensors_batch(ret_rank={ret_rank})"
    with comm.preparing(call):
        if not (isinstance(part_size, Integral) and part_size > 0):
            raise ValueError(f"part_size must be a positive int, but got {part_size!r}.")
        if ret_rank >= 0 and ret_rank not in comm.ranks:
            raise ValueError(f"ret_rank must be -1 or the rank of a process, but got {ret_rank}.")
        array = np.asarray(input_array)
    # The widest rows set the pace, or a rank with narrow ones would slow down all.
    part_bytes = max(comm.handshake(call, np.atleast_1d(array)[:part_size].nbytes))
    options = {
        "concat": False,
        "chunk_bytes": part_bytes * comm.size or None,
        "root": "input_array",
    }
    if ret_rank >= 0:
        return comm.gather(call, array, dst=ret_rank, **options)
    return comm.all_gather(call, array, **options)


class _Finished:
    """The handle of a gather that has already ended."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


@never_compiled
def all_gather_multigpu(
    output_tensor_lists: Sequence[Sequence[Tensor]],
    input_tensor_list: Sequence[Tensor],
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> _Finished | None:
    """Copy every process's tensors, by rank and then by device, into each of the output lists.

    The work is done on return. With ``async_op=True`` the result is a handle with ``wait()``.
    """
    comm, call = get_context(group), "all_gather_multigpu"
    with comm.preparing(call):
        if not _is_list_of(Tensor, input_tensor_list):
            raise TypeError("input_tensor_list must be a list of tensors, one for each device.")
        if not _is_list_of(Sequence, output_tensor_lists):
            raise TypeError("output_tensor_lists must be a list of lists, one for each device.")
    gathered = comm.all_gather(call, Rows(input_tensor_list), root="input_tensor_list")
    with comm.raise_together(f"{call}(outputs)"):
        _check_outputs(output_tensor_lists, gathered)
    with torch.no_grad():
        for outputs in output_tensor_lists:
            for output, tensor in zip(outputs, gathered, strict=True):
                output.copy_(tensor)
    return _Finished() if async_op else None


def _is_list_of(kind: type, items: Any) -> bool:
    return isinstance(items, Sequence) and all(isinstance(item, kind) for item in items)


def _check_outputs(output_lists: Sequence[Sequence[Tensor]], gathered: Rows) -> None:
    def formats(items: Sequence[Any]) -> list[str]:
        return [
            f"{item.dtype} {tuple(item.shape)}" if isinstance(item, Tensor) else type(item).__name__
            for item in items
        ]

    for index, outputs in enumerate(output_lists):
        if formats(outputs) != formats(gathered):
            raise ValueError(
                f"output_tensor_lists[{index}] must be a list of {len(gathered)} tensors, "
                f"{shorten(formats(gathered))}, but got {shorten(formats(outputs))}."
            )
