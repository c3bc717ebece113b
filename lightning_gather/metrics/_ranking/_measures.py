"""Recall, MRR and nDCG from the scores of each query's relevant documents and best rivals."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_gather.metrics._ranking._search import Found

MEASURES = ("recall", "mrr", "ndcg")
# Scores this many epsilons apart are a tie: a product may round equal columns differently.
_TIE_EPSILONS = 4


def sum_measures(found: Found, rows: Tensor, cutoffs: Sequence[int]) -> Tensor:
    """The sum over queries of each measure at each cut-off, in float64 on the CPU.

    ``rows`` is the query of each pair that was set aside, in rising order, on the CPU.
    """
    relevant = rows.bincount(minlength=len(found.scores))
    places = _places(found, rows, relevant)
    ideal = torch.arange(2, places.shape[1] + 2, dtype=torch.float64, device="cpu")
    ideal_gains, gains = ideal.log2().reciprocal().cumsum(0), (places + 1).log2().reciprocal()
    sums = []
    for cutoff in cutoffs:
        hits = places <= cutoff
        recall = hits.sum(1, dtype=torch.float64) / relevant
        ndcg = (gains * hits).sum(1) / ideal_gains[relevant.clamp(max=cutoff) - 1]
        sums.append(torch.stack([recall, hits[:, 0] / places[:, 0], ndcg]).sum(1))
    return torch.stack(sums, 1).flatten()


def _places(found: Found, rows: Tensor, relevant: Tensor) -> Tensor:
    """Where each query's best relevant documents stand, from 1. Ties count against them."""
    rivals, scores = found.scores.cpu(), found.set_aside.cpu()
    by_score = scores.argsort(descending=True)
    scores = scores[by_score[rows[by_score].argsort(stable=True)]]
    depth = min(rivals.shape[1], int(relevant.max()))
    better = torch.arange(depth, device="cpu")  # the relevant documents that stand before each
    firsts = relevant.cumsum(0) - relevant
    own = scores[(firsts[:, None] + better).clamp(max=len(scores) - 1)]
    tie = _TIE_EPSILONS * torch.finfo(own.dtype).eps
    beaten = torch.searchsorted(-rivals, tie - own, right=True)
    return (beaten + better + 1).double().masked_fill_(better >= relevant[:, None], math.inf)
