"""Label smoothing. It is linear in the logits, so it needs sums of rows and no tile."""

import torch
from torch import Tensor

from lightning_gather.losses._batch import Batch


class Smoothing:
    """What smoothing adds to each cross-entropy: ``amount * (positive - mean visible logit)``.

    Over the rows and columns, that is a weighted sum of logits. A positive weighs
    ``2 * amount * (1 - 1/k)`` and a negative ``-amount * (1/k_row + 1/k_column)``, where ``k``
    counts the candidates that a row or column sees.
    """

    def __init__(self, batch: Batch, amount: float) -> None:
        self._batch, own, size = batch, batch.own, len(batch.columns)
        if batch.ids is None:
            self._items = torch.arange(size, device=batch.columns.device)
            repeats = torch.ones_like(self._items)
        else:
            _, self._items, repeats = batch.ids.unique(return_inverse=True, return_counts=True)
        visible = (size + 1 - repeats[self._items]).to(batch.columns.dtype)
        self._weights = (amount / visible)[:, None]
        self._positive_weights = 2 * (amount - self._weights[own])
        self._row_gradient = self._positive_weights * batch.columns[own]
        self._row_gradient -= self._sum_over_negatives(batch.columns, slice(None), own)

    def own_total(self) -> Tensor:
        return self._batch.scale * (self._row_gradient * self._batch.rows).sum()

    def add_gradients(self, row_gradient: Tensor | None, column_gradient: Tensor | None) -> None:
        rows, own = self._batch.rows, self._batch.own
        if row_gradient is not None:
            row_gradient += self._row_gradient
        if column_gradient is not None:
            column_gradient[own] += self._positive_weights * rows
            column_gradient -= self._sum_over_negatives(rows, own, slice(None))

    def _sum_over_negatives(self, vectors: Tensor, span: slice, targets: slice) -> Tensor:
        """For each target, the weighted sum of the ``vectors`` at ``span`` of other items."""

        def of_other_items(values: Tensor) -> Tensor:
            by_item = values.new_zeros(len(self._items), values.shape[1])
            by_item.index_add_(0, self._items[span], values)
            return values.sum(0) - by_item[self._items[targets]]

        by_target_weight = self._weights[targets] * of_other_items(vectors)
        return by_target_weight + of_other_items(self._weights[span] * vectors)
