"""The losses that are a mean cross-entropy over softmaxes. They differ in their targets."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_gather._similarity import LOG_SUM, REACHED, TARGET_COUNT, TARGET_LOGITS
from lightning_gather.losses._engine._description import Block
from lightning_gather.losses._engine._global_batch import GlobalBatch
from lightning_gather.losses._engine._graph import Outcome
from lightning_gather.losses._engine._local_batch import swap_neighbours
from lightning_gather.losses._engine._softmaxes import Softmaxes

_LN_2 = math.log(2)


def paired_softmax(
    batch: GlobalBatch,
    blocks: Sequence[Block],
    *,
    smoothing: float = 0.0,
    copies: int = 1,
    accuracies: Mapping[str, slice] | None = None,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
) -> Outcome:
    """Each row has one positive, of which each of its softmaxes holds ``copies``.

    The masks hide the positives, and this adds them apart from the tiles. That keeps the digits of
    a loss and a gradient near zero. ``accuracies`` names the softmaxes in which a positive must
    beat every negative to count for that statistic. For each row of all ranks, ``weights`` has its
    weight in the means, and ``bias`` has what is added to its positive, as in a ``Block``.
    """
    own, scale, to_beat = batch.own, batch.in_base_2("logit_scale"), None
    if accuracies:
        to_beat = batch.beyond_ties(batch.positives, -1, batch.anchors) * scale
        to_beat = to_beat if bias is None else to_beat.add_(bias)
    offsets = bias
    if copies > 1:
        offsets = torch.full_like(batch.positives, math.log2(copies))
        offsets = offsets if bias is None else offsets.add_(bias)
    if weights is not None:  # at most 1, so that the kernels' weights keep their range
        largest = weights.amax()
        weights = weights / largest.masked_fill_(largest == 0, 1)
    softmaxes = Softmaxes(batch, blocks, has_targets=bool(smoothing), to_beat=to_beat, bias=bias)
    sums, log_sum_exp, targets = softmaxes.sums, softmaxes.log_sum_exp, softmaxes.targets
    count, by_pair = sums.shape[0], batch.like.new_empty(2, batch.size)

    def finish(span: slice) -> None:
        positives = batch.positives[span], scale, None if offsets is None else offsets[span]
        outputs = log_sum_exp[:, span], by_pair[:, span]
        batch.kernels.add_positives(sums[:, LOG_SUM, span], *positives, *outputs)
        if targets is not None:
            targets[:, span] = smoothing / (sums[:, TARGET_COUNT, span] + copies)
        if weights is not None:  # they scale the probabilities and the targets, at no cost per tile
            log_sum_exp[:, span].sub_(weights[span].log2())
            if targets is not None:
                targets[:, span].mul_(weights[span])

    softmaxes.run(finish)
    by_pair = by_pair[:, own]
    terms, pair_weights = by_pair.unbind()
    if copies > 1:
        terms += count * math.log(copies)
    if weights is not None:
        by_pair *= weights[own]
    if targets is not None:  # each visible negative takes a part of the positive's target
        positives = batch.positives[own] * scale
        positives = positives if bias is None else positives.add_(bias[own])
        moved = targets[:, own] * sums[:, TARGET_COUNT, own]
        change = moved * positives - targets[:, own] * sums[:, TARGET_LOGITS, own]
        terms.add_(change.sum(0), alpha=_LN_2)
        pair_weights += moved.sum(0)
    if blocks[
        0
    ].is_symmetric:  # the two softmaxes are alike, but a column's positive is its partner
        pair_weights = pair_weights.lerp(swap_neighbours(pair_weights), 0.5)
    totals = {"loss": terms.sum()}
    for name, span in (accuracies or {}).items():
        is_right = (sums[span, REACHED, own].sum(0) == 0).to(terms.dtype)
        totals[name] = (is_right if weights is None else is_right.mul_(weights[own])).sum() * count
    rows = batch.size if weights is None else weights.sum().clamp_(min=1)
    return softmaxes.gradients.deliver(totals, count * rows, pair_weights)


def labelled_softmax(batch: GlobalBatch, block: Block) -> Outcome:
    """The positives of a row are the others with its label. A row with none has no term."""
    softmaxes, own = Softmaxes(batch, [block], has_targets=True), batch.own
    sums, log_sum_exp, targets = softmaxes.sums, softmaxes.log_sum_exp, softmaxes.targets
    assert targets is not None
    counts = sums[-1, TARGET_COUNT]  # the columns' softmax has those of all rows

    def finish(_: slice) -> None:
        has_none = counts == 0
        # An infinite log-sum-exp leaves a row with no probabilities.
        log_sum_exp.copy_(sums[:, LOG_SUM]).masked_fill_(has_none, math.inf)
        targets[:] = counts.reciprocal().masked_fill_(has_none, 0)

    softmaxes.run(finish)
    terms = torch.addcmul(log_sum_exp, targets, sums[:, TARGET_LOGITS], value=-1)[:, own]
    total = terms.masked_fill_(counts[own] == 0, 0).sum() * _LN_2
    anchors = (counts > 0).sum(dtype=total.dtype).clamp_(min=1)
    return softmaxes.gradients.deliver({"loss": total}, len(sums) * anchors)


def distilled_softmax(batch: GlobalBatch, block: Block) -> Outcome:
    """The targets are the probabilities of the block's teacher."""
    softmaxes = Softmaxes(batch, [block])

    def finish(span: slice) -> None:
        softmaxes.log_sum_exp[:, span] = softmaxes.sums[:, LOG_SUM, span]

    total = softmaxes.run(finish).sum() * _LN_2
    directions = 1 if block.column_softmax is None else 2
    return softmaxes.gradients.deliver({"loss": total}, directions * batch.size)
