"""The entry point: it splits the inputs, runs the encoder on each chunk and joins the outputs."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lightning_gather._comm import LOCAL, get_context
from lightning_gather._torch_internals import never_compiled
from lightning_gather._tree import map_tensors
from lightning_gather.losses._grad_cache._inputs import (
    chunk_sizes,
    count_rows,
    find_mask,
    split_by_length,
    split_rows,
)
from lightning_gather.losses._grad_cache._modules import communicates, find_modules
from lightning_gather.losses._grad_cache._outputs import join_outputs
from lightning_gather.losses._grad_cache._replay import run_with_replay

Output = TypeVar("Output")
_CALL = "chunked_forward"
_LONG_ROW = 1024  # a lone row of more tokens is more likely a packed batch than one text


@never_compiled
def chunked_forward(
    encoder: Callable[..., Output],
    /,
    *args: Any,
    chunk_size: int,
    chunk_group: ProcessGroup | None = None,
    chunk_mask: str | None = None,
    chunk_modules: nn.Module | Iterable[nn.Module] | None = None,
    chunk_pad_value: float | None = None,
    **kwargs: Any,
) -> Output:
    """``encoder(*args, **kwargs)``, with the activations of only one chunk alive at a time.

    Each chunk runs again in the backward pass, with the same dropout, and without a second update
    of BatchNorm's statistics. There is still one backward pass, so DDP, clipping, accumulation and
    gradient scaling work as they do without chunks.

    Args:
        encoder: A module, method or function that treats each row on its own. It returns a tensor
            or any nesting of tensors, which are joined along dim 0.
        args, kwargs: Any nesting of containers. Each tensor whose dim 0 matches the first tensor's
            is split, and the rest passes whole. Keywords that start with ``chunk_`` are reserved.
        chunk_size: The most rows in a chunk.
        chunk_group: Ranks that must make the same number of chunks, because the encoder
            communicates. All of them must then call this. For FSDP, ZeRO-3 and SyncBatchNorm, the
            default is the strategy's group, or else the world.
        chunk_mask: The name of the ``(rows, length)`` padding mask among the inputs, which is 0 for
            padding. Rows of like length then share a chunk, and each chunk loses the padding at
            both ends. The output keeps the input's order.
        chunk_modules: The module or modules that the encoder uses. Only sharded or compiled ones
            that are not the encoder, its object or its variables need to be named.
        chunk_pad_value: With ``chunk_mask``, outputs for each token come back in the shape
            ``(rows, length, ...)``, with this value wherever the mask is 0.

    Examples:
        >>> encoder, batch = nn.Linear(8, 2), torch.randn(100, 8)
        >>> chunked_forward(encoder, batch, chunk_size=16).shape
        torch.Size([100, 2])
    """
    modules = find_modules(encoder, chunk_modules)
    must_agree = chunk_group is not None or any(map(communicates, modules))
    comm = get_context(chunk_group) if must_agree else LOCAL
    with comm.preparing(_CALL):
        _check_arguments(encoder, chunk_size, kwargs)
        _check_pad_value(chunk_pad_value, chunk_mask)
        tensors = _tensors_in((args, kwargs))
        mask = None if chunk_mask is None else find_mask(chunk_mask, encoder, args, kwargs)
        rows = count_rows(tensors if mask is None else [mask])
    count = max(1, math.ceil(rows / chunk_size))
    if must_agree:
        count = max(comm.handshake(_CALL, count))
    sizes = chunk_sizes(rows, chunk_size, count)
    chunks = split_rows(tensors, sizes) if mask is None else split_by_length(tensors, sizes, mask)
    # A copy, since the caller may change its containers before the replay.
    arguments = map_tensors(lambda tensor: tensor, (args, kwargs))

    def encode(chunk: Sequence[Tensor]) -> Any:
        # New containers for each run, since some encoders write into the dict that they are given.
        remaining = iter(chunk)
        own_args, own_kwargs = map_tensors(lambda _: next(remaining), arguments)
        # A view, such as a first token, would keep the whole activation that it is part of.
        return map_tensors(torch.clone, encoder(*own_args, **own_kwargs))

    if not torch.is_grad_enabled():
        return join_outputs(list(map(encode, chunks.tensors)), chunks, chunk_pad_value)
    outputs, unforeseen = run_with_replay(encode, chunks.tensors, modules)
    if not must_agree and any(map(communicates, unforeseen)) and get_context().size > 1:
        warnings.warn(
            "chunked_forward's encoder calls a module that communicates, which was not found in "
            "time for the ranks to agree on the number of chunks. They will hang if their numbers "
            "differ. Name it in chunk_modules.",
            stacklevel=2,
        )
    if rows == 1 and mask is None and _looks_packed(tensors, _tensors_in(outputs[0]), chunk_size):
        warnings.warn(
            "chunked_forward split nothing, so it saves no memory: it splits along dim 0, and its "
            "first input has one row. If that row holds packed sequences, pass them padded to "
            "(rows, length), with chunk_mask.",
            stacklevel=2,
        )
    return join_outputs(outputs, chunks, chunk_pad_value)


def _check_arguments(encoder: Any, chunk_size: Any, kwargs: dict[str, Any]) -> None:
    if not callable(encoder):
        raise TypeError(f"encoder must be callable, but got a {type(encoder).__name__}.")
    if not (isinstance(chunk_size, Integral) and int(chunk_size) > 0):
        raise ValueError(f"chunk_size must be a positive int, but got {chunk_size!r}.")
    if reserved := [name for name in kwargs if name.startswith("chunk_")]:
        raise TypeError(
            f"chunked_forward has no option {reserved[0]}, and keywords that start with chunk_ do "
            "not reach the encoder. Bind it to the encoder with functools.partial."
        )


def _check_pad_value(pad_value: Any, mask_name: str | None) -> None:
    if pad_value is not None and not isinstance(pad_value, Real):
        raise TypeError(f"chunk_pad_value must be a number, but got a {type(pad_value).__name__}.")
    if pad_value is not None and mask_name is None:
        raise ValueError("chunk_pad_value needs chunk_mask, which says where the padding is.")


def _tensors_in(data: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, data)
    return tensors


def _looks_packed(inputs: Sequence[Tensor], outputs: Sequence[Tensor], chunk_size: int) -> bool:
    """Tell a ``(1, total, ...)`` input from a last batch that has one sample."""
    first = next(tensor for tensor in inputs if tensor.ndim)
    if first.ndim < 2 or (total := first.shape[1]) <= chunk_size:
        return False
    if outputs and all(output.shape[:1] != (1,) for output in outputs):  # a row for each sequence
        return True
    is_per_token = any(output.ndim > 2 and output.shape[1] == total for output in outputs)
    return not first.is_floating_point() and first.ndim == 2 and (is_per_token or total > _LONG_ROW)
