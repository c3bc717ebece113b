"""Copies a step's outputs to the host, with one wait for the device however many there are."""

import copy
from typing import Any

import torch
from torch import Tensor

from lightning_gather._tree import PLAIN_TYPES, check_dense, fuse, is_plain_array, pack, tree_map

ROOT = "outputs"  # what errors call a step's outputs


def copy_to_host(outputs: Any, allow_pickle: bool) -> Any:
    """A detached copy, even of what is on the host: the next step may write to the same memory.

    Raises ``TypeError`` or ``ValueError``, with its path, for a value that cannot be gathered.
    """
    if type(outputs) is dict and all(map(_is_ready, outputs.values())):
        return {key: tensor.clone() for key, tensor in outputs.items()}
    if _is_ready(outputs):
        return outputs.clone()
    leaves = _Leaves()
    copied = tree_map(leaves.copy, outputs, ROOT)
    if leaves.has_unusual:
        pack(copied, ROOT, allow_pickle)
        copied = tree_map(_copy_object, copied, ROOT)
    if not leaves.on_device:
        return copied
    fetched = _fetch(list(leaves.on_device.values()))
    return tree_map(lambda leaf: fetched.get(id(leaf), leaf), copied, ROOT)


def _is_ready(value: Any) -> bool:
    """The usual output, which needs no general walk."""
    is_dense = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return is_dense and value.is_cpu and not (value.requires_grad or value.is_quantized)


class _Leaves:
    """Copies the leaves that are on the host, and notes the others."""

    def __init__(self) -> None:
        self.on_device: dict[int, Tensor] = {}
        self.has_unusual = False  # which only the packer can accept or refuse

    def copy(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            try:
                check_dense(leaf)
            except ValueError:
                self.has_unusual = True
                return leaf
            if leaf.is_cpu:
                return leaf.detach().as_subclass(Tensor).clone()
            return self.on_device.setdefault(id(leaf), leaf)
        if isinstance(leaf, list) or (is_plain_array(leaf) and not leaf.dtype.hasobject):
            return leaf.copy()
        self.has_unusual |= not isinstance(leaf, (tuple, *PLAIN_TYPES))
        return leaf


def _copy_object(leaf: Any) -> Any:
    is_copied = is_plain_array(leaf) and not leaf.dtype.hasobject
    return leaf if is_copied or isinstance(leaf, Tensor | list) else copy.deepcopy(leaf)


def _fetch(tensors: list[Tensor]) -> dict[int, Tensor]:
    """Each tensor's copy, by the tensor's ``id``. Their bytes leave the device as one buffer."""
    tensors.sort(key=lambda tensor: -tensor.itemsize)  # so that each starts at a multiple of it
    plain = [tensor.detach().as_subclass(Tensor) for tensor in tensors]
    buffer = fuse(plain, plain[0].device).cpu()
    pieces = buffer.split_with_sizes([tensor.nbytes for tensor in plain])
    return {
        id(tensor): piece.view(tensor.dtype).view(tensor.shape)
        if len(piece)
        else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for tensor, piece in zip(tensors, pieces, strict=True)
    }
