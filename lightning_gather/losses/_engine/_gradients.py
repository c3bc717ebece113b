"""A batch's gradients, from the tiles to their owners."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather._similarity import Operand, ScoreMatrix, TileLoop, choose_tile_kernels
from lightning_gather._tree import count_bytes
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
        self._batch, self._is_symmetric = batch, False
        needs, rows = batch.meta.needs_gradient, batch.own.stop - batch.own.start
        # A rank that scores all rows does all that its peers do, and so gets the same bits.
        scored = (
            slice(None) if batch.scorers.size == 1 else slice(batch.comm.rank, batch.comm.rank + 1)
        )
        columns, every_row, filled = {}, {}, []
        for block in blocks:
            self._is_symmetric |= (is_symmetric := block.is_symmetric)
            others = batch.columns(block.columns)
            if not is_symmetric and any(needs.get(block.columns, ())) and others.values.shape[0]:
                columns[block.columns] = others
            if rows and others.values.shape[0]:
                filled.append(block)
                every_row[block.rows] = batch.rows(block.rows)
        wanted = {name: x for name, x in every_row.items() if any(needs[name][scored])}
        # The scale's gradient follows from all the rows' gradients, or from all the columns'.
        if any(needs["logit_scale"]) and not {x.columns for x in filled} <= columns.keys():
            wanted = every_row
        self._has_every_row = len(wanted) == len(every_row)
        self._operands = wanted if self._has_every_row else columns
        zeros = _zeros_for([*wanted.values(), *columns.values()], batch.scorers.size == 1)
        self._rows = dict(zip(wanted, zeros, strict=False))
        self._columns = dict(zip(columns, zeros[len(wanted) :], strict=True))

        may_overlap = batch.scorers.size > 1 and not batch.like.is_cpu
        self._overlaps = may_overlap and count_bytes(zeros[len(wanted) :]) > _OVERLAP_BYTES
        matrices = [
            score(block)._replace(
                row_gradient=self._rows.get(block.rows),
                column_gradient=self._columns.get(block.columns),
            )
            for block in filled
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
        batch = self._batch
        sent = self._start_sending() if self._overlaps else {}
        self.loop.finish()
        if any(batch.meta.needs_gradient["logit_scale"]):
            totals = totals | {"logit_scale": self._for_scale(pair_weights)}
        received = self._columns
        if batch.scorers.size > 1:
            totals, received = self._exchange(totals, sent)

        # Only this rank holds the gradient of its vectors, and the average will divide it by the
        # number of ranks. The numbers' gradients are whole on every rank, so that the replicas stay
        # in step even where nothing averages them.
        divisor, scale = batch.poison + terms, batch.numbers["logit_scale"]
        times = batch.comm.size * (1 + self._is_symmetric)
        factor: Tensor | float
        if isinstance(batch.poison, Tensor):  # in one launch
            factor = batch.poison.addcdiv(scale, divisor, value=times)  # type: ignore[arg-type]
        else:
            factor = scale * times / divisor
        gradients = {
            name: self._pull_back(name, received.get(name), factor, pair_weights)
            for name in batch.local.prepared
            if batch.local.meta.needs_gradient.get(name, [False])[0]
        }
        stats: dict[str, Tensor] = {}
        for name, total in totals.items():
            (gradients if name in batch.numbers else stats)[name] = total / divisor
        return Outcome(stats.pop("loss"), gradients, stats)

    def _parts(self, name: str) -> tuple[Tensor, list[int]]:
        """A gradient of columns, flat, and the size of each owner's part."""
        gradient = self._columns[name]
        return gradient.view(-1), [count * gradient.shape[1] for count in self._batch.counts[name]]

    def _start_sending(self) -> dict[str, Any]:
        comm = self._batch.comm
        return {x: comm.reduce_scatter(*self._parts(x), async_op=True) for x in self._columns}

    def _exchange(
        self, totals: dict[str, Tensor], sent: dict[str, Any]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The totals of all ranks, and the gradients of this rank's own columns."""
        comm, unsent = self._batch.comm, [name for name in self._columns if name not in sent]
        sums, received = torch.stack(list(totals.values())), {}
        if unsent:
            name = unsent.pop()
            received[name], sums = comm.reduce_scatter_with_totals(*self._parts(name), sums)
        else:
            sums = comm.all_reduce(sums)
        received |= {name: comm.reduce_scatter(*self._parts(name)) for name in unsent}
        received |= {name: pending.wait() for name, pending in sent.items()}
        return dict(zip(totals, sums.unbind(), strict=True)), received

    def _pull_back(
        self, name: str, as_column: Tensor | None, factor: Tensor | float, weights: Tensor | None
    ) -> Tensor:
        batch, local = self._batch, self._batch.local
        prepared, gradient = local.prepared[name], self._rows.get(name)
        if as_column is not None and gradient is not None:
            gradient.add_(as_column.view_as(gradient))
        elif as_column is not None:
            gradient = as_column
        own = batch.span(name) if batch.scorers is not batch.comm else None
        if gradient is None:
            (gradient,) = _zeros_for([prepared.operand], False)
        else:
            gradient = gradient[own] if own else gradient.view_as(prepared.operand.values)
        pairs = None
        if weights is not None and name in local.inputs.pairs[0]:
            pairs = local.partners_of(name), weights[own] if own else weights
        return local.kernels[name].pull_back(gradient, prepared, factor, pairs)

    def _for_scale(self, pair_weights: Tensor | None) -> Tensor:
        """The logits are linear in the scale and in either side, so this needs no product."""
        batch = self._batch
        gradients = self._rows if self._has_every_row else self._columns
        parts = [
            batch.kernels.pair_products(Operand(gradient), Operand(self._operands[name].values))
            for name, gradient in gradients.items()
        ]
        if pair_weights is not None:
            positives = batch.own_positives(batch.anchors)
            if parts and self._has_every_row:
                parts[0].addcmul_(pair_weights, positives)
            else:
                parts.append(pair_weights * positives)
        return (parts[0] if len(parts) == 1 else torch.cat([*parts, batch.like])).sum()


def _zeros_for(operands: list[Operand], together: bool) -> list[Tensor]:
    """``together`` takes one launch, and keeps the memory of all for as long as that of any."""
    if not (together and operands):
        return [x.values.new_zeros(x.values.shape, dtype=x.dtype) for x in operands]
    first, heights = operands[0], [x.values.shape[0] for x in operands]
    zeros = first.values.new_zeros(sum(heights), first.values.shape[1], dtype=first.dtype)
    return list(zeros.split_with_sizes(heights))
