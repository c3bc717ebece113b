"""The tile kernels in plain torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather.losses._tiles._interface import HALF_GAIN, Logits, Pairs, Sums, Tile, Tiling

# A tile stays in a core's cache. From 32 MiB, malloc maps fresh pages on every call, and faulting
# them in costs about as much as multiplying narrow vectors again.
CPU_TILING = Tiling(side=512, kept_bytes=30 * 2**20)
WIDE_CPU_TILING = Tiling(side=512, kept_bytes=256 * 2**20)
GPU_TILING = Tiling(side=4096, kept_bytes=512 * 2**20)  # a tile outlasts its kernel launches

_WIDE_FROM = 256
_LN_2 = math.log(2)
_LINEAR_FROM = 64  # from this logit on, log2(1 + 2**logit) is the logit, in float64 too


class TorchKernels:
    """Each method makes as few passes over a tile as it can, and in place."""

    def __init__(self, logits: Logits, pairs: Pairs) -> None:
        self._logits, self._pairs = logits, pairs
        self._on_cpu = logits.rows.values.is_cpu
        cpu_tiling = WIDE_CPU_TILING if logits.rows.values.shape[1] >= _WIDE_FROM else CPU_TILING
        self.tiling = cpu_tiling if self._on_cpu else GPU_TILING
        self._shift = _common_shift(logits)
        self._hidden_logit = torch.finfo(logits.rows.dtype).min / 8  # finite: it may be a maximum
        self._spares: dict[tuple[int, torch.dtype], Tensor] = {}
        # A CPU compares floats into floats ten times as fast as it makes and applies a bool mask.
        self._keys = pairs.keys
        if pairs.keys is not None and len(pairs.keys) <= 2**24:
            self._keys = pairs.keys.to(logits.rows.dtype)

    def softmax_sums(self, tile: Tile) -> Sums:
        values, targeted = self._apply_factors(tile), None
        if self._pairs.targets is not None:
            targeted = self._targets(tile, self._pairs.targets).mul_(values).sum()
        self._prepare_softmax(tile)
        by_column = self._log_sum(tile, 0) if self._pairs.both_ways else None
        return Sums(self._log_sum(tile, 1), by_column, targeted)

    def softmax_weights(self, tile: Tile, by_row: Tensor, by_column: Tensor | None) -> Tensor:
        weights, by_row = tile.products, by_row[:, None]
        if not tile.is_kept:
            self._apply_factors(tile)
            self._prepare_softmax(tile)
        if self._shift is not None:
            inverse = (self._shift - by_row).exp2_()
            if by_column is not None:
                of_columns = (self._shift - by_column).exp2_()
                inverse = torch.add(inverse, of_columns, out=self._spare(tile))
            weights.mul_(inverse)
        elif by_column is None:
            weights.sub_(by_row).exp2_()
        else:
            in_columns = torch.sub(weights, by_column, out=self._spare(tile)).exp2_()
            weights.sub_(by_row).exp2_().add_(in_columns)
        if self._pairs.targets is not None:
            weights.sub_(self._targets(tile, self._pairs.targets))
        return self._as_operand(tile)

    def sigmoid(self, tile: Tile) -> tuple[Tensor, Tensor]:
        values = self._apply_factors(tile).add_(self._logits.bias)
        self._hide(tile)
        if self._on_cpu:
            total = self._sigmoid_without_log1p(tile)
        else:
            total = F.softplus(values.mul_(_LN_2), threshold=_LINEAR_FROM).sum() / _LN_2
            values.sigmoid_()
        return torch.stack([total, values.sum()]), self._as_operand(tile)

    def _sigmoid_without_log1p(self, tile: Tile) -> Tensor:
        """On a CPU, ``log1p`` takes as long as all three products of a tile."""
        values, sums, lost = tile.products, self._spare(tile), self._spare(tile, 1)
        excess: Tensor | float = 0.0
        if self._logits.largest + self._logits.bias > _LINEAR_FROM:
            excess = torch.sub(values, _LINEAR_FROM, out=sums).relu_().sum()
            values.clamp_(max=_LINEAR_FROM)
        torch.add(values.exp2_(), 1, out=sums)
        # To first order, this is what rounding the sums took from their logarithms.
        torch.sub(sums, 1, out=lost)
        torch.sub(values, lost, out=lost).div_(sums)
        values.div_(sums)
        return sums.log2_().sum() + lost.sum() / _LN_2 + excess

    def _prepare_softmax(self, tile: Tile) -> None:
        """Turn the logits into shifted exponentials, or leave them where no one shift is safe."""
        self._hide(tile)
        if self._shift:
            tile.products.sub_(self._shift)
        if self._shift is not None:
            tile.products.exp2_()

    def _log_sum(self, tile: Tile, dim: int) -> Tensor:
        if self._shift is not None:
            log_sums = tile.products.sum(dim).log2_()
            return log_sums.add_(self._shift) if self._shift else log_sums
        return log_sum(tile.products, dim, self._spare(tile))

    def _hide(self, tile: Tile) -> None:
        if self._keys is None or self._pairs.keys_are_labels:
            self._fill_twins(tile, tile.products, self._hidden_logit)
        else:
            tile.products.add_(self._compare_keys(tile, equal=True), alpha=self._hidden_logit)

    def _targets(self, tile: Tile, by_column: Tensor) -> Tensor:
        targets, by_row = self._spare(tile, 1), self._of_rows(tile, by_column)
        if self._pairs.both_ways:
            torch.add(by_row, by_column[tile.columns], out=targets)
        else:
            targets.copy_(by_row)
        if self._keys is not None:
            targets.mul_(self._compare_keys(tile, equal=self._pairs.keys_are_labels))
        self._fill_twins(tile, targets, 0)
        return targets

    def _compare_keys(self, tile: Tile, *, equal: bool) -> Tensor:
        assert self._keys is not None
        by_row, by_column = self._of_rows(tile, self._keys), self._keys[tile.columns]
        return (torch.eq if equal else torch.ne)(by_row, by_column, out=self._spare(tile))

    def _of_rows(self, tile: Tile, by_column: Tensor) -> Tensor:
        offset = self._pairs.offset
        return by_column[offset + tile.rows.start : offset + tile.rows.stop, None]

    def _fill_twins(self, tile: Tile, values: Tensor, filling: float) -> None:
        diagonal = self._pairs.offset + tile.rows.start - tile.columns.start
        if -values.shape[0] < diagonal < values.shape[1]:
            values.diagonal(diagonal).fill_(filling)

    def _apply_factors(self, tile: Tile) -> Tensor:
        by_row, by_column = self._logits.rows.factors, self._logits.columns.factors
        if by_row is None or by_column is None:
            return tile.products
        by_row = by_row[tile.rows, None] * self._logits.scale
        return tile.products.mul_(by_row).mul_(by_column[tile.columns])

    def _as_operand(self, tile: Tile) -> Tensor:
        (values, by_row), by_column = self._logits.rows, self._logits.columns.factors
        if by_row is None or by_column is None:
            return tile.products
        weights = tile.products.mul_(by_row[tile.rows, None] * HALF_GAIN)
        return torch.mul(weights, by_column[tile.columns], out=self._spare(tile, 0, values.dtype))

    def _spare(self, tile: Tile, number: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """Memory in the shape of the tile, the same from call to call."""
        like = tile.products
        key = number, dtype or like.dtype
        if key not in self._spares or len(self._spares[key]) < like.numel():
            self._spares[key] = like.new_empty(like.numel(), dtype=key[1])
        return self._spares[key][: like.numel()].view_as(like)


def log_sum(logits: Tensor, dim: int, spare: Tensor) -> Tensor:
    """``logsumexp`` in base 2. A CPU's ``exp``, unlike ``exp2``, crawls where it underflows."""
    largest = logits.amax(dim, keepdim=True)
    return torch.sub(logits, largest, out=spare).exp2_().sum(dim).log2_().add_(largest.view(-1))


def _common_shift(logits: Logits) -> float | None:
    """A shift under which one exponential serves rows and columns alike, if there is one.

    No shifted logit may come near overflow, and every normaliser must stay so far above underflow
    that the terms lost to it do not count.
    """
    reach = -0.62 * math.log2(torch.finfo(logits.rows.dtype).tiny)  # 78 of float32's 126
    if logits.largest - logits.lowest_normaliser <= 2 * reach and logits.largest <= 4 * reach:
        return max(0.0, logits.largest - reach)
    return None
