"""The checked reductions: of nested data element by element, and of rows to their mean."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gather._comm._autograd import graph_anchor, keep_backward_in_order, note_result
from lightning_gather._comm._channels import ReduceOp, Topology
from lightning_gather._comm._failures import communicating
from lightning_gather._comm._handshake import exchange_metadata, short_name
from lightning_gather._comm._planning import GatherOptions, Planned, output_device, plan_call
from lightning_gather._comm._transport import all_reduce
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._precision import accumulation_dtype
from lightning_gather._tree import Leaf, Output, array_dtype, build_tree, decode_text


class _Record(NamedTuple):
    comm: Topology
    call: str


def reduce_tree(comm: Topology, call: str, data: Any, op: ReduceOp, options: GatherOptions) -> Any:
    """Every rank must call this. A rank that lacks a leaf adds nothing to it."""
    planned = plan_call(comm, call, data, options, sends_data=False, elementwise=True)
    call, outputs = short_name(call), planned.plan.outputs
    dtypes = [_result_dtype(call, output.leaf, op) for output in outputs]
    terms = []
    for output, dtype in zip(outputs, dtypes, strict=True):
        own, wide = _own_part(comm, planned, output), _wide(dtype)
        if own is None:
            device = output_device(comm, planned.blocks, output)
            own = torch.full(output.leaf.shape, _identity(op, wide), dtype=wide, device=device)
        terms.append(own.to(wide))
    totals = _reduce(comm, call, planned, terms, op, options.unused)
    results = [
        total.to(dtype).numpy() if output.leaf.kind == "array" else total.to(dtype)
        for output, total, dtype in zip(outputs, totals, dtypes, strict=True)
    ]
    return build_tree(planned.plan.tree, results)


def mean_of_rows(
    comm: Topology, call: str, rows: Tensor | None, weights: Tensor | None, options: GatherOptions
) -> Tensor:
    """The mean along dim 0 of what a gather of ``rows`` would give. Every rank must call this."""
    has_rows = rows is not None and len(rows) > 0
    data = {options.root: rows, "weights": weights if has_rows else None}
    planned = plan_call(comm, call, data, options._replace(root=""), sends_data=False)
    if not planned.plan.outputs:
        return torch.zeros(())
    call, (output, *weighted) = short_name(call), planned.plan.outputs
    (count, *shape), dtype = output.leaf.shape, getattr(torch, output.leaf.dtype)
    if weighted and weighted[0].leaf.shape != (count,):
        given = {part.source for part in weighted[0].parts}
        held = (
            (comm.ranks[x.source], "given" if x.source in given else "None") for x in output.parts
        )
        raise GatherMismatchError(f"{call}: weights is {contrast(held)}.")
    wide = accumulation_dtype(dtype)
    if rows is None or not has_rows:
        device = output_device(comm, planned.blocks, output)
        terms = [torch.zeros(shape, dtype=wide, device=device)]
        terms += [terms[0].new_zeros((), dtype=wide.to_real()) for _ in weighted]
    elif weights is None:
        terms = [rows.sum(0, dtype=wide)]
    else:
        terms = [(rows * weights.view(-1, *[1] * len(shape))).sum(0, dtype=wide), weights.sum()]
    total, *weight = _reduce(comm, call, planned, terms, "sum", options.unused)
    mean = total / (weight[0].masked_fill(weight[0] == 0, 1) if weight else max(count, 1))
    return mean.to(dtype) if dtype.is_floating_point else mean


def _reduce(
    comm: Topology,
    call: str,
    planned: Planned,
    terms: list[Tensor],
    op: ReduceOp,
    unused: Sequence[Tensor],
) -> list[Tensor]:
    with torch.no_grad(), communicating(comm, call):
        totals = _reduce_together(comm, terms, op)
    indices = [at for at, output in enumerate(planned.plan.outputs) if output.leaf.requires_grad]
    if indices:
        keep_backward_in_order(comm)
        record = _Record(comm, f"{call}.backward(of call {planned.handshake.sequence_number})")
        inputs = [terms[index] for index in indices]
        # An input with no rows stays in the graph, so that DDP sees its encoder take part.
        for each in (*unused, *planned.blocks):
            if each.requires_grad and not each.numel():
                inputs[0] = inputs[0] + each.sum().real.to(inputs[0])
        results = [totals[index] for index in indices]
        attached = _Summed.apply(record, results, graph_anchor(), *inputs)
        for index, total in zip(indices, attached, strict=True):
            totals[index] = total
        note_result(attached[0])
    return totals


class _Summed(torch.autograd.Function):
    """From this rank's terms to their sums, which have already arrived."""

    @staticmethod
    def forward(
        ctx: Any, record: _Record, results: list[Tensor], anchor: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.record = record
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        comm, call = ctx.record
        exchange_metadata(comm, call)
        terms = [gradient.to_dense() for gradient in gradients]
        with torch.no_grad(), communicating(comm, short_name(call)):
            totals = _reduce_together(comm, terms, "sum")
        if torch.is_grad_enabled():  # create_graph=True: the sum is its own adjoint
            totals = _Summed.apply(_Record(comm, f"{call} again"), totals, graph_anchor(), *terms)
        return None, None, None, *totals


def _reduce_together(comm: Topology, terms: Sequence[Tensor], op: ReduceOp) -> list[Tensor]:
    """New tensors, with one exchange for each device type and dtype."""
    totals = [torch.empty_like(term, memory_format=torch.contiguous_format) for term in terms]
    lanes: dict[tuple[str, torch.dtype], list[int]] = {}
    for index, term in enumerate(terms):
        if term.numel():
            lanes.setdefault((term.device.type, term.dtype), []).append(index)
    for indices in lanes.values():
        pieces = [terms[index].reshape(-1).to(terms[indices[0]].device) for index in indices]
        flat = _reduce_flat(comm, pieces[0] if len(pieces) == 1 else torch.cat(pieces), op)
        for index, piece in zip(indices, flat.split([*map(len, pieces)]), strict=True):
            totals[index].view(-1).copy_(piece)
    return totals


def _reduce_flat(comm: Topology, flat: Tensor, op: ReduceOp) -> Tensor:
    if flat.is_complex():  # NCCL sums only real numbers
        reals = torch.view_as_real(flat.resolve_conj())
        return torch.view_as_complex(all_reduce(comm, reals.reshape(-1), op).view(-1, 2))
    if op == "sum" or not flat.is_floating_point():
        return all_reduce(comm, flat, op)
    # A backend's minimum and maximum may pass over a NaN, so a flag goes along with each element.
    flags = flat.isnan().to(flat.dtype) * (1 if op == "max" else -1)
    extremes, flags = all_reduce(comm, torch.cat([flat, flags]), op).chunk(2)
    return extremes.masked_fill(flags != 0, math.nan)


def _own_part(comm: Topology, planned: Planned, output: Output) -> Tensor | None:
    for source, position, leaf, _ in output.parts:
        if source == comm.rank:
            block = planned.blocks[position]
            if leaf.kind == "tensor":
                return block if output.leaf.requires_grad else block.detach()
            dtype = _torch_dtype(leaf)
            if leaf.kind == "number":
                return torch.tensor(decode_text(leaf, block, False), dtype=dtype, device="cpu")
            return block.contiguous().view(dtype).view(leaf.shape)
    return None


def _torch_dtype(leaf: Leaf) -> torch.dtype:
    if leaf.kind == "array":
        return torch.from_numpy(np.empty(0, array_dtype(leaf.dtype))).dtype
    return getattr(torch, leaf.dtype)


def _result_dtype(call: str, leaf: Leaf, op: ReduceOp) -> torch.dtype:
    """Sums of integers are int64, as in ``torch.sum``."""
    dtype = _torch_dtype(leaf)
    if dtype == torch.uint64 or (dtype.is_complex and op != "sum"):
        raise TypeError(f"{call}: cannot take the {op} of {dtype} values.")
    return torch.int64 if op == "sum" and _wide(dtype) == torch.int64 else dtype


def _wide(dtype: torch.dtype) -> torch.dtype:
    return accumulation_dtype(dtype) if dtype.is_floating_point or dtype.is_complex else torch.int64


def _identity(op: ReduceOp, dtype: torch.dtype) -> float:
    if op == "sum":
        return 0
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min
