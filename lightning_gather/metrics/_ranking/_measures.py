"""trec_eval's measures, from the scores of each query's relevant documents and best rivals."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather._search import SearchResult
from lightning_gather.metrics._ranking._judgements import Judgements

# Scores this many epsilons apart are a tie: equal cosines may be rounded differently.
_TIE_EPSILONS = 4


class _Ranking(NamedTuple):
    """The first k places of some queries, in float64 on the CPU. A row is a query."""

    k: int
    places: Tensor  # of the relevant documents among them, from 1, rising; then inf
    grades: Tensor  # of those documents
    best_grades: Tensor  # of the relevant documents in the best possible order; then 0
    relevant: Tensor  # how many there are in all


def _hits(ranking: _Ranking) -> Tensor:
    return ranking.places.isfinite().sum(1, dtype=torch.float64)


def _counting(like: Tensor) -> Tensor:
    return torch.arange(1, like.shape[1] + 1, dtype=torch.float64, device="cpu")


def _ndcg(ranking: _Ranking) -> Tensor:
    gain = (ranking.grades / (ranking.places + 1).log2()).sum(1)
    best = (ranking.best_grades / (_counting(ranking.best_grades) + 1).log2()).sum(1)
    return gain / best


def _average_precision(ranking: _Ranking) -> Tensor:
    return (_counting(ranking.places) / ranking.places).sum(1) / ranking.relevant


MEASURES: dict[str, Callable[[_Ranking], Tensor]] = {
    "recall": lambda ranking: _hits(ranking) / ranking.relevant,
    "mrr": lambda ranking: 1 / ranking.places[:, 0],
    "ndcg": _ndcg,
    "hit": lambda ranking: _hits(ranking).clamp(max=1),
    "precision": lambda ranking: _hits(ranking) / ranking.k,
    "map": _average_precision,
}


def sum_measures(
    block: SearchResult,
    judgements: Judgements,
    measures: Sequence[str],
    cutoffs: Sequence[int],
    are_cosines: bool,
    are_sums: bool,
) -> Tensor:
    """The sum over the block's queries of each measure at each cut-off, in float64 on the CPU."""
    rivals, scores = block.scores.cpu(), block.pair_scores.cpu()
    queries, _, grades, can_be_found = (each[block.pairs] for each in judgements)
    queries = queries - block.queries.start
    relevant = queries[grades > 0].bincount(minlength=len(rivals))
    shape = len(rivals), max(1, min(max(cutoffs), int(relevant.max())))
    (best_grades,) = _first_of_each_query(shape, queries, grades)
    # Ties count against the query: rivals stand first, and then the lower grades.
    order = grades.argsort()
    order = order[can_be_found[order]]
    own, found_grades = _first_of_each_query(shape, queries[order], scores[order], grades[order])
    size = own.abs().clamp_(int(are_cosines), 1 if are_cosines and not are_sums else None)
    tie = _TIE_EPSILONS * torch.finfo(own.dtype).eps * size
    places = torch.searchsorted(-rivals, tie - own, right=True) + _counting(own)
    places.masked_fill_((found_grades == 0) | (own == -math.inf), math.inf)  # as with no token
    rankings = [
        _Ranking(k, places.where(places <= k, math.inf), found_grades, best_grades[:, :k], relevant)
        for k in cutoffs
    ]
    values = torch.stack([MEASURES[name](ranking) for name in measures for ranking in rankings])
    return values[:, relevant > 0].sum(1)  # as in trec_eval, a query with nothing to find scores 0


def _first_of_each_query(shape: tuple[int, int], queries: Tensor, *columns: Tensor) -> list[Tensor]:
    """Each column with a row for each query, in falling order of the first, and padded with 0."""
    order = columns[0].argsort(descending=True, stable=True)
    queries, by_query = queries[order].sort(stable=True)
    place = torch.arange(len(queries), device="cpu") - torch.searchsorted(queries, queries)
    (kept,) = torch.where(place < shape[1])
    where, order = (queries[kept], place[kept]), order[by_query[kept]]
    return [column.new_zeros(shape).index_put_(where, column[order]) for column in columns]
