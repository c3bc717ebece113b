"""The Triton programs around the tiles. Each does in one launch what takes torch five to ten.

An instance takes ``ROWS`` whole rows of contiguous matrices. A pointer that is None turns its
feature off when the program is compiled.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from lightning_gather._similarity._triton_tile_programs import sigmoid

PARTS, POSITIONS = tl.constexpr(32), tl.constexpr(64)  # that `merge_sums` takes at a time
PAIRS = tl.constexpr(256)  # and `add_positives`

_HIDDEN_LOGIT = tl.constexpr(-1e37)
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit(do_not_specialize=["height"])
def normalize(
    given, values, factors, divisors, lengths, height, width, ROWS: tl.constexpr, SPAN: tl.constexpr
):
    rows, offsets, inside = _rows(height, width, ROWS, SPAN)
    vectors = tl.load(given + offsets, inside, 0.0).to(tl.float32)
    length = tl.sqrt_rn(tl.sum(vectors * vectors, 1))
    length = tl.where(length == 0, 1.0, length)
    tl.store(lengths + rows, length, rows < height)
    divisor = length
    if factors is not None:  # the next power of two, by which dividing rounds nothing
        exponent = length.to(tl.int32, bitcast=True) & 0x7F800000
        divisor = 2 * exponent.to(tl.float32, bitcast=True)
        tl.store(factors + rows, tl.div_rn(divisor, length), rows < height)
    tl.store(divisors + rows, divisor, rows < height)
    vectors = vectors * tl.div_rn(tl.full([ROWS], 1.0, tl.float32), divisor)[:, None]
    tl.store(values + offsets, vectors.to(values.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["height"])
def pair_products(
    left,
    right,
    left_factors,
    right_factors,
    out,
    height,
    width,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
):
    rows, offsets, inside = _rows(height, width, ROWS, SPAN)
    first = tl.load(left + offsets, inside, 0.0).to(tl.float32)
    products = tl.sum(first * tl.load(right + offsets, inside, 0.0).to(tl.float32), 1)
    products *= _factors(left_factors, rows, height) * _factors(right_factors, rows, height)
    tl.store(out + rows, products, rows < height)


@triton.jit(do_not_specialize=["height", "factor", "pair_weights"])
def pull_back(
    gradient,
    values,
    factors,
    divisors,
    factor,
    others,
    other_factors,
    pair_weights,
    height,
    width,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
):
    rows, offsets, inside = _rows(height, width, ROWS, SPAN)
    result, own = tl.load(gradient + offsets, inside, 0.0), _factors(factors, rows, height)
    if others is not None:
        weights = tl.load(pair_weights + rows, rows < height, 0.0)
        weights *= own * _factors(other_factors, rows, height)
        result += weights[:, None] * tl.load(others + offsets, inside, 0.0).to(tl.float32)
    if divisors is not None:  # only the part across a vector changes its direction
        vectors = tl.load(values + offsets, inside, 0.0).to(tl.float32)
        result -= (tl.sum(result * vectors, 1) * own * own)[:, None] * vectors
        result /= tl.load(divisors + rows, rows < height, 1.0)[:, None]
    tl.store(gradient + offsets, result * tl.load(factor), inside)


# Uneven batches move all of these about, which must not compile the program again and again.
_SPANS = ["log_sums", "products", "scale", "offsets", "log_sum_exp", "by_pair"]


@triton.jit(do_not_specialize=[*_SPANS, "sums_stride", "out_stride", "pair_stride", "length"])
def add_positives(
    log_sums,
    products,
    scale,
    offsets,
    log_sum_exp,
    by_pair,
    sums_stride,
    out_stride,
    pair_stride,
    length,
    SOFTMAXES: tl.constexpr,
):
    at = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    inside = at < length
    positives = tl.load(products + at, inside, 0.0) * tl.load(scale)
    if offsets is not None:
        positives += tl.load(offsets + at, inside, 0.0)
    terms, slopes = tl.zeros([PAIRS], tl.float32), tl.zeros([PAIRS], tl.float32)
    for softmax in tl.static_range(SOFTMAXES):
        others = tl.load(log_sums + softmax * sums_stride + at, inside, 0.0)
        bits, probability = sigmoid(others - positives)
        rest = tl.log2(1.0 + tl.exp2(-tl.abs(others - positives)))
        tl.store(
            log_sum_exp + softmax * out_stride + at, tl.maximum(others, positives) + rest, inside
        )
        terms += bits * _LN_2
        slopes -= probability
    tl.store(by_pair + at, terms, inside)
    tl.store(by_pair + pair_stride + at, slopes, inside)


@triton.jit(do_not_specialize=["parts", "out", "count", "part_stride", "out_stride", "length"])
def merge_sums(parts, out, count, part_stride, out_stride, length, ADD: tl.constexpr):
    """The grid's second axis is the kind of sum. With ``ADD``, ``out`` is one more part."""
    at, kind = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS), tl.program_id(1)
    inside, is_log = at < length, kind == 0
    nothing = tl.where(is_log, _HIDDEN_LOGIT, 0.0)
    sink = out + kind.to(tl.int64) * out_stride + at
    total = tl.zeros([POSITIONS], tl.float32) + nothing
    if ADD:
        total = tl.load(sink, inside, 0.0)
    start = 0
    while start < count:
        numbers = start + tl.arange(0, PARTS)
        offsets = numbers.to(tl.int64)[:, None] * part_stride + kind * length + at[None, :]
        is_part = (numbers < count)[:, None] & inside[None, :]
        more = tl.where(is_part, tl.load(parts + offsets, is_part, 0.0), nothing)
        if is_log:
            largest = tl.maximum(total, tl.max(more, 0))
            powers = tl.exp2(total - largest) + tl.sum(tl.exp2(more - largest[None, :]), 0)
            total = largest + tl.log2(powers)
        else:
            total += tl.sum(more, 0)
        start += PARTS
    tl.store(sink, total, inside)


@triton.jit
def _rows(height, width, ROWS: tl.constexpr, SPAN: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, SPAN)
    offsets = rows.to(tl.int64)[:, None] * width + columns[None, :]
    return rows, offsets, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def _factors(factors, rows, height):
    result = 1.0
    if factors is not None:
        result = tl.load(factors + rows, rows < height, 1.0)
    return result
