"""The order of the tiles, their memory and their matrix products, for any set of kernels."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_gather.losses._tiles._interface import HALF_GAIN, Kernels, Logits, Pairs, Sums, Tile
from lightning_gather.losses._tiles._products import add_product, write_product

# Tiles start at multiples of this, so that a GPU's products get aligned operands.
_ALIGNMENT = 64


class Walk:
    """Sums over the visible pairs, and adds their weighted vectors to the given gradients.

    ``column_gradient`` may end early, which spares the work for the remaining columns.
    """

    def __init__(
        self,
        kernels: type[Kernels],
        logits: Logits,
        pairs: Pairs,
        row_gradient: Tensor | None,
        column_gradient: Tensor | None,
    ) -> None:
        self._kernels = kernels(logits, pairs)
        self._logits, self._both_ways = logits, pairs.both_ways
        self._row_gradient, self._column_gradient = row_gradient, column_gradient
        self._has_gradients = row_gradient is not None or column_gradient is not None
        self._rows, self._columns = logits.rows.values, logits.columns.values
        side, kept_bytes = self._kernels.tiling
        self._room = kept_bytes // logits.rows.dtype.itemsize if self._has_gradients else 0
        self._height = max(1, min(side, len(self._rows)))
        if not pairs.both_ways and side // 8 <= self._room // len(self._columns) < self._height:
            self._height = max(1, self._room // len(self._columns))  # so that a strip is kept whole
        self._column_spans = _spans(slice(0, len(self._columns)), side * side // self._height)
        self._scratch: Tensor | None = None
        self._store: Tensor | None = None
        self._kept: dict[tuple[int, int], Tensor] = {}

    def strips(self) -> list[slice]:
        """The spans of rows whose softmax can be finished without the others."""
        every_row = slice(0, len(self._rows))
        return [every_row] if self._both_ways else _spans(every_row, self._height)

    def softmax_sums(self, strip: slice) -> Sums:
        """The sums of a strip. Its tiles are kept for the gradients, as far as there is room."""
        by_row = self._new(strip.stop - strip.start).fill_(-math.inf)
        by_column = self._new(len(self._columns)).fill_(-math.inf) if self._both_ways else None
        targeted = []
        for tile in self._tiles(strip, keep=True):
            sums = self._kernels.softmax_sums(tile)
            _merge(by_row[_within(strip, tile.rows)], sums.by_row)
            if by_column is not None and sums.by_column is not None:
                _merge(by_column[tile.columns], sums.by_column)
            if sums.targeted is not None:
                targeted.append(sums.targeted)
        return Sums(by_row, by_column, torch.stack(targeted).sum() if targeted else None)

    def add_softmax_gradients(self, strip: slice, by_row: Tensor, by_column: Tensor | None) -> None:
        """Finish the strip that was last summed, given its normalisers and all columns'."""
        for tile in self._tiles(strip) if self._has_gradients else ():
            of_rows = by_row[_within(strip, tile.rows)]
            of_columns = None if by_column is None else by_column[tile.columns]
            self._add_gradients(tile, self._kernels.softmax_weights(tile, of_rows, of_columns))

    def sigmoid(self) -> Tensor:
        """Add the gradients, and return the sums of ``log2(1 + 2**logit)`` and of the sigmoids."""
        totals = [self._new(2).zero_()]
        for tile in self._tiles(slice(0, len(self._rows))):
            sums, weights = self._kernels.sigmoid(tile)
            totals.append(sums)
            self._add_gradients(tile, weights)
        return torch.stack(totals).sum(0)

    def _tiles(self, strip: slice, *, keep: bool = False) -> Iterator[Tile]:
        if keep and self._store is None:  # the first strip is the tallest
            needed = (strip.stop - strip.start) * len(self._columns)
            self._store = self._new(min(self._room, needed))
        free = self._store if keep else None
        for rows in _spans(strip, self._height):
            for columns in self._column_spans:
                if (kept := self._kept.pop((rows.start, columns.start), None)) is not None:
                    yield Tile(rows, columns, kept, is_kept=True)
                    continue
                shape = rows.stop - rows.start, columns.stop - columns.start
                size = math.prod(shape)
                if free is not None and size <= len(free):
                    products, free = free[:size].view(shape), free[size:]
                    self._kept[rows.start, columns.start] = products
                else:
                    if self._scratch is None:
                        self._scratch = self._new(self._height * self._column_spans[0].stop)
                    products = self._scratch[:size].view(shape)
                left, right = self._rows[rows], self._columns[columns].T
                write_product(products, left, right, self._logits.scale)
                yield Tile(rows, columns, products)

    def _add_gradients(self, tile: Tile, weights: Tensor) -> None:
        scale = 1 if self._logits.rows.factors is None else 1 / HALF_GAIN
        if self._row_gradient is not None:
            add_product(self._row_gradient[tile.rows], weights, self._columns[tile.columns], scale)
        if self._column_gradient is not None and len(sink := self._column_gradient[tile.columns]):
            add_product(sink, weights.T[: len(sink)], self._rows[tile.rows], scale)

    def _new(self, size: int) -> Tensor:
        return self._rows.new_empty(size, dtype=self._logits.rows.dtype)


def _merge(log_sums: Tensor, more: Tensor) -> None:
    torch.logaddexp2(log_sums, more, out=log_sums)


def _within(strip: slice, rows: slice) -> slice:
    return slice(rows.start - strip.start, rows.stop - strip.start)


def _spans(whole: slice, most: int) -> list[slice]:
    """Nearly even spans, since a sliver at the end would make a slow product."""
    length = whole.stop - whole.start
    if length <= most:
        return [whole] if length else []
    unit = _ALIGNMENT if most >= _ALIGNMENT else 1
    count = math.ceil(length / (most // unit * unit))
    step = math.ceil(length / (count * unit)) * unit
    return [slice(at, min(at + step, whole.stop)) for at in range(whole.start, whole.stop, step)]
