"""The Triton program for tiles. Each instance makes one pass over one block of a tile.

Vectors span the tile's rows or its columns. A pointer that is None turns its feature off when the
program is compiled, so each kind of loss gets a kernel with only its own work in it.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from lightning_gather._similarity._interface import HALF_GAIN

ROWS, COLUMNS = tl.constexpr(64), tl.constexpr(128)  # of a block

_GAIN = tl.constexpr(HALF_GAIN)
_HIDDEN_LOGIT = tl.constexpr(-1e37)  # finite: it may be a maximum
_LOG2_E = tl.constexpr(1.4426950408889634)
# Uneven batches move these about, which must not compile the program again and again.
_VARYING = ["height", "width", "diagonal", "scale", "bias", "reference_scale", "ceilings"] + [
    f"{side}_{name}"
    for side in ("row", "column")
    for name in ("keys", "more_keys", "labels", "to_beat", "lse", "targets", "teacher_lse")
]
_VARYING += ["column_bias"]


@triton.jit(do_not_specialize=_VARYING)
def visit(
    # The tile. `stride` is a multiple of 16.
    products,
    reference,
    stride,
    height,
    width,
    # Its logits, and the reference's.
    scale,
    bias,
    column_bias,
    row_factors,
    column_factors,
    reference_scale,
    row_reference_factors,
    column_reference_factors,
    # The mask.
    diagonal,
    ceilings,
    row_keys,
    column_keys,
    row_more_keys,
    column_more_keys,
    row_labels,
    column_labels,
    # The first pass, which writes (blocks, k, length) sums.
    row_to_beat,
    column_to_beat,
    row_sums,
    column_sums,
    # The second pass, which writes weights, perhaps over the products, and sums for each block.
    row_lse,
    column_lse,
    row_targets,
    column_targets,
    row_teacher_lse,
    column_teacher_lse,
    weights,
    totals,
    TARGETS: tl.constexpr,
):
    across, down = tl.program_id(0), tl.program_id(1)
    rows, columns = down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < height, columns < width
    offsets = rows.to(tl.int64)[:, None] * stride + columns[None, :]
    # Taking the padding along keeps the loads and stores in whole vectors.
    in_memory = is_row[:, None] & (columns < stride)[None, :]

    factors = _factors(row_factors, column_factors, rows, columns, is_row, is_column)
    logits = tl.load(products + offsets, in_memory, 0.0) * factors * tl.load(scale)
    judged = logits
    if reference is not None:
        judged = tl.load(reference + offsets, in_memory, 0.0)
        judged *= _factors(
            row_reference_factors, column_reference_factors, rows, columns, is_row, is_column
        )
        judged *= tl.load(reference_scale)

    visible = is_row[:, None] & is_column[None, :] & (rows[:, None] + diagonal != columns[None, :])
    if ceilings is not None:
        visible &= judged <= tl.load(ceilings + rows, is_row, 0.0)[:, None]
    if row_keys is not None:  # Triton 3.2's interpreter has no `~`
        visible &= _are_equal(row_keys, column_keys, rows, columns, is_row, is_column) == 0
    if row_more_keys is not None:
        is_same = _are_equal(row_more_keys, column_more_keys, rows, columns, is_row, is_column)
        visible &= is_same == 0
    has_target = visible
    if row_labels is not None:
        has_target &= _are_equal(row_labels, column_labels, rows, columns, is_row, is_column)
    if bias is not None:
        logits += tl.load(bias)
    if column_bias is not None:
        logits += tl.load(column_bias + columns, is_column, 0.0)[None, :]
    logits = tl.where(visible, logits, _HIDDEN_LOGIT)

    if weights is None:
        _store_sums(row_sums, across, rows, height, logits, has_target, row_to_beat, TARGETS, 1)
        if column_sums is not None:
            _store_sums(
                column_sums, down, columns, width, logits, has_target, column_to_beat, TARGETS, 0
            )
    else:
        block = down.to(tl.int64) * tl.num_programs(0) + across
        if row_lse is None:
            terms, result = sigmoid(logits)
            tl.store(totals + 2 * block, tl.sum(terms))
            tl.store(totals + 2 * block + 1, tl.sum(result))
        else:
            result, terms = _softmax(
                logits, judged, has_target, row_lse, row_targets, row_teacher_lse, rows, is_row, 1
            )
            if column_lse is not None:
                more, more_terms = _softmax(
                    logits,
                    judged,
                    has_target,
                    column_lse,
                    column_targets,
                    column_teacher_lse,
                    columns,
                    is_column,
                    0,
                )
                result += more
                terms += more_terms
            result = tl.where(visible, result, 0.0)
            if row_teacher_lse is not None:
                tl.store(totals + block, tl.sum(tl.where(visible, terms, 0.0)))
        if row_factors is not None:
            result = result * factors * _GAIN
        tl.store(weights + offsets, result.to(weights.dtype.element_ty), in_memory)


@triton.jit
def _factors(row_factors, column_factors, rows, columns, is_row, is_column):
    factors = 1.0
    if row_factors is not None:
        of_rows = tl.load(row_factors + rows, is_row, 1.0)
        factors = of_rows[:, None] * tl.load(column_factors + columns, is_column, 1.0)[None, :]
    return factors


@triton.jit
def _are_equal(row_keys, column_keys, rows, columns, is_row, is_column):
    of_rows = tl.load(row_keys + rows, is_row, 0)
    return of_rows[:, None] == tl.load(column_keys + columns, is_column, 0)[None, :]


@triton.jit
def _store_sums(
    sums, block, at, length, logits, has_target, to_beat, TARGETS: tl.constexpr, AXIS: tl.constexpr
):
    inside = at < length
    kinds = 1 + 2 * TARGETS
    if to_beat is not None:
        kinds += 1
    out = sums + block.to(tl.int64) * kinds * length + at
    largest = tl.max(logits, AXIS)
    powers = tl.exp2(logits - tl.expand_dims(largest, AXIS))
    tl.store(out, largest + tl.log2(tl.sum(powers, AXIS)), inside)
    if TARGETS:
        tl.store(out + length, tl.sum(has_target.to(tl.float32), AXIS), inside)
        tl.store(out + 2 * length, tl.sum(tl.where(has_target, logits, 0.0), AXIS), inside)
    if to_beat is not None:
        is_reached = largest >= tl.load(to_beat + at, inside, 0.0)
        tl.store(out + (kinds - 1) * length, is_reached.to(tl.float32), inside)


@triton.jit
def _softmax(logits, taught, has_target, lse, targets, teacher_lse, at, inside, AXIS: tl.constexpr):
    """Probability less target, and the cross-entropy's terms where a teacher gives the targets."""
    logs = _log_probability(logits, lse, at, inside, AXIS)
    result, terms = tl.exp2(logs), logs
    if targets is not None:
        each = tl.expand_dims(tl.load(targets + at, inside, 0.0), AXIS)
        result -= tl.where(has_target, each, 0.0)
    if teacher_lse is not None:
        wanted = tl.exp2(_log_probability(taught, teacher_lse, at, inside, AXIS))
        result -= wanted
        terms = -wanted * logs
    return result, terms


@triton.jit
def _log_probability(logits, lse, at, inside, AXIS: tl.constexpr):
    # A fused multiply-add may leave a huge logit above the log-sum-exp that it gave when rounded.
    return tl.minimum(logits - tl.expand_dims(tl.load(lse + at, inside, 0.0), AXIS), 0.0)


@triton.jit
def sigmoid(logits):
    """``log2(1 + 2**logit)``, and the sigmoid."""
    small = tl.exp2(-tl.abs(logits))
    rounded = 1.0 + small
    inverse = 1.0 / rounded
    lost = (small - (rounded - 1.0)) * inverse  # what the rounding took from the logarithm
    terms = tl.maximum(logits, 0.0) + (tl.log2(rounded) + lost * _LOG2_E)
    return terms, tl.where(logits < 0, small * inverse, inverse)
