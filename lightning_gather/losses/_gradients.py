"""A batch's gradients, from the tiles to their owners."""

import torch
from torch import Tensor

from lightning_gather.losses._batch import Batch
from lightning_gather.losses._graph import Outcome
from lightning_gather.losses._tiles._interface import Pairs
from lightning_gather.losses._tiles._walk import Walk


class Gradients:
    """This rank's part of the gradient of the summed terms, before the scale applies.

    It holds only what some rank needs. Peers need this rank's part of their columns' gradient even
    if it wants none itself.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch, anywhere = batch, batch.anywhere
        rows, columns = batch.logits.rows, batch.logits.columns
        self._for_negatives = bool(anywhere.wants_negatives and anywhere.negatives)
        self._rows: Tensor | None = None
        self._columns: Tensor | None = None
        if anywhere.wants_columns or self._for_negatives:
            wanted = columns.values if self._for_negatives else columns.values[: batch.size]
            self._columns = torch.zeros_like(wanted, dtype=columns.dtype)
        has_every_column = self._columns is not None and len(self._columns) == len(columns.values)
        if batch.offer.facts.wants_rows or (anywhere.wants_scale and not has_every_column):
            self._rows = torch.zeros_like(rows.values, dtype=rows.dtype)

    def walk(self, pairs: Pairs) -> Walk:
        """The tiles, which add the part of every visible pair."""
        return Walk(self._batch.offer.kernels, self._batch.logits, pairs, self._rows, self._columns)

    def add_positives(self, weights: Tensor) -> None:
        """Add the part of each own row's pair with its partner, given the gradient by its logit."""
        batch, partners = self._batch, self._batch.offer.share.partners
        assert partners is not None
        rows, columns = batch.logits.rows, batch.logits.columns.select(batch.own).select(partners)
        if rows.factors is not None and columns.factors is not None:
            weights = weights * rows.factors * columns.factors
        if self._rows is not None:
            self._rows.addcmul_(weights[:, None], columns.values)
        if self._columns is not None:
            own = self._columns[batch.own]
            own[partners] = own[partners].addcmul_(weights[:, None], rows.values)

    def deliver(
        self, total: Tensor, terms: Tensor | int, for_bias: Tensor | None = None
    ) -> Outcome:
        """The mean of all ranks' terms, and its gradients for the average that DDP will take.

        Every rank must call this, with the sum of its own terms.
        """
        batch, route, offer = self._batch, self._batch.route, self._batch.offer
        zero = torch.zeros_like(total)
        for_scale = self._for_scale() if batch.anywhere.wants_scale else zero
        totals = torch.stack([total, for_scale, zero if for_bias is None else for_bias])
        width = batch.logits.columns.values.shape[1]
        for_rows, for_columns, for_negatives = self._rows, None, None
        if self._columns is not None and batch.anywhere.wants_columns:
            sizes = [int(facts.rows) * width for facts in batch.by_rank]
            flat = self._columns[: batch.size].view(-1)
            for_columns, totals = route.reduce_scatter_with_totals(flat, sizes, totals)
        else:
            totals = route.all_reduce(totals)
        if self._columns is not None and self._for_negatives:
            sizes = [int(facts.negatives) * width for facts in batch.by_rank]
            for_negatives = route.reduce_scatter(self._columns[batch.size :].view(-1), sizes)

        # Only this rank holds the gradient of its vectors, and the average will divide it by the
        # number of ranks. A mirrored vector has the same gradient again as a column.
        factor = batch.scale * route.size * (2 if batch.is_mirrored else 1) / terms
        for_vectors = [
            embeddings.pull_back(gradient.view_as(embeddings.side.values), factor)
            if wanted and embeddings is not None and gradient is not None and gradient.numel()
            else None
            for wanted, embeddings, gradient in (
                (offer.facts.wants_rows, offer.rows, for_rows),
                (offer.facts.wants_columns, offer.columns, for_columns),
                (offer.facts.wants_negatives, offer.negatives, for_negatives),
            )
        ]
        # The scale's and the bias's are whole on every rank, so that the replicas stay in step
        # even where nothing averages them.
        loss, *for_numbers = totals / terms
        return Outcome(loss.clone(), [*for_vectors, *for_numbers])

    def _for_scale(self) -> Tensor:
        """The logits are linear in the scale and in either side, so this needs no product."""
        if self._rows is not None:
            return (self._rows * self._batch.logits.rows.values).sum()
        assert self._columns is not None
        return (self._columns * self._batch.logits.columns.values).sum()
