"""Joins the states of any number of metrics over the ranks, in one gather."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_gather._comm import CommContext, Options, exchange
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._tree import Rows
from lightning_gather.metrics._parcels import Parcel, State, open_parcel, pack_parcel
from lightning_gather.metrics._reductions import Reduction, Share, reduce_state, shrink_state
from lightning_gather.metrics._updates import SHAPE_HINT, bundle_rows, join_updates, unbundle_rows

_ORDINARY = "(ordinary states)"  # no attribute has this name


class Local(NamedTuple):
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


class Joined(NamedTuple):
    """What one metric holds on all ranks together."""

    states: dict[str, Any]  # a gather state is None where no rank appended to it
    route: CommContext
    has_data: bool


class _Label(NamedTuple):
    """What the other ranks learn of a ``Local``, beside its states."""

    kind: str
    settings: str = ""
    has_data: bool = False
    weight: int = 0


def join_metrics(route: CommContext, call: str, read: Callable[[], list[Local]]) -> list[Joined]:
    """Every rank of ``route`` must call this. No local state changes."""
    metrics: list[Local] = []
    own: list[State] = []

    def produce() -> dict[str, Any]:
        metrics.extend(read())
        own.extend(_shrink_once(metrics))
        data = {
            metric.path + name: join_updates(items, call, metric.path + name)
            for metric in metrics
            for name, items in metric.gathered.items()
        }
        if route.size > 1:
            data = bundle_rows(data, "")
            paths = [metric.path + name for metric in metrics for name in metric.reductions]
            data[_ORDINARY] = Rows([pack_parcel(list(map(_label, metrics)), own, paths)])
        return data

    if route.size == 1:
        data = produce()
    else:
        data = exchange(route, call, produce, Options(shape_hint=SHAPE_HINT))
    # This rank's own states keep their graph, as they do in torchmetrics.
    opened = [
        ([_label(metric) for metric in metrics], own)
        if rank == route.rank
        else _open(data[_ORDINARY][rank])
        for rank in range(route.size)
    ]
    _check_same_metrics(call, route, [labels for labels, _ in opened])

    results, position = [], 0
    reduced: dict[object, State] = {}  # the members of a compute group share the work
    for index, metric in enumerate(metrics):
        active = [
            (rank, labels[index].weight, states)
            for rank, (labels, states) in zip(route.ranks, opened, strict=True)
            if labels[index].has_data
        ]
        joined = {name: unbundle_rows(data[metric.path + name], name) for name in metric.gathered}
        shared = reduced if metric.is_stock else {}  # another `compute` may change states in place
        for name, reduction in metric.reductions.items():
            shares = [Share(rank, weight, states[position]) for rank, weight, states in active]
            shares = shares or [Share(route.rank, 0, own[position])]
            key = id(reduction), *((share.weight, id(share.state)) for share in shares)
            if key not in shared:
                shared[key] = reduce_state(shares, reduction, f"{call}: {metric.path}{name}")
            state = shared[key]
            joined[name] = list(state) if isinstance(state, list) else state
            position += 1
        results.append(Joined(joined, route, bool(active)))
    return results


def _label(metric: Local) -> _Label:
    kind = f"{metric.path[:-1]} {metric.kind}".lstrip()
    return _Label(kind, metric.settings, metric.has_data, metric.weight)


def _open(parcel: Parcel) -> tuple[list[_Label], list[State]]:
    labels, states = open_parcel(parcel)
    return list(map(_Label._make, labels)), states


def _shrink_once(metrics: Sequence[Local]) -> list[State]:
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


def _check_same_metrics(call: str, route: CommContext, labels: Sequence[Sequence[_Label]]) -> None:
    if all(each == labels[0] for each in labels):
        return
    for index in range(max(map(len, labels))):
        held = [each[index] if index < len(each) else _Label("nothing") for each in labels]
        by_rank = list(zip(route.ranks, held, strict=True))
        described = [(rank, label.kind) for rank, label in by_rank]
        if len({kind for _, kind in described}) == 1:
            described = [(rank, label.settings) for rank, label in by_rank if label.has_data]
        if len({text for _, text in described}) > 1:
            raise GatherMismatchError(
                f"{call}: the ranks hold different metrics: {contrast(described)}."
            )
