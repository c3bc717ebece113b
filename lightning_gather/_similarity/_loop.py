"""The order of the tiles, their memory and their matrix products, for any kind of kernels."""

import math
from collections.abc import Iterator, Sequence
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

    @property
    def shape(self) -> tuple[int, int, int]:
        """In memory: the products and any reference, with padded rows."""
        layers = 1 if self.kernels.matrix.reference is None else 2
        return layers, _length(self.rows), _round_up(_length(self.columns), self.kernels.alignment)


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
        self._store: Tensor | None = None
        self._scratch: Tensor | None = None
        matrices = [each.matrix for each in kernels]
        self._is_one_strip = not kernels or any(each.by_column is not None for each in matrices)
        self._has_second_pass = any(
            each.kind != "softmax"
            or each.row_gradient is not None
            or each.column_gradient is not None
            for each in matrices
        )
        if kernels:
            self._plan_tiles()

    def strips(self) -> list[slice]:
        """The spans of rows whose softmax can be finished without the others. At least one."""
        every_row = slice(0, self._rows)
        return [every_row] if self._is_one_strip else _spans(every_row, self._height)

    def add_sums(self, strip: slice) -> None:
        """Its tiles are kept for the second pass, as far as there is room."""
        places = list(self._places(strip))
        if places and self._store is None:  # the first strip is the tallest
            self._store = self._new(min(self._room, sum(math.prod(x.shape) for x in places)))
        used = 0
        for index, place in enumerate(places):
            assert self._store is not None
            if used + math.prod(place.shape) <= len(self._store):
                tile = self._multiply(place, self._store[used:])
                self._kept[index] = tile._replace(is_kept=True)
                used += math.prod(place.shape)
            else:
                tile = self._multiply(place, self._scratch_for(place))
            place.kernels.add_sums(tile)

    def add_gradients(self, strip: slice) -> Tensor | None:
        """Add the weighted vectors to the gradients. Returns the sums of ``weights``, if any."""
        places = list(self._places(strip)) if self._has_second_pass else []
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
        every_column = [slice(0, len(each.matrix.logits.columns.values)) for each in self._kernels]
        one_row = map(_Place, self._kernels, [slice(0, 1)] * len(every_column), every_column)
        fitting = self._room // sum(math.prod(place.shape) for place in one_row)
        if not self._is_one_strip and side // 8 <= fitting < self._height:
            self._height = max(1, fitting)  # so that a strip is kept whole
        self._column_spans = [_spans(each, side * side // self._height) for each in every_column]

    def _places(self, strip: slice) -> Iterator[_Place]:
        for index, kernels in enumerate(self._kernels):
            for rows in _spans(strip, self._height):
                for columns in self._column_spans[index]:
                    yield _Place(kernels, rows, columns)

    def _multiply(self, place: _Place, memory: Tensor) -> Tile:
        (kernels, rows, columns), (count, height, stride) = place, place.shape
        starts = (memory.storage_offset() + layer * height * stride for layer in range(count))
        layers = [memory.as_strided((height, _length(columns)), (stride, 1), at) for at in starts]
        for out, logits in zip(layers, (kernels.matrix.logits, kernels.matrix.reference)):  # noqa: B905
            assert logits is not None
            left, right = logits.rows.values[rows], logits.columns.values[columns].T
            write_product(out, left, right, kernels.product_scale(logits))
        return Tile(rows, columns, layers[0], layers[1] if len(layers) > 1 else None)

    def _scratch_for(self, place: _Place) -> Tensor:
        if self._scratch is None or len(self._scratch) < math.prod(place.shape):
            self._scratch = self._new(math.prod(place.shape))
        return self._scratch

    def _new(self, size: int) -> Tensor:
        rows = self._kernels[0].matrix.logits.rows
        return rows.values.new_empty(size, dtype=rows.dtype)


def _add_weighted(gradient: Tensor, weights: Tensor, values: Tensor) -> None:
    add_product(gradient, weights, values, 1 if weights.dtype == gradient.dtype else 1 / HALF_GAIN)


def _length(span: slice) -> int:
    return span.stop - span.start


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _spans(whole: slice, most: int) -> list[slice]:
    """Nearly even spans, since a sliver at the end would make a slow product."""
    length = _length(whole)
    if length <= most:
        return [whole] if length else []
    unit = _START_ALIGNMENT if most >= _START_ALIGNMENT else 1
    count = math.ceil(length / (most // unit * unit))
    step = _round_up(math.ceil(length / count), unit)
    return [slice(at, min(at + step, whole.stop)) for at in range(whole.start, whole.stop, step)]
