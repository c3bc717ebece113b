"""A checksum that tells whether a run has the weights of an earlier one."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from lightning_gather._torch_internals import is_sharded
from lightning_gather._tree import PLAIN_TYPES, as_bytes

_COPIED_BYTES = 2**26


def weights_checksum(module: Module) -> tuple[int, bool]:
    """Of this rank's parameters and buffers, and whether those are shards."""
    is_zero_3 = any(hasattr(parameter, "ds_tensor") for parameter in module.parameters())
    has_shards = is_zero_3 or any(map(is_sharded, module.modules()))
    if has_shards:  # its state_dict may gather
        state = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    else:
        state = module.state_dict()
    checksum = 0
    for piece in _pieces(state):
        checksum = zlib.crc32(piece, checksum)
    return checksum, has_shards


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from _tensor_pieces(getattr(value, "ds_tensor", value))
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _pieces(each)
    elif isinstance(value, PLAIN_TYPES):
        yield ascii(value).encode()


def _tensor_pieces(tensor: Any) -> Iterator[Any]:
    if hasattr(tensor, "__tensor_flatten__"):  # a DTensor or a quantized weight around others
        yield from _pieces([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    elif not (is_lazy(tensor) or tensor.is_meta):
        tensor = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
        dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
        yield ascii((dense.dtype, dense.shape)).encode()
        for part in as_bytes(dense.as_subclass(Tensor)).split(_COPIED_BYTES):
            yield part.cpu().numpy().data
