"""Small cases of each kind of kernel, on which two implementations can be compared.

They draw no random number, and their products are exact, so that no mask hangs on rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather._similarity._interface import (
    Logits,
    LossKind,
    Mask,
    Operand,
    ScoreMatrix,
    Softmax,
    TileKernels,
    VectorKernels,
)
from lightning_gather._similarity._loop import TileLoop
from lightning_gather._similarity._products import HALF_DTYPES
from lightning_gather._similarity._sums import LOG_SUM, REACHED, new_sums

_ROWS, _COLUMNS = 70, 150  # several blocks each way, and no whole number of them


class TileKind(NamedTuple):
    """What decides the program that a score matrix's tiles are compiled to."""

    dtype: torch.dtype
    softmaxes: int = 0
    keys: int = 0
    has_ceilings: bool = False
    has_targets: bool = False
    has_labels: bool = False
    has_to_beat: bool = False
    guide_dtype: torch.dtype | None = None
    teacher_dtype: torch.dtype | None = None
    has_column_bias: bool = False

    @classmethod
    def of(cls, matrix: ScoreMatrix) -> "TileKind":
        mask, by_row = matrix.mask, matrix.by_row
        return cls(
            matrix.logits.rows.values.dtype,
            (by_row is not None) + (matrix.by_column is not None),
            len(mask.keys),
            mask.ceilings is not None,
            by_row is not None and by_row.targets is not None,
            matrix.labels is not None,
            by_row is not None and by_row.to_beat is not None,
            mask.guide.rows.values.dtype if mask.guide else None,
            matrix.teacher.logits.rows.values.dtype if matrix.teacher else None,
            matrix.logits.column_bias is not None,
        )

    def run(
        self, kernels: Callable[[ScoreMatrix], TileKernels], device: torch.device
    ) -> list[Tensor]:
        """All that both passes compute for the sample."""
        matrix = self._sample(device)
        loop, strip = TileLoop([kernels(matrix)], _ROWS), slice(0, _ROWS)
        matrices = [matrix, matrix.teacher] if matrix.teacher else [matrix]
        softmaxes = [side for each in matrices for side in (each.by_row, each.by_column) if side]
        if softmaxes:
            loop.add_sums(strip)
        for softmax in softmaxes:
            softmax.log_sum_exp.copy_(softmax.sums[LOG_SUM].clamp_(min=-100))
            if self.has_to_beat:
                softmax.sums[REACHED].sign_()
        results = loop.add_gradients(strip), matrix.row_gradient, matrix.column_gradient
        sums = [each for softmax in softmaxes for each in softmax.sums]
        return sums + [each for each in results if each is not None]

    def _sample(self, device: torch.device) -> ScoreMatrix:
        like = torch.empty(0, dtype=torch.float32, device=device)

        def logits(dtype: torch.dtype, width: int) -> Logits:
            rows, columns = (_operand(n, width, dtype, device) for n in (_ROWS, _COLUMNS))
            return Logits(rows, columns, like.new_full((), 2.0), like.new_full((), -1.0))

        def keys(period: int) -> tuple[Tensor, Tensor]:
            every = torch.arange(_COLUMNS, device=device) % period * 2**40
            return every[3 : 3 + _ROWS], every

        def softmax(length: int) -> Softmax:
            sums = new_sums(like, 1, length, targets=self.has_targets, to_beat=self.has_to_beat)
            targets = like.new_full((length,), 0.01) if self.has_targets else None
            to_beat = like.new_full((length,), 2.3) if self.has_to_beat else None
            return Softmax(sums[0], like.new_empty(length), targets, to_beat)

        def scores(dtype: torch.dtype, width: int) -> ScoreMatrix:
            by_row = softmax(_ROWS) if self.softmaxes else None
            by_column = softmax(_COLUMNS) if self.softmaxes > 1 else None
            kind: LossKind = "softmax" if self.softmaxes else "sigmoid"
            return ScoreMatrix(kind, logits(dtype, width), Mask(), by_row, by_column)

        mask = Mask(
            None if self.teacher_dtype else 3,
            (keys(7), keys(11))[: self.keys],
            like.new_full((_ROWS,), 0.7) if self.has_ceilings else None,
            logits(self.guide_dtype, 16) if self.guide_dtype else None,
        )
        matrix = scores(self.dtype, 8)
        bias = (
            (torch.arange(_COLUMNS, device=device) % 9).float() / 4
            if self.has_column_bias
            else None
        )
        return matrix._replace(
            kind="distillation" if self.teacher_dtype else matrix.kind,
            logits=matrix.logits._replace(column_bias=bias),
            mask=mask,
            labels=keys(5) if self.has_labels else None,
            teacher=scores(self.teacher_dtype, 16) if self.teacher_dtype else None,
            row_gradient=like.new_zeros(_ROWS, 8),
            column_gradient=like.new_zeros(_COLUMNS, 8),
        )


class VectorKind(NamedTuple):
    """What decides the programs that a matrix of embeddings is compiled to."""

    dtype: torch.dtype
    given_dtype: torch.dtype
    width: int
    normalize: bool

    def run(self, kernels: VectorKernels, device: torch.device) -> list[Tensor]:
        given = _operand(_ROWS, self.width, self.given_dtype, device).values
        prepared, other = (
            kernels.prepare(x, self.dtype, self.normalize) for x in (given, given.flip(0))
        )
        products = kernels.pair_products(prepared.operand, other.operand)
        gradients = [
            kernels.pull_back(given.roll(1, 0).float(), prepared, 0.5, pairs)
            for pairs in (None, (other.operand, products))
        ]
        parts = _operand(40, 2 * _ROWS, torch.float32, device).values.view(40, 2, _ROWS)
        kernels.merge_sums(parts, merged := torch.empty_like(parts[0]))
        results = [prepared.operand.values.float(), prepared.lengths, products, *gradients, merged]
        results.append(
            kernels.pair_products(Operand(given.float()), Operand(prepared.operand.values))
        )
        for offsets in (None, parts[2, 1]):
            outputs = torch.empty_like(parts[:2]).unbind()
            kernels.add_positives(parts[:2, 0], parts[2, 0], 4.0, offsets, *outputs)
            results += outputs
        return results


def agree(actual: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> bool:
    """Up to the rounding of weights in ``dtype``. This waits for the device once."""
    allowed = max(1e-4, 2 * torch.finfo(dtype).eps)
    pairs = zip(actual, expected, strict=True)
    return bool(torch.stack([(x - y).norm() <= allowed * y.norm() for x, y in pairs]).all())


def _operand(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Operand:
    steps = torch.arange(rows * width, device=device).view(rows, width)
    values = ((steps * steps + rows) % 1009 % 13 - 6).to(dtype) / 8
    factors = 1 + (steps[:, 0] % 3 == 0).float() / 2
    return Operand(values, factors if dtype in HALF_DTYPES else None)
