"""``TileKernels`` in plain torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._similarity._interface import (
    HALF_GAIN,
    Logits,
    ScoreMatrix,
    Softmax,
    Tile,
    Tiling,
)
from lightning_gather._similarity._sums import (
    LOG_SUM,
    REACHED,
    TARGET_COUNT,
    TARGET_LOGITS,
    hidden_logit,
    log_sum,
)
from lightning_gather._similarity._torch_vectors import log_add

# A tile stays in a core's cache. From 32 MiB, malloc maps fresh pages on every call, and faulting
# them in costs about as much as multiplying narrow vectors again.
CPU_TILING = Tiling(side=512, kept_bytes=30 * 2**20)
WIDE_CPU_TILING = Tiling(side=512, kept_bytes=256 * 2**20)
GPU_TILING = Tiling(side=4096, kept_bytes=512 * 2**20)  # a tile outlasts its kernel launches

_WIDE_FROM = 256
_LN_2 = math.log(2)
_LINEAR_FROM = 64  # from this logit on, log2(1 + 2**logit) is the logit, in float64 too


class TorchKernels:
    """Each method makes as few passes over a tile as it can, and in place.

    Masks are floats: a CPU compares into floats ten times as fast as it makes and applies bools.
    """

    def __init__(self, matrix: ScoreMatrix, *, is_teacher: bool = False) -> None:
        self.matrix, rows = matrix, matrix.logits.rows
        self._on_cpu = rows.values.is_cpu
        cpu_tiling = WIDE_CPU_TILING if rows.values.shape[1] >= _WIDE_FROM else CPU_TILING
        # cuBLAS has its fast kernels only for rows that are a multiple of 16 bytes apart.
        self.tiling, self.alignment = (cpu_tiling, 1) if self._on_cpu else (GPU_TILING, 8)
        self._teacher = matrix.teacher and TorchKernels(matrix.teacher, is_teacher=True)
        self._has_targets = matrix.by_row is not None and matrix.by_row.targets is not None
        self._shift = _common_shift(matrix.logits)
        # Or else a kept tile holds the shifted exponentials.
        self._keeps_logits = bool(
            is_teacher or self._teacher or (self._has_targets and not matrix.labels)
        )
        self._hidden_logit = hidden_logit(rows.dtype)
        self._keys = [_comparable(keys, rows.dtype) for keys in matrix.mask.keys]
        self._labels = matrix.labels and _comparable(matrix.labels, rows.dtype)
        self._spares: dict[int, Tensor] = {}
        self._selected: dict[tuple[int, int, int], Softmax] = {}

    def product_scale(self, logits: Logits) -> float:
        is_free = logits.rows.factors is None and not isinstance(logits.scale, Tensor)
        return float(logits.scale) if is_free else 1.0

    def add_sums(self, tile: Tile) -> None:
        if self._teacher:
            self._teacher.add_sums(tile.of_reference())
        logits, sides = self._masked_logits(tile), self._sides(tile)
        if self._has_targets:
            has_target = self._has_target(tile)
            for softmax, dim in sides:
                softmax.sums[TARGET_COUNT].add_(has_target.sum(dim))
            has_target.mul_(logits)
            for softmax, dim in sides:
                softmax.sums[TARGET_LOGITS].add_(has_target.sum(dim))
        for softmax, dim in sides:
            if softmax.to_beat is not None:
                softmax.sums[REACHED].add_(logits.amax(dim) >= softmax.to_beat)
        if self._shift is None:
            parts = [log_sum(logits, dim, self._spare(tile)) for _, dim in sides]
        else:
            powers = self._powers(logits, self._spare(tile) if self._keeps_logits else logits)
            parts = [powers.sum(dim).log2_() for _, dim in sides]
            parts = [part.add_(self._shift) for part in parts] if self._shift else parts
        for (softmax, _), part in zip(sides, parts, strict=True):
            so_far = softmax.sums[LOG_SUM]
            log_add(so_far, part, so_far)

    def weights(self, tile: Tile) -> tuple[Tensor, Tensor | None]:
        if not tile.is_kept:
            self._masked_logits(tile)
        sums = None
        if self.matrix.kind == "sigmoid":
            sums = self._sigmoid(tile)
        elif self._teacher:
            sums = self._distillation(tile, self._teacher)
        else:
            self._softmax(tile)
        (values, by_row), by_column = self.matrix.logits.rows, self.matrix.logits.columns.factors
        if by_row is None or by_column is None:
            return tile.products, sums
        weights = tile.products.mul_(by_row[tile.rows, None] * HALF_GAIN)
        return torch.mul(weights, by_column[tile.columns], out=tile.empty(values.dtype)), sums

    def _softmax(self, tile: Tile) -> None:
        weights, sides = tile.products, self._sides(tile)
        has_target = self._has_target(tile) if self._has_targets else None
        by_row, *by_column = [softmax.log_sum_exp.unsqueeze(dim) for softmax, dim in sides]
        if self._shift is not None:
            if self._keeps_logits or not tile.is_kept:
                self._powers(weights, weights)
            inverse = torch.rsub(by_row, self._shift).exp2_()
            if by_column:
                of_columns = torch.rsub(by_column[0], self._shift).exp2_()
                inverse = torch.add(inverse, of_columns, out=self._spare(tile))
            weights.mul_(inverse)
        elif by_column:
            in_columns = torch.sub(weights, by_column[0], out=self._spare(tile)).exp2_()
            weights.sub_(by_row).exp2_().add_(in_columns)
        else:
            weights.sub_(by_row).exp2_()
        for softmax, dim in sides:
            if has_target is not None and softmax.targets is not None:
                weights.addcmul_(has_target, softmax.targets.unsqueeze(dim), value=-1)

    def _distillation(self, tile: Tile, teacher: "TorchKernels") -> Tensor:
        taught = tile.of_reference()
        if not tile.is_kept:
            teacher._masked_logits(taught)
        sides = list(zip(self._sides(tile), teacher._sides(taught), strict=True))
        sums, spare = [], self._spare(tile, 1)
        for (own, dim), (other, _) in reversed(sides):  # the rows come last, and work in place
            is_last = dim == 1
            logs = tile.products if is_last else self._spare(tile)
            targets = taught.products if is_last else spare
            torch.sub(tile.products, own.log_sum_exp.unsqueeze(dim), out=logs)
            torch.sub(taught.products, other.log_sum_exp.unsqueeze(dim), out=targets).exp2_()
            sums.append(torch.mul(logs, targets, out=teacher._spare(tile)).sum())
            logs.exp2_().sub_(targets)
        if len(sides) > 1:
            tile.products.add_(self._spare(tile))
        return torch.stack(sums).sum(0, keepdim=True).neg_()

    def _sigmoid(self, tile: Tile) -> Tensor:
        values = tile.products.add_(self.matrix.logits.bias)
        if self._on_cpu:
            total = self._sigmoid_without_log1p(tile)
        else:
            total = F.softplus(values.mul_(_LN_2), threshold=_LINEAR_FROM).sum() / _LN_2
            values.sigmoid_()
        return torch.stack([total, values.sum()])

    def _sigmoid_without_log1p(self, tile: Tile) -> Tensor:
        """On a CPU, ``log1p`` takes as long as all three products of a tile."""
        values, sums, lost = tile.products, self._spare(tile), self._spare(tile, 1)
        excess: Tensor | float = 0.0
        if self.matrix.logits.largest + self.matrix.logits.bias > _LINEAR_FROM:
            excess = torch.sub(values, _LINEAR_FROM, out=sums).relu_().sum()
            values.clamp_(max=_LINEAR_FROM)
        torch.add(values.exp2_(), 1, out=sums)
        # To first order, this is what rounding the sums took from their logarithms.
        torch.sub(sums, 1, out=lost)
        torch.sub(values, lost, out=lost).div_(sums)
        values.div_(sums)
        return sums.log2_().sum() + lost.sum() / _LN_2 + excess

    def _sides(self, tile: Tile) -> list[tuple[Softmax, int]]:
        """The tile's part of each softmax, and the dimension that it sums over."""
        sides = []
        for softmax, span, dim in (
            (self.matrix.by_row, tile.rows, 1),
            (self.matrix.by_column, tile.columns, 0),
        ):
            if softmax:
                # Once for all tiles of a span: on a CPU, views take a few percent of a tile.
                if (key := (dim, span.start, span.stop)) not in self._selected:
                    self._selected[key] = softmax.select(span)
                sides.append((self._selected[key], dim))
        return sides

    def _masked_logits(self, tile: Tile) -> Tensor:
        logits, mask = _apply_scale(tile, self.matrix.logits), self.matrix.mask
        if mask.ceilings is not None:
            judged = logits if mask.guide is None else _apply_scale(tile.of_reference(), mask.guide)
            is_above = torch.gt(judged, mask.ceilings[tile.rows, None], out=self._spare(tile))
            logits.add_(is_above, alpha=self._hidden_logit)
        if (bias := self.matrix.logits.column_bias) is not None:
            logits.add_(bias[tile.columns])
        for keys in self._keys:
            logits.add_(_are_equal(tile, keys, self._spare(tile)), alpha=self._hidden_logit)
        self._fill_diagonal(tile, logits, self._hidden_logit)
        return logits

    def _has_target(self, tile: Tile) -> Tensor:
        if not self._labels:
            return torch.gt(tile.products, self._hidden_logit / 2, out=self._spare(tile, 1))
        has_target = _are_equal(tile, self._labels, self._spare(tile, 1))
        self._fill_diagonal(tile, has_target, 0)
        return has_target

    def _fill_diagonal(self, tile: Tile, values: Tensor, filling: float) -> None:
        if self.matrix.mask.diagonal is not None:
            diagonal = self.matrix.mask.diagonal + tile.rows.start - tile.columns.start
            if -values.shape[0] < diagonal < values.shape[1]:
                values.diagonal(diagonal).fill_(filling)

    def _powers(self, logits: Tensor, out: Tensor) -> Tensor:
        shifted = torch.sub(logits, self._shift, out=out) if self._shift else logits
        return torch.exp2(shifted, out=out)

    def _spare(self, tile: Tile, number: int = 0) -> Tensor:
        """Memory in the shape of the tile, the same from call to call."""
        like = tile.products
        if number not in self._spares or self._spares[number].numel() < like.numel():
            self._spares[number] = like.new_empty(like.numel())
        return self._spares[number][: like.numel()].view(like.shape)


def _apply_scale(tile: Tile, logits: Logits) -> Tensor:
    """Finish what ``product_scale`` left."""
    by_row, by_column = logits.rows.factors, logits.columns.factors
    if by_row is not None and by_column is not None:
        tile.products.mul_(by_row[tile.rows, None] * logits.scale).mul_(by_column[tile.columns])
    elif isinstance(logits.scale, Tensor):
        tile.products.mul_(logits.scale)
    return tile.products


def _comparable(keys: tuple[Tensor, Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """On a CPU, floats that are equal where the keys are."""
    by_row, by_column = keys
    if not by_row.is_cpu or len(by_row) + len(by_column) > 2**24:
        return keys
    codes = torch.cat(keys).unique(return_inverse=True)[1].to(dtype)
    return codes[: len(by_row)], codes[len(by_row) :]


def _are_equal(tile: Tile, keys: tuple[Tensor, Tensor], out: Tensor) -> Tensor:
    return torch.eq(keys[0][tile.rows, None], keys[1][tile.columns], out=out)


def _common_shift(logits: Logits) -> float | None:
    """A shift under which one exponential serves rows and columns alike, if there is one.

    No shifted logit may come near overflow, and every softmax's sum must stay so far above
    underflow that the terms lost to it do not count.
    """
    reach = -0.62 * math.log2(torch.finfo(logits.rows.dtype).tiny)  # 78 of float32's 126
    if logits.largest - logits.lowest_log_sum_exp <= 2 * reach and logits.largest <= 4 * reach:
        return max(0.0, logits.largest - reach)
    return None
