"""The entry point: it splits the inputs, runs the encoder on each chunk and joins the outputs."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lightning_gather._comm import LOCAL, get_context
from lightning_gather._precision import full_precision
from lightning_gather._torch_internals import is_sharded, never_compiled
from lightning_gather._tree import (
    PLAIN_TYPES,
    child_paths,
    flatten_node,
    map_tensors,
    unflatten_node,
)
from lightning_gather.losses._grad_cache._replay import modules_behind, run_and_replay

Output = TypeVar("Output")


@never_compiled
def chunked_forward(
    encoder: Callable[..., Output],
    /,
    *args: Any,
    chunk_size: int,
    chunk_group: ProcessGroup | None = None,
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
            communicates. All of them must then call this. For FSDP and SyncBatchNorm, the default
            is the strategy's group, or else the world.

    Example:
        >>> encoder, batch = nn.Linear(8, 2), torch.randn(100, 8)
        >>> chunked_forward(encoder, batch, chunk_size=16).shape
        torch.Size([100, 2])
    """
    modules = modules_behind(encoder)
    tensors: list[Tensor] = []
    must_agree = chunk_group is not None or any(map(_communicates, modules))
    comm = get_context(chunk_group) if must_agree else LOCAL
    with comm.preparing("chunked_forward"):
        _check_arguments(encoder, chunk_size, kwargs)
        map_tensors(tensors.append, (args, kwargs))
        rows = _count_rows(tensors)
    count = max(1, math.ceil(rows / chunk_size))
    if must_agree:
        count = max(comm.handshake("chunked_forward", count))
    size = chunk_size if count == math.ceil(rows / chunk_size) else math.ceil(rows / count)
    sizes = [max(0, min(size, rows - index * size)) for index in range(count)]
    by_tensor = [x.split(sizes) if x.shape[:1] == (rows,) else [x] * count for x in tensors]
    # A copy, since the caller may change its containers before the replay.
    arguments = map_tensors(lambda tensor: tensor, (args, kwargs))

    def run(pieces: Sequence[Tensor]) -> Any:
        # New containers for each run, since some encoders write into the dict that they are given.
        remaining = iter(pieces)
        own_args, own_kwargs = map_tensors(lambda _: next(remaining), arguments)
        # A view, such as a first token, would keep the whole activation that it is part of.
        return map_tensors(torch.clone, encoder(*own_args, **own_kwargs))

    chunks = zip(*by_tensor, strict=True)
    if torch.is_grad_enabled():
        with _refusing_ddp(modules):
            outputs = [run_and_replay(functools.partial(run, x), x, modules) for x in chunks]
    else:
        outputs = list(map(run, chunks))
    with full_precision("cpu"):  # its autocast cannot join tensors of the other half dtype
        return _join(outputs, sizes, "output")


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


@contextlib.contextmanager
def _refusing_ddp(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Only a call counts, since a function may see a DDP wrapper that it does not use."""

    def refuse(*_: Any) -> None:
        raise TypeError(
            "encoder is wrapped in DistributedDataParallel, which expects one forward pass for "
            "each backward pass. Call chunked_forward inside the module that DDP wraps."
        )

    with contextlib.ExitStack() as hooks:
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield


def _communicates(module: nn.Module) -> bool:
    return is_sharded(module) or (isinstance(module, nn.SyncBatchNorm) and module.training)


def _count_rows(tensors: Sequence[Tensor]) -> int:
    for tensor in tensors:
        if tensor.ndim:
            return len(tensor)
    raise ValueError("chunked_forward needs a tensor with rows among the encoder's arguments.")


def _join(outputs: Sequence[Any], sizes: Sequence[int], path: str) -> Any:
    """The chunks' outputs as one. What has no rows must be the same in all, and counts once."""
    first, branches = outputs[0], [flatten_node(output) for output in outputs]
    if (branch := branches[0]) is not None:
        children = [other.children for other in branches if other and other.keys == branch.keys]
        if len(children) == len(outputs) and len(set(map(len, children))) == 1:
            parts = zip(zip(*children, strict=True), child_paths(path, branch), strict=True)
            return unflatten_node(branch, [_join(part, sizes, name) for part, name in parts])
    elif all(isinstance(output, Tensor) for output in outputs):
        shapes = [output.shape for output in outputs]
        if shapes == [(size, *first.shape[1:]) for size in sizes]:
            return torch.cat(list(outputs))
        if len(set(shapes)) == 1 and all(torch.allclose(x, first, 0, 0, True) for x in outputs):
            return first
    elif isinstance(first, PLAIN_TYPES) and all(output == first for output in outputs):
        return first
    raise ValueError(
        f"chunked_forward cannot join the encoder's {path}: it must be a tensor with one row for "
        "each row of the chunk, or else the same in every chunk. Wrap the encoder in a function "
        "that returns only what you need."
    )
