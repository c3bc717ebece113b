"""The global batch as one rank sees it: its own rows, and the columns of all ranks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, Options, exchange, short_name
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather.losses._share import Facts, Offer
from lightning_gather.losses._tiles._interface import Logits, Side

LOG2_E = math.log2(math.e)
# Replicas of a parameter may differ by rounding. All ranks then use the first one's.
_REPLICA_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Batch:
    """The columns are the twins of all ranks' rows, in rank order, and then all negatives."""

    route: CommContext
    offer: Offer
    logits: Logits
    positives: Tensor | None  # each row's product with its partner, of all ranks
    ids: Tensor | None  # of the columns; the negatives may have none
    by_rank: list[Facts]
    anywhere: Facts  # the maxima over the ranks
    own: slice  # this rank's place among the rows of all
    size: int  # the rows of all ranks

    @property
    def scale(self) -> float:
        return self.by_rank[0].scale

    @property
    def is_mirrored(self) -> bool:
        """Whether rows and columns are the same vectors."""
        return self.offer.share.columns is None

    @property
    def is_finite(self) -> bool:
        """Whether all ranks' inputs are, with a scale that the logits' dtype can hold."""
        facts, lowest_bias = self.anywhere, min(facts.bias for facts in self.by_rank)
        lengths = facts.longest_row + facts.longest_column + facts.longest_negative
        return (
            math.isfinite(lengths + facts.bias + lowest_bias)
            and facts.scale * LOG2_E <= torch.finfo(self.logits.rows.dtype).max
        )


def gather_batch(route: CommContext, call: str, make_offer: Callable[[], Offer]) -> Batch:
    """Every rank must call this. All raise if ``make_offer`` fails on any."""
    offer, gathered, by_rank = _gather_offers(route, call, make_offer)
    _check_agreement(route, short_name(call), by_rank)
    factors, negative_factors, positives, ids, negative_ids = gathered["rest"]
    values, negatives = gathered[offer.share.name], gathered["negatives"]
    columns = offer.columns.side if values is None else Side(values, factors)
    if values is not None and negatives is not None:
        if _format(values) != _format(negatives):  # possible where no one rank has both
            raise GatherMismatchError(
                f"{short_name(call)}: {offer.share.name} have {_format(values)}, but negatives "
                f"have {_format(negatives)}."
            )
        columns = Side(torch.cat([values, negatives]), _join(factors, negative_factors))
    anywhere = Facts(*map(_maximum, zip(*by_rank, strict=True))) if route.size > 1 else by_rank[0]
    scale, largest = by_rank[0].scale * LOG2_E, 1.0
    if not offer.is_normalized:
        largest = anywhere.longest_row * max(anywhere.longest_column, anywhere.longest_negative)
    lowest = -largest if positives is None else min(facts.lowest_positive for facts in by_rank)
    rows = offer.rows.side if offer.facts.rows else columns.select(slice(0))
    start = int(sum(facts.rows for facts in by_rank[: route.rank]))
    return Batch(
        route=route,
        offer=offer,
        logits=Logits(
            rows, columns, scale, by_rank[0].bias * LOG2_E, scale * largest, scale * lowest
        ),
        positives=positives,
        ids=_join(ids, negative_ids),
        by_rank=by_rank,
        anywhere=anywhere,
        own=slice(start, start + len(rows.values)),
        size=0 if values is None else len(values),
    )


def _gather_offers(
    route: CommContext, call: str, make_offer: Callable[[], Offer]
) -> tuple[Offer, dict[str, Any], list[Facts]]:
    if route.size == 1:
        offer = make_offer()
        return offer, offer.tensors(), [offer.facts]
    offers: list[Offer] = []
    is_recording = torch.is_grad_enabled()

    def produce() -> dict[str, Any]:
        with torch.set_grad_enabled(is_recording):
            offers.append(make_offer())
        facts = torch.tensor([offers[0].facts], dtype=torch.float64, device="cpu")
        return offers[0].tensors() | {"facts": facts}

    gathered = exchange(route, call, produce, Options())
    return offers[0], gathered, [Facts(*row) for row in gathered["facts"].tolist()]


def _check_agreement(route: CommContext, call: str, by_rank: list[Facts]) -> None:
    def differs(name: str, held: Iterable[tuple[int, str]]) -> GatherMismatchError:
        return GatherMismatchError(f"{call}: {name} is {contrast(held)}.")

    scales, biases = [facts.scale for facts in by_rank], [facts.bias for facts in by_rank]
    for name, values, floor in (("logit_scale", scales, 0), ("logit_bias", biases, 1)):
        allowed = _REPLICA_TOLERANCE * max(abs(values[0]), floor)
        if all(map(math.isfinite, values)) and max(values) - min(values) > allowed:
            raise differs(name, zip(route.ranks, (f"{x:.6g}" for x in values), strict=True))
    for name, states in (
        ("ids", [(facts.rows, facts.has_ids) for facts in by_rank]),
        ("negative_ids", [(facts.negatives, facts.has_negative_ids) for facts in by_rank]),
    ):
        given = {rank: has for rank, (count, has) in zip(route.ranks, states, strict=True) if count}
        if len(set(given.values())) > 1:
            raise differs(name, ((rank, "given" if has else "None") for rank, has in given.items()))
    lacks_ids = any(facts.rows and not facts.has_ids for facts in by_rank)
    if lacks_ids and any(facts.negatives and facts.has_negative_ids for facts in by_rank):
        raise ValueError(f"{call}: negative_ids needs ids, but ids is None.")


def _format(matrix: Tensor) -> str:
    return f"width {matrix.shape[1]} and {matrix.dtype} on {matrix.device.type}"


def _maximum(values: tuple[float, ...]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


def _join(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if first is None or second is None else torch.cat([first, second])
