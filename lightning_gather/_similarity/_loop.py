"""The order of the tiles, their memory and their matrix products, for any kind of kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather._similarity._interface import HALF_GAIN, Tile, TileKernels
from lightning_gather._similarity._products import add_product, write_product

# Tiles start at multiples of this, so that a GPU's products get aligned operands.
_START_ALIGNMENT = 64


class _Place(NamedTuple):
    kernels: TileKernels
    rows: slice
    columns: slice
    stride: int  # of its rows in memory, which are padded
    size: int  # in memory: the products, and any reference after them


class TileLoop:
    """Runs score matrices with ``rows`` rows each, one strip of rows after another.

    A softmax takes ``add_sums`` and then ``add_gradients`` for each strip, and the sigmoid only the
    second. With ``defer_rows``, the last products for the rows' gradients wait until ``finish``, so
    that the caller can send the columns' gradients meanwhile.
    """

    def __init__(self, kernels: Sequence[TileKernels], rows: int, defer_rows: bool = False) -> None:
        self._kernels, self._rows, self._defers = kernels, rows, defer_rows
        self._kept: dict[int, Tile] = {}
        self._deferred: list[tuple[Tensor, Tensor, Tensor]] = []
        self._strip: tuple[slice | None, list[_Place]] = None, []
        self._store: Tensor | None = None
        self._scratch: Tensor | None = None
        self._is_one_strip, self._has_second_pass = not kernels, False
        for each in kernels:
            matrix = each.matrix
            self._is_one_strip |= matrix.by_column is not None
            has_gradient = matrix.row_gradient is not None or matrix.column_gradient is not None
            self._has_second_pass |= has_gradient or matrix.kind != "softmax"
        if kernels:
            self._plan_tiles()

    def strips(self) -> list[slice]:
        """The spans of rows whose softmax can be finished without the others. At least one."""
        every_row = slice(0, self._rows)
        return [every_row] if self._is_one_strip else _spans(every_row, self._height)

    def add_sums(self, strip: slice) -> None:
        """Its tiles are kept for the second pass, as far as there is room."""
        places = self._places(strip)
        if places and self._store is None:  # the first strip is the tallest
            self._store = self._new(min(self._room, sum([x.size for x in places])))
        used = 0
        for index, place in enumerate(places):
            assert self._store is not None
            if used + place.size <= self._store.shape[0]:
                tile = self._multiply(place, self._store, used)
                self._kept[index] = Tile(*tile[:-1], is_kept=True)
                used += place.size
            else:
                tile = self._multiply(place, self._scratch_for(place))
            place.kernels.add_sums(tile)

    def add_gradients(self, strip: slice) -> Tensor | None:
        """Add the weighted vectors to the gradients. Returns the sums of ``weights``, if any."""
        places = self._places(strip) if self._has_second_pass else []
        defers, totals = self._defers and strip.stop == self._rows, []
        for index, place in enumerate(places):
            tile = self._kept.pop(index, None) or self._multiply(place, self._scratch_for(place))
            weights, sums = place.kernels.weights(tile)
            if sums is not None:
                totals.append(sums)
            matrix = place.kernels.matrix
            rows, columns = matrix.logits.rows.values, matrix.logits.columns.values
            if matrix.row_gradient is not None:
                product = matrix.row_gradient[tile.rows], weights, columns[tile.columns]
                if defers and (tile.is_kept or index == len(places) - 1):  # nothing overwrites it
                    self._deferred.append(product)
                else:
                    _add_weighted(*product)
            if matrix.column_gradient is not None:
                _add_weighted(matrix.column_gradient[tile.columns], weights.T, rows[tile.rows])
        return torch.stack(totals).sum(0) if len(totals) > 1 else next(iter(totals), None)

    def finish(self) -> None:
        """Complete the rows' gradients, and free the tiles."""
        while self._deferred:
            _add_weighted(*self._deferred.pop())
        self._store = self._scratch = None

    def _plan_tiles(self) -> None:
        side, kept_bytes = self._kernels[0].tiling
        itemsize = self._kernels[0].matrix.logits.rows.dtype.itemsize
        self._room = kept_bytes // itemsize if self._has_second_pass else 0
        self._height = min(side, self._rows)
        widths = [each.matrix.logits.columns.values.shape[0] for each in self._kernels]
        if not self._is_one_strip:
            places = zip(self._kernels, widths, strict=True)
            one_row = [_place(each, slice(0, 1), slice(0, width)).size for each, width in places]
            if side // 8 <= (fitting := self._room // sum(one_row)) < self._height:
                self._height = max(1, fitting)  # so that a strip is kept whole
        self._column_spans = [_spans(slice(0, x), side * side // self._height) for x in widths]

    def _places(self, strip: slice) -> list[_Place]:
        """Once for both passes."""
        if self._kernels and self._strip[0] != strip:
            self._strip = (
                strip,
                [
                    _place(kernels, rows, columns)
                    for kernels, column_spans in zip(self._kernels, self._column_spans, strict=True)
                    for rows in _spans(strip, self._height)
                    for columns in column_spans
                ],
            )
        return self._strip[1]

    def _multiply(self, place: _Place, memory: Tensor, start: int = 0) -> Tile:
        kernels, rows, columns, stride, _ = place
        shape = rows.stop - rows.start, columns.stop - columns.start
        layers: list[Tensor] = []
        for logits in filter(None, (kernels.matrix.logits, kernels.matrix.reference)):
            out = memory.as_strided(shape, (stride, 1), start + len(layers) * shape[0] * stride)
            left, right = logits.rows.values[rows], logits.columns.values[columns].T
            write_product(out, left, right, kernels.product_scale(logits))
            layers.append(out)
        return Tile(rows, columns, layers[0], layers[1] if len(layers) > 1 else None)

    def _scratch_for(self, place: _Place) -> Tensor:
        if self._scratch is None or self._scratch.shape[0] < place.size:
            self._scratch = self._new(place.size)
        return self._scratch

    def _new(self, size: int) -> Tensor:
        rows = self._kernels[0].matrix.logits.rows
        return rows.values.new_empty(size, dtype=rows.dtype)


def _add_weighted(gradient: Tensor, weights: Tensor, values: Tensor) -> None:
    add_product(gradient, weights, values, 1 if weights.dtype == gradient.dtype else 1 / HALF_GAIN)


def _place(kernels: TileKernels, rows: slice, columns: slice) -> _Place:
    stride = _round_up(columns.stop - columns.start, kernels.alignment)
    layers = 1 if kernels.matrix.reference is None else 2
    return _Place(kernels, rows, columns, stride, layers * (rows.stop - rows.start) * stride)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _spans(whole: slice, most: int) -> list[slice]:
    """Nearly even spans, since a sliver at the end would make a slow product."""
    length = whole.stop - whole.start
    if length <= most:
        return [whole] if length else []
    unit = _START_ALIGNMENT if most >= _START_ALIGNMENT else 1
    count = math.ceil(length / (most // unit * unit))
    step = _round_up(math.ceil(length / count), unit)
    return [slice(at, min(at + step, whole.stop)) for at in range(whole.start, whole.stop, step)]
