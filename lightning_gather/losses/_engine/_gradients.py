"""A batch's gradients, from the tiles to their owners."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_gather._similarity import Operand, ScoreMatrix, TileLoop, choose_tile_kernels
from lightning_gather.losses._engine._description import Block
from lightning_gather.losses._engine._global_batch import GlobalBatch
from lightning_gather.losses._engine._graph import Outcome

# From this size, an accelerator gains more by working during the exchange than it loses by sending
# the totals apart.
_OVERLAP_BYTES = 2**21


class Gradients:
    """This rank's part of the gradient of the summed terms, by source, before the scale applies.

    It holds only what some rank needs. Peers need this rank's part of their columns' gradient even
    if it wants none itself.
    """

    def __init__(
        self, batch: GlobalBatch, blocks: Sequence[Block], score: Callable[[Block], ScoreMatrix]
    ) -> None:
        """``score`` gives a block's matrix, without the gradients."""
        self._batch, needs = batch, batch.meta.needs_gradient
        self._is_symmetric = any(block.is_symmetric for block in blocks)
        self._columns = {
            name: _zeros_for(batch.columns(name))
            for name in dict.fromkeys(block.columns for block in blocks if not block.is_symmetric)
            if any(needs.get(name, ())) and any(batch.counts(name))
        }
        rows = batch.own.stop - batch.own.start
        blocks = [block for block in blocks if rows and len(batch.columns(block.columns).values)]
        names = dict.fromkeys(block.rows for block in blocks)
        wanted = [name for name in names if needs[name][batch.comm.rank]]
        # The scale's gradient follows from all the rows' gradients, or from all the columns'.
        self._has_every_row = len(wanted) == len(names)
        if any(needs["logit_scale"]) and any(x.columns not in self._columns for x in blocks):
            wanted, self._has_every_row = list(names), True
        self._rows = {name: _zeros_for(batch.rows(name)) for name in wanted}

        is_large = sum(each.nbytes for each in self._columns.values()) > _OVERLAP_BYTES
        self._overlaps = is_large and batch.comm.size > 1 and not batch.like.is_cpu
        matrices = [
            score(block)._replace(
                row_gradient=self._rows.get(block.rows),
                column_gradient=self._columns.get(block.columns),
            )
            for block in blocks
        ]
        kernels = [choose_tile_kernels(batch.local.impl, matrix) for matrix in matrices]
        self.loop = TileLoop(kernels, rows, defer_rows=self._overlaps)

    def deliver(
        self, totals: dict[str, Tensor], terms: Tensor | int, pair_weights: Tensor | None = None
    ) -> Outcome:
        """The means over all ranks' ``terms``, and gradients for the average that DDP will take.

        Every rank must call this. ``totals`` has its own sums: ``"loss"``, any statistics, and the
        gradient of any number but the scale. ``pair_weights`` is the gradient by the logit of each
        own row's positive, which stays out of the tiles.
        """
        batch, comm = self._batch, self._batch.comm
        unsent = {
            name: (gradient.view(-1), [count * gradient.shape[1] for count in batch.counts(name)])
            for name, gradient in self._columns.items()
        }
        sent = {}
        while self._overlaps and unsent:
            name, parts = unsent.popitem()
            sent[name] = comm.reduce_scatter(*parts, async_op=True)
        self.loop.finish()
        if any(batch.meta.needs_gradient["logit_scale"]):
            totals = totals | {"logit_scale": self._for_scale(pair_weights)}
        sums, received = torch.stack(list(totals.values())), {}
        if unsent:
            name, parts = unsent.popitem()
            received[name], sums = comm.reduce_scatter_with_totals(*parts, sums)
        else:
            sums = comm.all_reduce(sums)
        received |= {name: comm.reduce_scatter(*parts) for name, parts in unsent.items()}
        received |= {name: pending.wait() for name, pending in sent.items()}

        # Only this rank holds the gradient of its vectors, and the average will divide it by the
        # number of ranks. The numbers' gradients are whole on every rank, so that the replicas stay
        # in step even where nothing averages them.
        divisor = terms + batch.poison
        factor = batch.numbers["logit_scale"] / divisor * (comm.size * (1 + self._is_symmetric))
        gradients = {
            name: self._pull_back(name, received.get(name), factor, pair_weights)
            for name in batch.local.prepared
            if batch.local.meta.needs_gradient.get(name, [False])[0]
        }
        means = dict(zip(totals, (sums / divisor).unbind(), strict=True))
        gradients |= {name: means.pop(name) for name in batch.numbers if name in means}
        return Outcome(means.pop("loss").clone(), gradients, means)

    def _pull_back(
        self, name: str, as_column: Tensor | None, factor: Tensor | float, weights: Tensor | None
    ) -> Tensor:
        local = self._batch.local
        prepared, gradient = local.prepared[name], self._rows.get(name)
        if as_column is not None:
            as_column = as_column.view(prepared.operand.values.shape)
            gradient = as_column if gradient is None else gradient.add_(as_column)
        if gradient is None:
            gradient = _zeros_for(prepared.operand)
        pairs = None
        if weights is not None and name in local.inputs.pairs[0]:
            pairs = local.partners_of(name), weights
        return local.kernels[name].pull_back(gradient, prepared, factor, pairs)

    def _for_scale(self, pair_weights: Tensor | None) -> Tensor:
        """The logits are linear in the scale and in either side, so this needs no product."""
        batch = self._batch
        if self._has_every_row:
            parts = [(x * batch.rows(name).values).sum() for name, x in self._rows.items()]
        else:
            parts = [(x * batch.columns(name).values).sum() for name, x in self._columns.items()]
        if pair_weights is not None:
            parts.append(pair_weights.dot(batch.positives[batch.own]))
        return sum(parts[1:], parts[0]) if parts else batch.like.sum()


def _zeros_for(operand: Operand) -> Tensor:
    return operand.values.new_zeros(operand.values.shape, dtype=operand.dtype)
