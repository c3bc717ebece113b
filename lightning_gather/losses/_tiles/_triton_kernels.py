"""The tile kernels in Triton: one pass over a tile, between the vendor's matrix products.

Blocks write sums of their own, which torch adds up. With no atomics, results repeat bit for bit.
"""

import contextlib
from typing import Any

import torch
import triton
from torch import Tensor

from lightning_gather.losses._tiles import _triton_programs as programs
from lightning_gather.losses._tiles._interface import Logits, Pairs, Sums, Tile, Tiling
from lightning_gather.losses._tiles._torch_kernels import log_sum

TILING = Tiling(side=8192, kept_bytes=512 * 2**20)
WARPS = 8


def check_rows(rows: Tensor) -> None:
    if rows.dtype == torch.float64:
        raise TypeError('impl="triton" takes bfloat16, float16 and float32, but got float64.')
    if not rows.is_cuda and isinstance(programs.sigmoid, triton.JITFunction):
        raise ValueError(
            f'impl="triton" needs CUDA tensors, but got {rows.device.type} ones. To run its '
            "kernels on a CPU, slowly, start Python with TRITON_INTERPRET=1."
        )


class TritonKernels:
    """No kernel changes a tile before its weights are due, so a kept tile is like any other."""

    def __init__(self, logits: Logits, pairs: Pairs) -> None:
        self.tiling, self._logits, self._pairs = TILING, logits, pairs
        self._keys = None if pairs.keys is None else pairs.keys.int()
        self._softmax = {"targets": pairs.targets, "LABELS": pairs.keys_are_labels}
        self._half_weights = logits.rows.values.new_empty(0)

    def softmax_sums(self, tile: Tile) -> Sums:
        (height, width), (across, down) = tile.products.shape, _grid(tile)
        new = tile.products.new_empty
        by_row = new(across, height)
        by_column = new(down, width) if self._pairs.both_ways else None
        targeted = None if self._pairs.targets is None else new(down, across)
        outputs = {"by_row": by_row, "by_column": by_column, "targeted": targeted}
        self._launch(programs.softmax_sums, tile, **outputs, **self._softmax)
        return Sums(
            log_sum(by_row, 0, by_row),
            None if by_column is None else log_sum(by_column, 0, by_column),
            None if targeted is None else targeted.sum(),
        )

    def softmax_weights(self, tile: Tile, by_row: Tensor, by_column: Tensor | None) -> Tensor:
        weights = self._weights_for(tile)
        given = {"by_row": by_row, "by_column": by_column, "weights": weights}
        self._launch(programs.softmax_weights, tile, **given, **self._softmax)
        return weights

    def sigmoid(self, tile: Tile) -> tuple[Tensor, Tensor]:
        across, down = _grid(tile)
        sums, weights = tile.products.new_empty(across * down, 2), self._weights_for(tile)
        self._launch(programs.sigmoid, tile, bias=self._logits.bias, sums=sums, weights=weights)
        return sums.sum(0), weights

    def _weights_for(self, tile: Tile) -> Tensor:
        size = tile.products.numel()
        if self._logits.rows.factors is None:
            return tile.products
        if len(self._half_weights) < size:
            self._half_weights = self._half_weights.new_empty(size)
        return self._half_weights[:size].view_as(tile.products)

    def _launch(self, program: Any, tile: Tile, **arguments: Any) -> None:
        products, factors = tile.products, self._logits.rows.factors
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(products.device) if products.is_cuda else contextlib.nullcontext():
            program[_grid(tile)](
                products=products,
                row_factors=None if factors is None else factors[tile.rows],
                column_factors=self._logits.columns.factors,
                keys=self._keys,
                scale=self._logits.scale,
                first_twin=self._pairs.offset + tile.rows.start,
                first_column=tile.columns.start,
                height=products.shape[0],
                width=products.shape[1],
                num_warps=WARPS,
                **arguments,
            )


def _grid(tile: Tile) -> tuple[int, int]:
    """Blocks across come first, since only a grid's first extent may exceed 65,535."""
    height, width = tile.products.shape
    return -(-width // programs.COLUMNS.value), -(-height // programs.ROWS.value)
