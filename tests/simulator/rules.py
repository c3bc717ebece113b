"""Where CUDA refuses an operator's arguments, and where it makes the host wait."""

import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tests.simulator.memory import NAME, is_sim
from tests.simulator.transfers import wait

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "addmv", "mv", "dot"}
_INDEXING = {"index", "_index_put_impl_"}
# Beside the pointwise operators, these take a CPU tensor with no dimensions as a number.
_TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_", "floor_divide"}
# The host needs a value, or the size of the result depends on one.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}


def check(name, args, kwargs, written):
    operands = args, kwargs
    if name in _INDEXING:
        _check_indices(name, args)
        operands = args[0], args[2:], kwargs
    for tensor in tree_leaves(operands):
        if isinstance(tensor, Tensor) and not is_sim(tensor):
            is_number = not tensor.ndim and _takes_cpu_scalars(name)
            if not is_number or any(tensor is each for each in written):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {NAME}:0 and {tensor.device}! (in {name})"
                )
    if name in PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise NotImplementedError(f'"{name}_{NAME}" not implemented for {args[0].dtype}')
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        wait("item" if name == "_local_scalar_dense" else name)


def _check_indices(name, args):
    """Indices may be on the CPU, but the indexed tensor decides the device."""
    if not is_sim(args[0]):
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    indices = [index for index in args[1] if index is not None]
    is_fill = name != "index" and len(indices) == 1 and args[2].is_cpu  # becomes masked_fill_
    for index in indices:
        if not is_sim(index):
            wait("to device", index.nbytes)
        elif index.dtype in (torch.bool, torch.uint8) and not is_fill:
            wait("mask")


@functools.cache
def _takes_cpu_scalars(name):
    packets = [getattr(torch.ops.aten, each, None) for each in {name, name.removesuffix("_")}]
    overloads = [getattr(p, each) for p in packets if p is not None for each in p.overloads()]
    return name in _TAKE_CPU_SCALARS or any(torch.Tag.pointwise in op.tags for op in overloads)
