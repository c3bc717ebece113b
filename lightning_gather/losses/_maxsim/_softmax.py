"""The cross-entropy of some queries, whose candidates are spread over the ranks."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._comm import CommContext

_LINEAR_FROM = 40  # from here on, log(1 + exp(x)) is x, in float64 too
# A copy of a positive, scored in another tile, differs from it by less than this many roundings.
_TIE_ROUNDINGS = 16


class Candidates(NamedTuple):
    """This rank's part. The matrices are ``(queries, m)``, with at least one column."""

    scores: Tensor
    is_positive: Tensor  # never for a pair that lacks real tokens
    is_hidden: Tensor  # for all that is no negative, the positives too
    poison: Tensor  # 0, or NaN if an input is not finite


class Terms(NamedTuple):
    totals: Tensor  # the same on all ranks: pairs, loss, the scale's gradient, right pairs
    weights: Tensor  # the gradient of the summed loss by this rank's logits


def join_softmaxes(comm: CommContext, own: Candidates, scale: Tensor, normalize: bool) -> Terms:
    """One exchange of five numbers a query, which every rank must make.

    The positive stays out of the sums, so that a loss near zero keeps its digits.
    """
    visible = own.scores.masked_fill(own.is_hidden, -math.inf)
    best = visible.amax(1, keepdim=True).clamp_(min=torch.finfo(visible.dtype).min / 4)
    powers = visible.sub_(best).mul_(scale).exp_()
    parts = [
        best[:, 0],
        powers.sum(1),
        (own.scores - best).mul_(powers).sum(1),
        own.scores.where(own.is_positive, 0).sum(1) + own.poison,
        own.is_positive.sum(1, dtype=best.dtype),
    ]
    by_rank = torch.stack(parts)[None]
    if comm.size > 1:
        by_rank = comm.all_gather_flat(by_rank.view(-1)).view(comm.size, len(parts), -1)
    bests, sums, gaps = by_rank[:, :3].unbind(1)
    positive, counts = by_rank[:, 3:].sum(0)
    top = bests.amax(0)
    drops = bests - top
    shares = (drops * scale).exp_()
    total = (sums * shares).sum(0)  # at least 1, or 0 for a query with no negative
    shares /= total.clamp(min=1)
    margin = top - positive
    excess = torch.addcmul(total.log(), margin, scale)
    on_negatives = excess.sigmoid() * counts
    mean_gap = torch.addcmul(gaps, sums, drops).mul_(shares).sum(0)
    tie = positive.abs().clamp_(min=int(normalize)) * (_TIE_ROUNDINGS * torch.finfo(top.dtype).eps)
    terms = [
        torch.ones_like(counts),
        F.softplus(excess, threshold=_LINEAR_FROM),
        on_negatives * (margin + mean_gap),
        (margin < -tie).to(counts.dtype),
    ]
    weights = powers.mul_(shares[comm.rank, :, None]).masked_fill_(own.is_positive, -1)
    totals = torch.stack(terms).mul_(counts).add_(positive * 0).sum(1)  # a NaN reaches all four
    return Terms(totals, weights.mul_(on_negatives[:, None]))
