"""The softmax kernels in plain torch. They see two matrices and know nothing of ranks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_LOG2_E = math.log2(math.e)


class Tiling(NamedTuple):
    side: int  # rows and columns of a tile
    kept_bytes: int  # tiles up to this size in all are kept for the gradient, not computed again


CPU_TILING = Tiling(side=512, kept_bytes=64 * 2**20)  # a tile stays in a core's cache
GPU_TILING = Tiling(side=4096, kept_bytes=256 * 2**20)  # a tile outlasts its kernel launches


class Hidden(NamedTuple):
    """The pairs that are no negatives: equal ids, or without ids row i and column offset + i."""

    offset: int
    row_ids: Tensor | None = None
    column_ids: Tensor | None = None


class Bounds(NamedTuple):
    largest: float  # no logit is further from zero
    lowest_positive: float  # every row and column has a positive logit at least this high


class SoftmaxTiles:
    """The negatives among the logits ``scale * rows @ columns.T``, one tile at a time.

    Positives are left to the caller. That keeps a loss near zero accurate, and makes the kernels
    the same for every loss. Call ``log_sums``, then ``gradients`` at most once.
    """

    def __init__(
        self, rows: Tensor, columns: Tensor, scale: float, hidden: Hidden, bounds: Bounds
    ) -> None:
        self._rows, self._columns, self._hidden = rows, columns, hidden
        self._tiling = CPU_TILING if rows.device.type == "cpu" else GPU_TILING
        self._shift = _common_shift(bounds, rows.dtype)
        # exp2 takes little more than half the time of exp on a CPU.
        self._scaled_rows = rows * (scale if self._shift is None else scale * _LOG2_E)
        self._kept: dict[tuple[int, int], Tensor] = {}

    def log_sums(self, *, keep: bool) -> tuple[Tensor, Tensor]:
        """The logsumexp over the negatives of each row and of each column."""
        nothing = -math.inf if self._shift is None else 0.0
        by_row = self._rows.new_full((len(self._rows),), nothing)
        by_column = self._rows.new_full((len(self._columns),), nothing)
        for rows, columns, tile in self._tiles(self._tiling.kept_bytes if keep else 0):
            for sums, dim in ((by_row[rows], 1), (by_column[columns], 0)):
                if self._shift is None:
                    torch.logaddexp(sums, tile.logsumexp(dim), out=sums)
                else:
                    sums.add_(tile.sum(dim))
        if self._shift is None:
            return by_row, by_column
        return by_row.log_().add_(self._shift), by_column.log_().add_(self._shift)

    def gradients(
        self,
        row_normalisers: Tensor,
        column_normalisers: Tensor,
        row_gradient: Tensor | None,
        column_gradient: Tensor | None,
    ) -> None:
        """Add ``P @ columns`` and ``P.T @ rows`` to the gradients that are given.

        ``P[i, j]`` is ``exp(logit - row_normalisers[i]) + exp(logit - column_normalisers[j])``.
        """
        by_row, by_column = row_normalisers[:, None], column_normalisers
        if self._shift is not None:
            by_row, by_column = (self._shift - by_row).exp_(), (self._shift - by_column).exp_()
        scratch = self._new_scratch()
        for rows, columns, tile in self._tiles(0):
            other = scratch[: tile.numel()].view_as(tile)
            if self._shift is None:
                torch.sub(tile, by_column[columns], out=other).exp_()
                tile.sub_(by_row[rows]).exp_().add_(other)
            else:
                tile.mul_(torch.add(by_row[rows], by_column[columns], out=other))
            if row_gradient is not None:
                row_gradient[rows].addmm_(tile, self._columns[columns])
            if column_gradient is not None:
                column_gradient[columns].addmm_(tile.T, self._rows[rows])

    def _tiles(self, room: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile's shifted exponentials, or its logits where no one shift is safe."""
        scratch = self._new_scratch()
        for rows in _spans(len(self._rows), self._tiling.side):
            for columns in _spans(len(self._columns), self._tiling.side):
                tile = self._kept.pop((rows.start, columns.start), None)
                if tile is None:
                    height, width = rows.stop - rows.start, columns.stop - columns.start
                    tile = scratch[: height * width].view(height, width)
                    if tile.nbytes <= room:
                        room -= tile.nbytes
                        tile = self._kept[rows.start, columns.start] = torch.empty_like(tile)
                    self._fill(tile, rows, columns)
                yield rows, columns, tile

    def _fill(self, tile: Tensor, rows: slice, columns: slice) -> None:
        torch.mm(self._scaled_rows[rows], self._columns[columns].T, out=tile)
        offset, row_ids, column_ids = self._hidden
        if row_ids is not None and column_ids is not None:
            tile.masked_fill_(row_ids[rows, None] == column_ids[columns], -math.inf)
        elif -len(tile) < (diagonal := offset + rows.start - columns.start) < tile.shape[1]:
            tile.diagonal(diagonal).fill_(-math.inf)
        if self._shift:
            tile.sub_(self._shift * _LOG2_E)
        if self._shift is not None:
            tile.exp2_()

    def _new_scratch(self) -> Tensor:
        side = self._tiling.side
        return self._rows.new_empty(min(side, len(self._rows)) * min(side, len(self._columns)))


def _common_shift(bounds: Bounds, dtype: torch.dtype) -> float | None:
    """A shift under which one exponential serves rows and columns alike, if there is one.

    No shifted logit may come near overflow, and every normaliser, which holds a positive, must
    stay so far above underflow that the terms lost to it do not count.
    """
    reach = -0.62 * math.log(torch.finfo(dtype).tiny)  # 54 in float32, where exp reaches 87
    if bounds.largest - bounds.lowest_positive <= 2 * reach and bounds.largest <= 4 * reach:
        return max(0.0, bounds.largest - reach)
    return None


def _spans(length: int, most: int) -> Iterator[slice]:
    """Even spans, since a sliver at the end would make a slow product."""
    count = -(-length // most)
    return (slice(length * i // count, length * (i + 1) // count) for i in range(count))
