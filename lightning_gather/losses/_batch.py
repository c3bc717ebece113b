"""The global batch as one rank sees it: its own rows of one side, and all rows of the other."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather.collectives._agreement import short_name
from lightning_gather.collectives._errors import GatherMismatchError, contrast
from lightning_gather.collectives._exchange import Options, exchange
from lightning_gather.collectives._routing import Route
from lightning_gather.losses._inputs import Embeddings
from lightning_gather.losses._tiles import Bounds

# Replicas of a parameter may differ by rounding. All ranks then use the first one's.
_SCALE_TOLERANCE = 1e-3


class LocalPairs(NamedTuple):
    """One rank's checked arguments. Row i of ``a`` matches row i of ``b``."""

    a: Embeddings
    b: Embeddings
    scale: float
    ids: Tensor | None


class Wanted(NamedTuple):
    """The inputs that need a gradient."""

    a: bool
    b: bool
    scale: bool


@dataclass(frozen=True)
class Batch:
    route: Route
    local: LocalPairs
    rows: Tensor  # this rank's part of a
    columns: Tensor  # all of b
    positives: Tensor  # the product of each pair, of all ranks
    ids: Tensor | None  # of all ranks
    sizes: list[int]  # by rank
    scale: float
    bounds: Bounds
    wanted_anywhere: Wanted

    @property
    def own(self) -> slice:
        """This rank's place in the global batch."""
        start = sum(self.sizes[: self.route.rank])
        return slice(start, start + len(self.rows))


class _Facts(NamedTuple):
    """What every rank needs from each on the host. Small enough to ride in the header."""

    rows: float
    has_ids: float
    scale: float
    wants_a: float
    wants_b: float
    wants_scale: float
    longest_a: float = 0.0
    longest_b: float = 0.0
    lowest_positive: float = math.inf


def gather_batch(route: Route, call: str, check: Callable[[], LocalPairs], wanted: Wanted) -> Batch:
    """Every rank must call this. All raise if ``check`` fails on any."""
    checked: list[LocalPairs] = []

    def describe() -> dict[str, Any]:
        checked.append(check())
        a, b, scale, ids = checked[0]
        positives, extremes = b.rows.new_empty(0), []
        if len(a.rows):
            positives = (a.rows * b.rows).sum(1)  # not a product that autocast would round
            extremes = torch.stack([a.longest(), b.longest(), positives.amin()]).tolist()
        facts = _Facts(len(a.rows), ids is not None, scale, *wanted, *extremes)
        facts_row = torch.tensor([facts], dtype=torch.float64, device="cpu")
        return {"b": b.rows, "positives": positives, "ids": ids, "facts": facts_row}

    gathered = exchange(route, call, describe, Options())
    local, columns = checked[0], gathered["b"]
    by_rank = [_Facts(*row) for row in gathered["facts"].tolist()]
    scale = _agreed_scale(route, call, by_rank)
    _check_ids_everywhere(route, call, by_rank)
    overall = _Facts(*gathered["facts"].amax(0).tolist())
    return Batch(
        route=route,
        local=local,
        rows=local.a.rows if len(local.a.rows) else columns[:0],  # an empty rank adopts the width
        columns=columns,
        positives=gathered["positives"],
        ids=gathered["ids"] if any(facts.has_ids and facts.rows for facts in by_rank) else None,
        sizes=[int(facts.rows) for facts in by_rank],
        scale=scale,
        bounds=Bounds(
            largest=scale * overall.longest_a * overall.longest_b,
            lowest_positive=scale * min(facts.lowest_positive for facts in by_rank),
        ),
        wanted_anywhere=Wanted(*map(bool, (overall.wants_a, overall.wants_b, overall.wants_scale))),
    )


def _agreed_scale(route: Route, call: str, by_rank: list[_Facts]) -> float:
    scales = [facts.scale for facts in by_rank]
    if not all(map(math.isfinite, scales)):
        return math.nan
    if not math.isclose(min(scales), max(scales), rel_tol=_SCALE_TOLERANCE):
        who = contrast(zip(route.ranks, (f"{scale:.6g}" for scale in scales), strict=True))
        raise GatherMismatchError(f"{short_name(call)}: logit_scale is {who}.")
    return scales[0]


def _check_ids_everywhere(route: Route, call: str, by_rank: list[_Facts]) -> None:
    given = [
        (rank, "given" if facts.has_ids else "None")
        for rank, facts in zip(route.ranks, by_rank, strict=True)
        if facts.rows
    ]
    if len({state for _, state in given}) > 1:
        raise GatherMismatchError(f"{short_name(call)}: ids is {contrast(given)}.")
