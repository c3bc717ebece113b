"""The softmax core: the mean cross-entropy of the rows, and of the columns too if asked."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather.losses._batch import LOG2_E, Batch
from lightning_gather.losses._gradients import Gradients
from lightning_gather.losses._graph import Outcome
from lightning_gather.losses._keys import Keys
from lightning_gather.losses._tiles._interface import Pairs

_FLOAT64_SAFE_LOGIT = 900  # 2 to this power, summed over any batch, is still a normal float64


class _Targets(NamedTuple):
    """The target probability that each row of all ranks gives to others than a partner."""

    each: Tensor
    total: Tensor


def paired_softmax(
    batch: Batch, keys: Keys | None, *, both_ways: bool, smoothing: float = 0.0
) -> Outcome:
    """Each row has one positive, its partner. Columns with the row's key are no negatives.

    The positives stay out of the tiles, which keeps the digits of a loss and a gradient near zero.
    """
    assert batch.positives is not None
    assert both_ways or not batch.is_mirrored
    own, positives = batch.own, batch.positives * batch.logits.scale
    targets = _smoothed(batch, keys, smoothing) if smoothing else None
    pairs = Pairs(
        own.start,
        keys=None if keys is None else keys.of_columns,
        targets=None if targets is None else targets.each,
        both_ways=both_ways,
    )
    gradients = Gradients(batch)
    negatives, targeted = _walk(batch, gradients, pairs, positives)
    margins = (negatives - positives[own]) / LOG2_E
    total = torch.logaddexp(margins, margins.new_zeros(())).sum()
    weights = -margins.sigmoid()
    if targets is not None:
        moved = len(margins) * (targets.total[own] * positives[own]).sum()
        total += (moved - targeted) / LOG2_E
        weights += targets.total[own]
    partners = batch.offer.share.partners
    gradients.add_positives(weights[0] + weights[1][partners] if both_ways else weights[0])
    return gradients.deliver(total, len(margins) * batch.size)


def labelled_softmax(batch: Batch, labels: Keys) -> Outcome:
    """The positives of a row are the others with its label. A row with none has no term."""
    others = (labels.counts - 1).to(batch.logits.rows.dtype)
    is_anchor = others > 0
    targets = others.reciprocal().where(is_anchor, 0)
    pairs = Pairs(
        batch.own.start, labels.of_columns, keys_are_labels=True, targets=targets, both_ways=True
    )
    gradients = Gradients(batch)
    # An infinite normaliser leaves a row with no probabilities.
    outside = torch.full_like(targets, math.inf).masked_fill_(is_anchor, -math.inf)
    log_sums, targeted = _walk(batch, gradients, pairs, outside)
    total = (log_sums.where(is_anchor[batch.own], 0).sum() - targeted) / LOG2_E
    return gradients.deliver(total, 2 * is_anchor.sum().clamp_(min=1).to(total.dtype))


def _smoothed(batch: Batch, keys: Keys | None, amount: float) -> _Targets:
    assert batch.positives is not None
    hidden = torch.ones_like(batch.positives) if keys is None else keys.counts[: batch.size]
    negatives = (len(batch.logits.columns.values) - hidden.long()).to(batch.positives.dtype)
    each = amount / (negatives + 1)
    return _Targets(each, each * negatives)


def _walk(
    batch: Batch, gradients: Gradients, pairs: Pairs, outside: Tensor
) -> tuple[Tensor, Tensor | float]:
    """Run the tiles. ``outside`` is the logit that each normaliser holds beside theirs.

    Returns the tiles' log-sums for the own rows, with the own columns' below them if both ways, and
    the sum of target times logit.
    """
    walk, own_outside = gradients.walk(pairs), outside[batch.own]
    log_sums = outside.new_empty(1 + pairs.both_ways, len(own_outside))
    targeted: Tensor | float = 0.0
    for strip in walk.strips():
        by_row, by_column, in_strip = walk.softmax_sums(strip)
        log_sums[0, strip] = by_row
        if in_strip is not None:
            targeted = targeted + in_strip
        if by_column is not None:  # then this is the only strip, on every rank
            by_column = _log_sum_over_ranks(batch, by_column)
            log_sums[1] = by_column[batch.own]
            by_column = torch.logaddexp2(by_column, outside)
        walk.add_softmax_gradients(strip, torch.logaddexp2(by_row, own_outside[strip]), by_column)
    return log_sums, targeted


def _log_sum_over_ranks(batch: Batch, log_shares: Tensor) -> Tensor:
    if batch.route.size == 1:
        return log_shares
    shift: Tensor | float = 0.0
    if batch.logits.largest > _FLOAT64_SAFE_LOGIT:  # then it takes a second exchange
        largest = batch.route.all_reduce(log_shares, "max")
        shift = largest.double().nan_to_num(neginf=0.0)
    sums = batch.route.all_reduce((log_shares.double() - shift).exp2_())
    return (sums.log2() + shift).to(log_shares.dtype)
