"""The public reductions, and a rank's place among the gathered rows."""

import math
import operator
from typing import Any, Literal

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import current_step, get_context
from lightning_gather._errors import name_sources
from lightning_gather._precision import accumulation_dtype
from lightning_gather._torch_internals import never_compiled
from lightning_gather._tree import check_row_numbers, read_row_numbers
from lightning_gather.collectives._stand_ins import graph_links


@never_compiled
def all_reduce(
    data: Any, op: Literal["sum", "min", "max"] = "sum", *, group: ProcessGroup | None = None
) -> Any:
    """Give every rank the sum, minimum or maximum of all ranks' data, element by element.

    Every rank of the group must call this. One that has nothing to add may pass ``None``, for the
    whole or for any entry. ``data`` is not changed, and all ranks get the same bits.

    The sum is differentiable under the rule of ``all_gather``: its backward pass sums over
    ranks, and every rank must run it. The minimum and the maximum are detached.

    Args:
        data: Tensors, numpy arrays and numbers, of one shape on all ranks, nested in any way that
            ``all_gather`` takes. A number comes back as a 0-dim tensor. Sums run in at least
            float32, and those of integers and booleans are int64.
        op: ``"sum"``, ``"min"`` or ``"max"``. A NaN on any rank gives NaN.
        group: The ranks that take part. By default the strategy's, or else the world.

    Examples:
        >>> import torch
        >>> all_reduce({"counts": torch.tensor([2, 0, 1]), "samples": 3})
        {'counts': tensor([2, 0, 1]), 'samples': tensor(3)}
    """
    comm, call = get_context(group), "all_reduce" if op == "sum" else f"all_reduce(op={op})"
    unused: tuple[Tensor, ...] = ()
    with comm.preparing(call):
        if op not in ("sum", "min", "max"):
            raise ValueError(
                f'op must be "sum", "min" or "max", but got {op!r}. For a mean, use global_mean.'
            )
        if current_step().leaves_out_rows() and comm.size > 1:
            data, unused = None, graph_links(data, "data")
    return comm.reduce_tree(call, data, op, root="data", differentiable=op == "sum", unused=unused)


@never_compiled
def global_mean(
    values: Tensor | None,
    dim: int | None = None,
    *,
    weights: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The mean over the values of all ranks: ``all_gather(values).mean(dim)``, but no row travels.

    Every rank of the group must call this, with any number of values or none, and must run its
    backward pass. Use it where ranks hold different numbers of terms, as in a mean over tokens. The
    mean of nothing is 0, with the graph attached.

    Args:
        values: This rank's values. Integers and booleans give a float32 mean.
        dim: ``None`` for the mean of all elements, whatever each rank's shape. 0 for the mean row.
        weights: One for each row of ``values``, not negative. They get no gradient. If all are 0,
            so is the mean.
        group: The ranks that take part. By default the strategy's, or else the world.

    Examples:
        >>> import torch
        >>> global_mean(torch.tensor([[1.0, 2.0], [3.0, 6.0]]), dim=0)
        tensor([2., 4.])
    """
    comm, call = get_context(group), "global_mean" if dim is None else f"global_mean(dim={dim})"
    with comm.preparing(call):
        if dim not in (None, 0):
            raise ValueError(f"dim must be None or 0, along which the ranks lie, but got {dim!r}.")
        if isinstance(values, Tensor):
            values = values if values.ndim else values[None]
            if weights is not None:
                weights = _checked_weights(weights, values, dim)
            values = values.reshape(-1) if dim is None else values
            values = values[:0] if current_step().leaves_out_rows() else values
        elif values is not None:
            raise TypeError(f"values must be a Tensor, but got a {type(values).__name__}.")
    return comm.mean_of_rows(call, values, weights, root="values", differentiable=True)


def _checked_weights(weights: Any, values: Tensor, dim: int | None) -> Tensor:
    """One for each row of the mean, beside ``values``. On an accelerator a bad one becomes NaN."""
    weights = read_row_numbers("weights", weights, values.shape[:1])
    weights = weights.to(accumulation_dtype(values.dtype).to_real())
    if weights.is_cpu or values.is_cpu:
        check_row_numbers("weights", weights, are_weights=True)
    else:
        weights = weights + weights.sqrt().mul_(0)
    weights = weights.to(values.device, non_blocking=weights.is_cpu)
    return weights if dim == 0 else weights.repeat_interleave(math.prod(values.shape[1:]))


@never_compiled
def local_slice(rows: int | Tensor, *, group: ProcessGroup | None = None) -> slice:
    """Where this rank's rows stand in the result of a gather.

    Every rank of the group must call this. Use it in place of ``rank * len(x)``, which is wrong as
    soon as ranks hold different numbers of rows.

    Args:
        rows: This rank's number of rows, or the tensor (or list) that holds them.
        group: The ranks that take part. By default the strategy's, or else the world.

    Examples:
        >>> import torch
        >>> from lightning_gather import all_gather
        >>> keys = torch.randn(3, 8)
        >>> torch.arange(len(all_gather(keys)))[local_slice(len(keys))]  # each row's own column
        tensor([0, 1, 2])
    """
    comm, is_stand_in = get_context(group), current_step().leaves_out_rows()
    with comm.preparing("local_slice"):
        count = _count(rows)
    by_rank = comm.handshake("local_slice", [count, is_stand_in])
    counts = [0 if stands_in else own for own, stands_in in by_rank]
    # A stand-in's rows are not gathered, so it points at other rows, which give the same shapes.
    if larger := [r for r, (own, _) in zip(comm.ranks, by_rank, strict=True) if own > sum(counts)]:
        raise RuntimeError(
            f"local_slice: the batch that {name_sources(larger)} repeated to keep in step has more "
            f"rows than the {sum(counts)} of all other ranks, so it has no place among them."
        )
    start = 0 if is_stand_in else sum(counts[: comm.rank])
    return slice(start, start + count)


def _count(rows: Any) -> int:
    try:
        is_sized = hasattr(rows, "__len__") and getattr(rows, "ndim", 1) > 0
        count = len(rows) if is_sized else operator.index(rows)
    except TypeError:
        raise TypeError(f"rows must be an int or a tensor of rows, but got {rows!r}.") from None
    if count < 0:
        raise ValueError(f"rows must be 0 or more, but got {count}.")
    return count
