"""The softmax core: a loss and its gradients over the ranks, from each rank's tiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather.collectives._transport import reduce_everywhere, sum_to_owners
from lightning_gather.losses._batch import Batch, Wanted
from lightning_gather.losses._smoothing import Smoothing
from lightning_gather.losses._tiles import Hidden, SoftmaxTiles

_FLOAT64_SAFE_LOGIT = 600  # exp of this, summed over any batch, is still a normal float64


class Outcome(NamedTuple):
    """The global loss, with the gradients that were wanted."""

    loss: Tensor
    a: Tensor | None = None
    b: Tensor | None = None
    scale: Tensor | None = None


def symmetric_softmax(batch: Batch, wanted: Wanted, label_smoothing: float) -> Outcome:
    """The mean cross-entropy of the rows and of the columns. Every rank must call this."""
    rows, columns, own, scale = batch.rows, batch.columns, batch.own, batch.scale
    if not len(columns):
        return Outcome(columns.new_zeros(()), scale=columns.new_zeros(()))
    # Peers need this rank's share of their gradients even if it wants none itself.
    for_columns = batch.wanted_anywhere.b
    for_rows = wanted.a or (batch.wanted_anywhere.scale and not for_columns)

    own_ids = None if batch.ids is None else batch.ids[own]
    tiles = SoftmaxTiles(rows, columns, scale, Hidden(own.start, own_ids, batch.ids), batch.bounds)
    row_negatives, column_shares = tiles.log_sums(keep=for_rows or for_columns)
    positives = batch.positives * scale
    own_total = _cross_entropy(row_negatives, positives[own]).sum()
    smoothing = Smoothing(batch, label_smoothing) if label_smoothing else None
    if smoothing is not None:
        own_total += smoothing.own_total()
    column_negatives, row_total = _combine_over_ranks(batch, column_shares, own_total)
    terms = 2 * len(columns)
    loss = (row_total + _cross_entropy(column_negatives, positives).sum()) / terms
    if not (for_rows or for_columns):
        return Outcome(loss)

    # Gradients of the summed terms by the unscaled products; the factors come last.
    pull = -torch.sigmoid(row_negatives - positives[own])
    pull -= torch.sigmoid(column_negatives[own] - positives[own])
    row_gradient = pull[:, None] * columns[own] if for_rows else None
    column_gradient = None
    if for_columns:
        column_gradient = torch.zeros_like(columns)
        torch.mul(pull[:, None], rows, out=column_gradient[own])
    if smoothing is not None:
        smoothing.add_gradients(row_gradient, column_gradient)
    tiles.gradients(
        torch.logaddexp(row_negatives, positives[own]),
        torch.logaddexp(column_negatives, positives),
        row_gradient,
        column_gradient,
    )
    return Outcome(loss, *_deliver(batch, wanted, row_gradient, column_gradient, terms))


def _cross_entropy(negatives: Tensor, positives: Tensor) -> Tensor:
    return torch.logaddexp(negatives - positives, positives.new_zeros(()))


def _combine_over_ranks(batch: Batch, log_shares: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """The logsumexp of ``log_shares`` and the sum of ``total`` over ranks, in one exchange."""
    if batch.route.size == 1:
        return log_shares, total
    shift: Tensor | float = 0.0
    if not batch.bounds.largest < _FLOAT64_SAFE_LOGIT:  # then it takes two
        largest = reduce_everywhere(batch.route, log_shares, maximum=True)
        shift = largest.double().nan_to_num(neginf=0.0)
    shares = torch.cat([(log_shares.double() - shift).exp_(), total.double()[None]])
    sums = reduce_everywhere(batch.route, shares)
    return (sums[:-1].log() + shift).to(total.dtype), sums[-1].to(total.dtype)


def _deliver(
    batch: Batch,
    wanted: Wanted,
    row_gradient: Tensor | None,
    column_gradient: Tensor | None,
    terms: int,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Bring each gradient to its owner, scaled for the average that DDP takes over ranks."""
    route, width = batch.route, batch.columns.shape[1]
    for_a = for_b = for_scale = None
    if batch.wanted_anywhere.scale:
        # The logits are linear in the scale and in either side, so this needs no product.
        if row_gradient is not None:
            share = (row_gradient * batch.rows).sum()
        else:
            assert column_gradient is not None
            share = (column_gradient * batch.columns).sum()
        # Whole on every rank, so that the scale stays in step even where nothing averages it.
        for_scale = reduce_everywhere(route, share[None])[0] / terms
    # Only this rank holds the gradient of its rows, and the average will divide it by the size.
    factor = batch.scale * route.size / terms
    if column_gradient is not None:
        sizes = [size * width for size in batch.sizes]
        summed = sum_to_owners(route, column_gradient.reshape(-1), sizes).view(batch.rows.shape)
        for_b = batch.local.b.pull_back(summed.mul_(factor)) if wanted.b else None
    if row_gradient is not None and wanted.a:
        for_a = batch.local.a.pull_back(row_gradient.mul_(factor))
    return for_a, for_b, for_scale
