"""Joins the states of any number of metrics over the ranks, in one gather."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lightning_gather._comm import CommContext
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._tree import Rows, tree_concat
from lightning_gather.metrics._sync._bundles import bundle_rows, unbundle_rows
from lightning_gather.metrics._sync._packed_states import (
    PackedStates,
    State,
    pack_states,
    unpack_states,
)
from lightning_gather.metrics._sync._reductions import (
    RankState,
    Reduction,
    reduce_state,
    shrink_state,
)

_ORDINARY = "(ordinary states)"  # no attribute has this name
_JOIN_OPTIONS: dict[str, Any] = {
    "shape_hint": "; wrap samples of different sizes in Rows",
    "mix_devices": True,  # `self.log` moves the items so far to the device, and not the later ones
}


class LocalStates(NamedTuple):
    """What one metric holds on this rank."""

    path: str  # within a collection or wrapper, with a dot at its end; or else empty
    kind: str  # must be alike on all ranks
    settings: str  # must be alike on the ranks that have data
    has_data: bool
    weight: int  # of its "mean" states: how many updates `forward` has averaged, or else 0
    is_stock: bool
    ordinary: dict[str, State]
    reductions: dict[str, Reduction]
    gathered: dict[str, list[Any]]


class JoinedStates(NamedTuple):
    """What one metric holds on all ranks together."""

    states: dict[str, Any]  # a gather state is None where no rank appended to it
    comm: CommContext
    has_data: bool


class _MetricMeta(NamedTuple):
    """What the other ranks learn of a ``LocalStates``, beside its states."""

    kind: str
    settings: str = ""
    has_data: bool = False
    weight: int = 0


def join_metrics(
    comm: CommContext, call: str, metrics: Sequence[LocalStates]
) -> list[JoinedStates]:
    """Every rank of ``comm`` must call this. No local state changes."""
    with comm.preparing(call):
        own, own_metas = _shrink_once(metrics), list(map(_meta, metrics))
        data = _join_updates(call, metrics)
        if comm.size > 1:
            data = bundle_rows(data, "")
            paths = [metric.path + name for metric in metrics for name in metric.reductions]
            with torch.no_grad():
                data[_ORDINARY] = Rows([pack_states(own_metas, own, paths)])
    if comm.size > 1:
        data = comm.all_gather(call, data, **_JOIN_OPTIONS)
    # This rank's own states keep their graph, as they do in torchmetrics.
    opened = [
        (own_metas, own) if rank == comm.rank else _unpack(data[_ORDINARY][rank])
        for rank in range(comm.size)
    ]
    _check_same_metrics(call, comm, [metas for metas, _ in opened])

    results, position = [], 0
    reduced: dict[object, State] = {}  # the members of a compute group share the work
    for index, metric in enumerate(metrics):
        active = [
            (rank, metas[index].weight, states)
            for rank, (metas, states) in zip(comm.ranks, opened, strict=True)
            if metas[index].has_data
        ]
        joined = {name: unbundle_rows(data[metric.path + name], name) for name in metric.gathered}
        shared = reduced if metric.is_stock else {}  # another `compute` may change states in place
        for name, reduction in metric.reductions.items():
            held = [RankState(rank, weight, states[position]) for rank, weight, states in active]
            held = held or [RankState(comm.rank, 0, own[position])]
            key = id(reduction), *((each.weight, id(each.state)) for each in held)
            if key not in shared:
                shared[key] = reduce_state(held, reduction, f"{call}: {metric.path}{name}")
            state = shared[key]
            joined[name] = list(state) if isinstance(state, list) else state
            position += 1
        results.append(JoinedStates(joined, comm, bool(active)))
    return results


def _join_updates(call: str, metrics: Sequence[LocalStates]) -> dict[str, Any]:
    """Each gather state by its path, as if its items had come from ranks. None without items."""
    states = {each.path + name: items for each in metrics for name, items in each.gathered.items()}
    return {
        path: tree_concat(items, call=call, root=path, noun="update", **_JOIN_OPTIONS)
        for path, items in states.items()
    }


def _meta(metric: LocalStates) -> _MetricMeta:
    kind = f"{metric.path[:-1]} {metric.kind}".lstrip()
    return _MetricMeta(kind, metric.settings, metric.has_data, metric.weight)


def _unpack(packed: PackedStates) -> tuple[list[_MetricMeta], list[State]]:
    metas, states = unpack_states(packed)
    return list(map(_MetricMeta._make, metas)), states


def _shrink_once(metrics: Sequence[LocalStates]) -> list[State]:
    """The ordinary states in order. Those that metrics share are still shared afterwards."""
    shrunk: dict[tuple[int, int], State] = {}
    states = []
    for metric in metrics:
        for name, reduction in metric.reductions.items():
            key = id(metric.ordinary[name]), id(reduction)
            if key not in shrunk:
                shrunk[key] = shrink_state(metric.ordinary[name], reduction)
            states.append(shrunk[key])
    return states


def _check_same_metrics(
    call: str, comm: CommContext, metas: Sequence[Sequence[_MetricMeta]]
) -> None:
    if all(each == metas[0] for each in metas):
        return
    for index in range(max(map(len, metas))):
        held = [each[index] if index < len(each) else _MetricMeta("nothing") for each in metas]
        by_rank = list(zip(comm.ranks, held, strict=True))
        described = [(rank, meta.kind) for rank, meta in by_rank]
        if len({kind for _, kind in described}) == 1:
            described = [(rank, meta.settings) for rank, meta in by_rank if meta.has_data]
        if len({text for _, text in described}) > 1:
            raise GatherMismatchError(
                f"{call}: the ranks hold different metrics: {contrast(described)}."
            )
