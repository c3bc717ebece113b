"""The Triton programs. Each instance makes one pass over one block of a tile.

``keys``, ``targets`` and ``column_factors`` span all columns, and are indexed through
``first_column`` and ``first_twin``. The other vectors span the tile. A pointer that is None turns
its feature off when the program is compiled.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from lightning_gather.losses._tiles._interface import HALF_GAIN

ROWS, COLUMNS = tl.constexpr(64), tl.constexpr(128)  # of a block

_GAIN = tl.constexpr(HALF_GAIN)
_HIDDEN_LOGIT = tl.constexpr(-1e37)  # finite: it may be a maximum
_LOG2_E = tl.constexpr(1.4426950408889634)
_program = triton.jit(do_not_specialize=["first_twin", "height"])


@_program
def softmax_sums(
    products,
    row_factors,
    column_factors,
    keys,
    targets,
    scale,
    first_twin,
    first_column,
    height,
    width,
    by_row,  # out: (blocks across, height)
    by_column,  # out: (blocks down, width)
    targeted,  # out: (blocks down, blocks across)
    LABELS: tl.constexpr,
):
    rows, columns, offsets, inside = _block(height, width)
    twins, others = first_twin + rows, first_column + columns
    factors = _factors(row_factors, column_factors, rows, others, rows < height, columns < width)
    logits = _logits(products + offsets, inside, row_factors, factors, scale)
    visible, aimed = _roles(keys, twins, others, rows < height, columns < width, LABELS)
    if targets is not None:
        each = _targets(targets, by_column, twins, others, rows < height, columns < width)
        tl.store(targeted + _block_number(), tl.sum(tl.where(aimed, each * logits, 0.0)))
    logits = tl.where(visible, logits, _HIDDEN_LOGIT)
    across, down = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    tl.store(by_row + across * height + rows, _log_sum(logits, 1), rows < height)
    if by_column is not None:
        tl.store(by_column + down * width + columns, _log_sum(logits, 0), columns < width)


@_program
def softmax_weights(
    products,
    row_factors,
    column_factors,
    keys,
    targets,
    scale,
    first_twin,
    first_column,
    height,
    width,
    by_row,  # the normalisers
    by_column,
    weights,  # out; may be `products`
    LABELS: tl.constexpr,
):
    rows, columns, offsets, inside = _block(height, width)
    twins, others = first_twin + rows, first_column + columns
    factors = _factors(row_factors, column_factors, rows, others, rows < height, columns < width)
    logits = _logits(products + offsets, inside, row_factors, factors, scale)
    visible, aimed = _roles(keys, twins, others, rows < height, columns < width, LABELS)
    result = _probability(logits, tl.load(by_row + rows, rows < height, 0.0)[:, None])
    if by_column is not None:
        result += _probability(logits, tl.load(by_column + columns, columns < width, 0.0)[None, :])
    result = tl.where(visible, result, 0.0)
    if targets is not None:
        each = _targets(targets, by_column, twins, others, rows < height, columns < width)
        result -= tl.where(aimed, each, 0.0)
    _store_weights(weights + offsets, inside, row_factors, factors, result)


@_program
def sigmoid(
    products,
    row_factors,
    column_factors,
    keys,
    scale,
    bias,
    first_twin,
    first_column,
    height,
    width,
    sums,  # out: (blocks, 2)
    weights,  # out; may be `products`
):
    rows, columns, offsets, inside = _block(height, width)
    twins, others = first_twin + rows, first_column + columns
    factors = _factors(row_factors, column_factors, rows, others, rows < height, columns < width)
    logits = _logits(products + offsets, inside, row_factors, factors, scale) + bias
    visible, _ = _roles(keys, twins, others, rows < height, columns < width, False)
    logits = tl.where(visible, logits, _HIDDEN_LOGIT)
    small = tl.exp2(-tl.abs(logits))
    rounded = 1.0 + small
    inverse = 1.0 / rounded
    lost = (small - (rounded - 1.0)) * inverse  # what the rounding took from the logarithm
    terms = tl.maximum(logits, 0.0) + (tl.log2(rounded) + lost * _LOG2_E)
    result = tl.where(logits < 0, small * inverse, inverse)
    tl.store(sums + 2 * _block_number(), tl.sum(terms))
    tl.store(sums + 2 * _block_number() + 1, tl.sum(result))
    _store_weights(weights + offsets, inside, row_factors, factors, result)


@triton.jit
def _block(height, width):
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    offsets = rows.to(tl.int64)[:, None] * width + columns[None, :]
    return rows, columns, offsets, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def _block_number():
    return tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _factors(row_factors, column_factors, rows, others, is_row, is_column):
    factors = 1.0
    if row_factors is not None:
        of_rows = tl.load(row_factors + rows, is_row, 1.0)
        factors = of_rows[:, None] * tl.load(column_factors + others, is_column, 1.0)[None, :]
    return factors


@triton.jit
def _logits(products, inside, row_factors, factors, scale):
    logits = tl.load(products, inside, 0.0)
    if row_factors is not None:
        logits = logits * factors * scale
    return logits


@triton.jit
def _roles(keys, twins, others, is_row, is_column, LABELS: tl.constexpr):
    """The pairs that are visible, and those among them that a target applies to."""
    visible = is_row[:, None] & is_column[None, :] & (twins[:, None] != others[None, :])
    aimed = visible
    if keys is not None:
        of_rows = tl.load(keys + twins, is_row, 0)[:, None]
        of_columns = tl.load(keys + others, is_column, 0)[None, :]
        if LABELS:
            aimed = visible & (of_rows == of_columns)
        else:
            visible = visible & (of_rows != of_columns)
            aimed = visible
    return visible, aimed


@triton.jit
def _targets(targets, by_column, twins, others, is_row, is_column):
    each = tl.load(targets + twins, is_row, 0.0)[:, None]
    if by_column is not None:
        each = each + tl.load(targets + others, is_column, 0.0)[None, :]
    return each


@triton.jit
def _log_sum(logits, AXIS: tl.constexpr):
    largest = tl.max(logits, AXIS)
    return largest + tl.log2(tl.sum(tl.exp2(logits - tl.expand_dims(largest, AXIS)), AXIS))


@triton.jit
def _probability(logits, normalisers):
    # A fused multiply-add may leave a huge logit above the normaliser that it gave when rounded.
    return tl.exp2(tl.minimum(logits - normalisers, 0.0))


@triton.jit
def _store_weights(weights, inside, row_factors, factors, result):
    if row_factors is not None:
        result = result * factors * _GAIN
    tl.store(weights, result.to(weights.dtype.element_ty), inside)
