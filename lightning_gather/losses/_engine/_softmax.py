"""The losses that are a mean cross-entropy over softmaxes. They differ in their targets."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from lightning_gather._similarity import LOG_SUM, REACHED, TARGET_COUNT, TARGET_LOGITS
from lightning_gather.losses._engine._description import Block
from lightning_gather.losses._engine._global_batch import GlobalBatch
from lightning_gather.losses._engine._graph import Outcome
from lightning_gather.losses._engine._softmaxes import Softmaxes

_LN_2 = math.log(2)
_LINEAR_FROM = 40  # from here on, log(1 + exp(x)) is x, in float64 too


def paired_softmax(
    batch: GlobalBatch,
    blocks: Sequence[Block],
    *,
    smoothing: float = 0.0,
    copies: int = 1,
    accuracies: Mapping[str, slice] | None = None,
) -> Outcome:
    """Each row has one positive, of which each of its softmaxes holds ``copies``.

    The masks hide the positives, and this adds them apart from the tiles. That keeps the digits of
    a loss and a gradient near zero. ``accuracies`` names the softmaxes in which a positive must
    beat every negative to count for that statistic.
    """
    own, scale, to_beat = batch.own, batch.in_base_2("logit_scale"), None
    positives = batch.positives * scale
    of_copies = positives + math.log2(copies) if copies > 1 else positives
    if accuracies:
        to_beat = batch.beyond_ties(batch.positives, -1, batch.anchors) * scale
    softmaxes = Softmaxes(batch, blocks, has_targets=bool(smoothing), to_beat=to_beat)
    sums, targets = softmaxes.sums, softmaxes.targets

    def finish(span: slice) -> None:
        out = softmaxes.log_sum_exp[:, span]
        batch.kernels.log_add(sums[:, LOG_SUM, span], of_copies[span], out)
        if targets is not None:
            targets[:, span] = smoothing / (sums[:, TARGET_COUNT, span] + copies)

    softmaxes.run(finish)
    excess = (sums[:, LOG_SUM, own] - of_copies[own]).mul_(_LN_2)
    total = F.softplus(excess, threshold=_LINEAR_FROM).sum()
    if copies > 1:
        total += excess.numel() * math.log(copies)
    weights = excess.sigmoid_().neg_()
    if targets is not None:  # each visible negative takes a part of the positive's target
        moved = targets[:, own] * sums[:, TARGET_COUNT, own]
        change = moved * positives[own] - targets[:, own] * sums[:, TARGET_LOGITS, own]
        total += change.sum() * _LN_2
        weights += moved
    if (partners := batch.local.inputs.partners) is not None:  # a column's positive is its partner
        weights[1] = weights[1][partners.to(weights.device)]
    totals = {"loss": total}
    for name, span in (accuracies or {}).items():
        is_right = sums[span, REACHED, own].sum(0) == 0
        totals[name] = is_right.sum(dtype=total.dtype) * len(sums)
    pair_weights = weights.sum(0) if len(weights) > 1 else weights[0]
    return softmaxes.gradients.deliver(totals, len(sums) * batch.size, pair_weights)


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
