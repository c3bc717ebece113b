"""The backward pass of a gather: sum over ranks, and hand each rank its own rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_gather.collectives._agreement import agree, short_name
from lightning_gather.collectives._assembly import Assembly
from lightning_gather.collectives._plan import Output
from lightning_gather.collectives._precision import accumulation_dtype
from lightning_gather.collectives._routing import Route
from lightning_gather.collectives._transport import communicating, sum_to_owners


class _Record(NamedTuple):
    route: Route
    call: str
    outputs: list[Output]


def attach_backward(
    route: Route, call: str, ticket: int, assembly: Assembly, blocks: Sequence[Tensor]
) -> None:
    """Put the filled tensors of ``assembly`` into the graph, as one node behind ``blocks``."""
    outputs = assembly.plan.outputs
    indices = [index for index, output in enumerate(outputs) if output.leaf.requires_grad]
    if not indices:
        return
    # The ticket tells apart two gathers whose backward passes the ranks reach in different orders.
    record = _Record(route, f"{call}.backward(of call {ticket})", [outputs[i] for i in indices])
    results = [assembly.buffers[index] for index in indices]
    attached = _Gathered.apply(record, results, graph_anchor(), *blocks)
    for index, result in zip(indices, attached, strict=True):
        assembly.buffers[index] = result


def graph_anchor() -> Tensor:
    """An input that makes a Function's output need a gradient on a rank where nothing else does."""
    return torch.empty(0, device="cpu", requires_grad=True)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, record: _Record, results: list[Tensor], anchor: Tensor, *blocks: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.record = record
        # An input with no rows gets an empty gradient, so that DDP sees its encoder take part.
        ctx.empty_gradients = [
            torch.empty_like(block) if block.numel() == 0 else None for block in blocks
        ]
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        route, call, outputs = ctx.record
        agree(route, call)
        # For each device type and dtype, each rank's pieces by the position of their block.
        lanes: dict[tuple[str, torch.dtype], list[dict[int, Tensor]]] = {}
        for output, gradient in zip(outputs, gradients, strict=True):
            key = output.leaf.device, accumulation_dtype(gradient.dtype)
            for part, piece in zip(output.parts, _by_part(output, gradient), strict=True):
                if part.leaf.requires_grad and piece.numel():
                    lane = lanes.get(key) or lanes.setdefault(key, [{} for _ in route.ranks])
                    lane[part.source][part.position] = piece
        own = list(ctx.empty_gradients)
        for (_, dtype), lane in lanes.items():
            with communicating(short_name(call)):
                for position, total in _sum_lane(route, lane, dtype).items():
                    own[position] = total
        return None, None, None, *own


def _by_part(output: Output, gradient: Tensor) -> Sequence[Tensor]:
    if output.dim is None:
        return [gradient]
    if not output.parts[0].leaf.shape:
        return gradient.unbind()
    sizes = [part.leaf.shape[output.dim] for part in output.parts]
    return gradient.split_with_sizes(sizes, output.dim)


def _sum_lane(route: Route, lane: list[dict[int, Tensor]], dtype: torch.dtype) -> dict[int, Tensor]:
    pieces = [piece for by_position in lane for piece in by_position.values()]
    flat = torch.cat([piece.reshape(-1).to(pieces[0].device, dtype) for piece in pieces])
    sizes = [sum(piece.numel() for piece in by_position.values()) for by_position in lane]
    total = sum_to_owners(route, flat, sizes)
    own = lane[route.rank]
    totals = total.split_with_sizes([piece.numel() for piece in own.values()])
    return {
        position: summed.view(piece.shape).to(piece)
        for (position, piece), summed in zip(own.items(), totals, strict=True)
    }
