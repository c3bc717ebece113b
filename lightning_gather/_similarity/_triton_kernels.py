"""Both kinds of kernels in Triton: one pass over a tile, between the vendor's matrix products.

Blocks write sums of their own, which a second launch joins. With no atomics, results repeat bit for
bit.
"""

import contextlib
from typing import Any

import torch
import triton
from torch import Tensor

from lightning_gather._similarity import _torch_vectors
from lightning_gather._similarity import _triton_tile_programs as tile_programs
from lightning_gather._similarity import _triton_vector_programs as vector_programs
from lightning_gather._similarity._interface import (
    Logits,
    Operand,
    Prepared,
    ScoreMatrix,
    Softmax,
    Tile,
    Tiling,
)
from lightning_gather._similarity._products import HALF_DTYPES

TILING = Tiling(side=8192, kept_bytes=512 * 2**20)
WARPS = 8

_ELEMENTS = 4096  # that one instance of a vector program takes, unless a row has more
_NO_FEATURES = dict.fromkeys(tile_programs.visit.arg_names)


def launch(program: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    device = next(each.device for each in arguments.values() if isinstance(each, Tensor))
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        program[grid](**arguments, num_warps=WARPS)


def check_device(device: torch.device) -> None:
    if device.type != "cuda" and isinstance(tile_programs.visit, triton.JITFunction):
        raise ValueError(
            f'impl="triton" needs CUDA tensors, but got {device.type} ones. To run its kernels on '
            "a CPU, slowly, start Python with TRITON_INTERPRET=1."
        )


class TritonKernels:
    """No kernel changes a tile before its weights are due, so a kept tile is like any other."""

    alignment = 16

    def __init__(self, matrix: ScoreMatrix) -> None:
        self.matrix, self.tiling = matrix, TILING
        self._teacher = matrix.teacher and TritonKernels(matrix.teacher)
        logits, reference = matrix.logits, matrix.reference
        self._constants = _NO_FEATURES | {
            "scale": _on_device(logits.scale, logits.rows),
            "bias": _on_device(logits.bias, logits.rows) if matrix.kind == "sigmoid" else None,
            "reference_scale": reference and _on_device(reference.scale, logits.rows),
            "TARGETS": matrix.by_row is not None and matrix.by_row.targets is not None,
        }

    def product_scale(self, logits: Logits) -> float:
        return 1.0

    def add_sums(self, tile: Tile) -> None:
        if self._teacher:
            self._teacher.add_sums(tile.of_reference())
            tile = tile._replace(reference=None)
        arguments: dict[str, Tensor | None] = {}
        merges = []
        for (side, softmax), blocks in zip(_sides(self.matrix, tile), _grid(tile), strict=False):
            parts = softmax.sums.new_empty(blocks, *softmax.sums.shape)
            arguments |= {f"{side}_sums": parts, f"{side}_to_beat": softmax.to_beat}
            merges.append((parts, softmax.sums))
        self._visit(tile, arguments)
        for parts, sums in merges:
            _merge_sums(parts, sums, add=True)

    def weights(self, tile: Tile) -> tuple[Tensor, Tensor | None]:
        matrix, (across, down) = self.matrix, _grid(tile)
        values, factors = matrix.logits.rows
        weights = tile.products if factors is None else tile.empty(values.dtype)
        totals = None
        if matrix.kind != "softmax":
            totals = tile.products.new_empty(across * down, 2 if matrix.kind == "sigmoid" else 1)
        arguments = {"weights": weights, "totals": totals}
        for side, softmax in _sides(matrix, tile):
            arguments |= {f"{side}_lse": softmax.log_sum_exp, f"{side}_targets": softmax.targets}
        for side, softmax in _sides(matrix.teacher, tile) if matrix.teacher else ():
            arguments[f"{side}_teacher_lse"] = softmax.log_sum_exp
        self._visit(tile, arguments)
        return weights, None if totals is None else totals.sum(0)

    def _visit(self, tile: Tile, arguments: dict[str, Any]) -> None:
        matrix, mask, (height, width) = self.matrix, self.matrix.mask, tile.products.shape
        pairs: dict[str, Any] = dict(zip(("keys", "more_keys"), mask.keys, strict=False))
        pairs["labels"] = matrix.labels or (None, None)
        for name, logits in (("factors", matrix.logits), ("reference_factors", matrix.reference)):
            if logits:
                pairs[name] = logits.rows.factors, logits.columns.factors
        for name, (by_row, by_column) in pairs.items():
            if by_row is not None:  # a program knows no strides, and a caller's ids may have one
                arguments[f"row_{name}"] = by_row[tile.rows].contiguous()
                arguments[f"column_{name}"] = by_column[tile.columns].contiguous()
        if matrix.logits.column_bias is not None:
            arguments["column_bias"] = matrix.logits.column_bias[tile.columns].contiguous()
        shift = tile.rows.start - tile.columns.start
        arguments |= {
            "products": tile.products,
            "reference": tile.reference,
            "stride": tile.products.stride(0),
            "height": height,
            "width": width,
            "diagonal": width if mask.diagonal is None else mask.diagonal + shift,
            "ceilings": None if mask.ceilings is None else mask.ceilings[tile.rows],
        }
        launch(tile_programs.visit, _grid(tile), **self._constants | arguments)


class TritonVectors:
    def prepare(self, given: Tensor, dtype: torch.dtype, normalize: bool) -> Prepared:
        if not normalize:
            return _torch_vectors.prepare(given, dtype, normalize)
        values = given.new_empty(given.shape, dtype=dtype)
        divisors, lengths = (given.new_empty(len(given), dtype=torch.float32) for _ in range(2))
        factors = torch.empty_like(lengths) if dtype in HALF_DTYPES else None
        outputs = {"values": values, "factors": factors, "divisors": divisors, "lengths": lengths}
        _launch_by_rows(vector_programs.normalize, values, given=given.contiguous(), **outputs)
        return Prepared(Operand(values, factors), divisors, lengths)

    def pair_products(self, left: Operand, right: Operand) -> Tensor:
        out = left.values.new_empty(len(left.values), dtype=left.dtype)
        values = {"left": left.values, "right": right.values}
        factors = {"left_factors": left.factors, "right_factors": right.factors}
        _launch_by_rows(vector_programs.pair_products, left.values, **values, **factors, out=out)
        return out

    def pull_back(
        self,
        gradient: Tensor,
        prepared: Prepared,
        factor: Tensor | float,
        pairs: tuple[Operand, Tensor] | None,
    ) -> Tensor:
        (others, other_factors), weights = pairs or ((None, None), None)
        _launch_by_rows(
            vector_programs.pull_back,
            gradient,
            gradient=gradient,
            values=prepared.operand.values,
            factors=prepared.operand.factors,
            divisors=prepared.divisors,
            factor=_on_device(factor, prepared.operand),
            others=others,
            other_factors=other_factors,
            pair_weights=weights,
        )
        return gradient

    def add_positives(
        self,
        log_sums: Tensor,
        products: Tensor,
        scale: Tensor | float,
        offsets: Tensor | None,
        log_sum_exp: Tensor,
        by_pair: Tensor,
    ) -> None:
        count, length = log_sums.shape
        launch(
            vector_programs.add_positives,
            (-(-length // vector_programs.PAIRS.value),),
            log_sums=log_sums,
            products=products,
            scale=_on_device(scale, Operand(products)),
            offsets=offsets,
            log_sum_exp=log_sum_exp,
            by_pair=by_pair,
            sums_stride=log_sums.stride(0),
            out_stride=log_sum_exp.stride(0),
            pair_stride=by_pair.stride(0),
            length=length,
            SOFTMAXES=count,
        )

    def merge_sums(self, parts: Tensor, out: Tensor) -> None:
        _merge_sums(parts, out, add=False)


def _merge_sums(parts: Tensor, out: Tensor, *, add: bool) -> None:
    count, kinds, length = parts.shape
    grid = -(-length // vector_programs.POSITIONS.value), kinds
    strides = {"part_stride": parts.stride(0), "out_stride": out.stride(0)}
    sizes = {"count": count, "length": length}
    launch(vector_programs.merge_sums, grid, parts=parts, out=out, **sizes, **strides, ADD=add)


def _launch_by_rows(program: Any, like: Tensor, **arguments: Any) -> None:
    height, width = like.shape
    span = triton.next_power_of_2(max(width, 16))
    rows = max(1, _ELEMENTS // span)
    sizes = {"height": height, "width": width, "ROWS": rows, "SPAN": span}
    launch(program, (-(-height // rows),), **arguments, **sizes)


def _sides(matrix: ScoreMatrix, tile: Tile) -> list[tuple[str, Softmax]]:
    sides = ("row", matrix.by_row, tile.rows), ("column", matrix.by_column, tile.columns)
    return [(side, softmax.select(span)) for side, softmax, span in sides if softmax]


def _on_device(number: Tensor | float, like: Operand) -> Tensor:
    is_tensor = isinstance(number, Tensor)
    return number if is_tensor else like.values.new_full((), number, dtype=like.dtype)  # type: ignore[return-value, arg-type]


def _grid(tile: Tile) -> tuple[int, int]:
    """Blocks across come first, since only a grid's first extent may exceed 65,535."""
    height, width = tile.products.shape
    return -(-width // tile_programs.COLUMNS.value), -(-height // tile_programs.ROWS.value)
