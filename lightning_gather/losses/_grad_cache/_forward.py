"""The entry point: it splits the inputs, runs the encoder on each chunk and joins the outputs."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lightning_gather._comm import LOCAL, get_context
from lightning_gather._torch_internals import never_compiled
from lightning_gather.losses._grad_cache._inputs import (
    Batch,
    optional_keywords,
    read_batch,
    tensors_in,
    with_tensors,
)
from lightning_gather.losses._grad_cache._modules import (
    communicates,
    communicates_in_evaluation,
    find_modules,
    takes_fillers,
)
from lightning_gather.losses._grad_cache._outputs import Joiner, select_output
from lightning_gather.losses._grad_cache._padding import PaddingTrial
from lightning_gather.losses._grad_cache._reminders import switches_of
from lightning_gather.losses._grad_cache._replay import ChunkRunner
from lightning_gather.losses._grad_cache._replay_check import raise_if_a_replay_differed
from lightning_gather.losses._grad_cache._splitting import (
    Chunk,
    Sides,
    chunk_sizes,
    order_by_length,
    split,
)

_CALL = "chunked_forward"
_LONG_ROW = 1024  # a lone row of more tokens is more likely a packed batch than one text
_FOUND_LATE = (
    "chunked_forward's encoder calls a module that communicates, which was not found in time for "
    "the ranks to agree on the number of chunks. They will hang if their numbers differ. Name it "
    "in chunk_modules."
)
_PACKED = (
    "chunked_forward split nothing, so it saves no memory: it splits along dim 0, and its first "
    "input has one row. If that row holds packed sequences, pass them flat with chunk_lengths, or "
    "padded to (rows, length) with chunk_mask."
)


@never_compiled
def chunked_forward(
    encoder: Callable[..., Any],
    /,
    *args: Any,
    chunk_size: int,
    chunk_group: ProcessGroup | None = None,
    chunk_mask: str | None = None,
    chunk_modules: nn.Module | Iterable[nn.Module] | None = None,
    chunk_output: str | int | None = None,
    chunk_lengths: Mapping[str, Tensor | Sequence[int]] | None = None,
    chunk_pad_value: float | None = None,
    **kwargs: Any,
) -> Any:
    """``encoder(*args, **kwargs)``, with the activations of only one chunk alive at a time.

    Each chunk runs again in the backward pass, with the same dropout, and without a second update
    of BatchNorm's statistics. A replay that gives another output is an error. There is still one
    backward pass, so DDP, clipping, accumulation and gradient scaling work as without chunks.

    Args:
        encoder: A module, method or function that treats each row on its own. It may be wrapped by
            DDP, Fabric or accelerate. It returns a tensor or any nesting of tensors, which are
            joined along dim 0.
        args, kwargs: Any nesting of containers. Each tensor whose dim 0 matches the first tensor's
            is split, and the rest passes whole. Keywords that start with ``chunk_`` are reserved.
        chunk_size: The most rows in a chunk.
        chunk_group: Ranks that must make the same number of chunks, because the encoder
            communicates. All of them must then call this. For sharded models and BatchNorm that is
            joined over the ranks, the default is the strategy's group, or else the world.
        chunk_mask: The name of the ``(rows, length)`` padding mask among the inputs, which is 0 for
            padding. Rows of like length then share a chunk, and each chunk loses the padding at
            both ends, if the encoder ignores it. The output keeps the input's order.
        chunk_modules: The module or modules that the encoder uses. Only sharded or compiled ones
            that are not the encoder, its object or its variables need to be named, and a DDP
            wrapper that the encoder bypasses.
        chunk_output: The one key, field or position of the encoder's output to keep and return.
        chunk_lengths: For each flat input by name, the number of its items in each row. An input
            named ``...offsets`` or ``cu_seq...`` that holds their running sum restarts at 0.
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
        _check_arguments(encoder, chunk_size, chunk_output, kwargs)
        _check_pad_value(chunk_pad_value, chunk_mask)
        batch = read_batch(encoder, args, kwargs, chunk_mask, chunk_lengths)
        raise_if_a_replay_differed()
    trial = None
    if batch.mask is not None:
        switches = switches_of(encoder, args, kwargs)
        trial = PaddingTrial(batch, encoder, modules, chunk_mask, chunk_output, switches)
    needs = max(1, math.ceil(batch.rows / chunk_size)), bool(trial and trial.is_due)
    if must_agree:
        needs = tuple(map(max, zip(*comm.handshake(_CALL, needs), strict=True)))
    count, is_trial_due = needs

    runner = ChunkRunner(_bind(encoder, args, kwargs, batch, chunk_output), batch, modules)
    for module in modules if chunk_modules is not None and torch.is_grad_enabled() else ():
        runner.wrappers.begin(module)
    if trial and is_trial_due:
        has_peers = comm.size > 1 and (
            chunk_group is not None or any(map(communicates_in_evaluation, modules))
        )
        if trial.is_due or has_peers:
            trial.run(runner.rehearse, runner.rounding, min(2, chunk_size), has_peers)
    sides = trial.sides if trial else Sides()
    order = order_by_length(batch) if any(sides) and count > 1 else None
    chunks = split(batch, order, chunk_sizes(batch.rows, chunk_size, count), sides)
    if 0 < batch.rows < count and chunk_group is None and all(map(takes_fillers, modules)):
        chunks = _with_fillers(chunks)
    outputs = runner.run(chunks)

    if trial and trial.warning:
        warnings.warn(trial.warning, stacklevel=2)
    found_late = list(runner.modules)[len(modules) :]
    if not must_agree and any(map(communicates, found_late)) and get_context().size > 1:
        warnings.warn(_FOUND_LATE, stacklevel=2)
    if _looks_packed(batch, outputs[0], chunk_size):
        warnings.warn(_PACKED, stacklevel=2)
    joiner = Joiner(batch, chunks, order, chunk_pad_value, trial.per_token if trial else {})
    return runner.wrappers.end(joiner.join(outputs), encoder, list(runner.modules))


def _bind(
    encoder: Any, args: Sequence[Any], kwargs: dict[str, Any], batch: Batch, key: str | int | None
) -> Callable[[Sequence[Tensor]], Any]:
    """The encoder as a function of a chunk's tensors."""
    # A copy, since the caller may change its containers before the replay.
    arguments = with_tensors((args, kwargs), batch.tensors)
    optional = optional_keywords(encoder, kwargs, batch)

    def encode(tensors: Sequence[Tensor]) -> Any:
        # New containers for each run, since some encoders write into the dict that they are given.
        own_args, own_kwargs = with_tensors(arguments, tensors)
        for name in optional:
            if not len(own_kwargs[name]):
                del own_kwargs[name]
        return select_output(encoder(*own_args, **own_kwargs), key)

    return encode


def _with_fillers(chunks: list[Chunk]) -> list[Chunk]:
    """The last row again in place of each empty chunk, which many encoders cannot take."""
    last = next(chunk for chunk in reversed(chunks) if chunk.rows)
    return [chunk if chunk.rows else last._replace(is_filler=True) for chunk in chunks]


def _check_arguments(encoder: Any, chunk_size: Any, key: Any, kwargs: dict[str, Any]) -> None:
    if not callable(encoder):
        raise TypeError(f"encoder must be callable, but got a {type(encoder).__name__}.")
    if not (isinstance(chunk_size, Integral) and int(chunk_size) > 0):
        raise ValueError(f"chunk_size must be a positive int, but got {chunk_size!r}.")
    if not isinstance(key, str | int | None):
        raise TypeError(f"chunk_output must be one key or position, but got {key!r}.")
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


def _looks_packed(batch: Batch, output: Any, chunk_size: int) -> bool:
    """Tell a ``(1, total, ...)`` input from a last batch that has one sample."""
    if batch.rows != 1 or batch.mask is not None or batch.flat or not torch.is_grad_enabled():
        return False
    first, outputs = next(tensor for tensor in batch.tensors if tensor.ndim), tensors_in(output)
    if first.ndim < 2 or (total := first.shape[1]) <= chunk_size:
        return False
    if outputs and all(output.shape[:1] != (1,) for output in outputs):  # a row for each sequence
        return True
    is_per_token = any(output.ndim > 2 and output.shape[1] == total for output in outputs)
    return not first.is_floating_point() and first.ndim == 2 and (is_per_token or total > _LONG_ROW)
