"""``VectorKernels`` in plain torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._precision import accumulation_dtype, unit_rows
from lightning_gather._similarity._interface import Operand, Prepared
from lightning_gather._similarity._products import HALF_DTYPES
from lightning_gather._similarity._sums import LOG_SUM, log_sum

_LINEAR_FROM = 40  # from here on, log(1 + exp(x)) is x, in float64 too


def prepare(given: Tensor, dtype: torch.dtype, normalize: bool) -> Prepared:
    is_half = dtype in HALF_DTYPES
    if normalize and not is_half:
        values, lengths = unit_rows(given.to(dtype).contiguous())
        return Prepared(Operand(values), lengths.view(-1), lengths.view(-1))
    values = given if normalize else given.to(dtype).contiguous()
    lengths = torch.linalg.vector_norm(values, dim=1, dtype=accumulation_dtype(dtype))
    if not normalize:
        return Prepared(
            Operand(values, torch.ones_like(lengths) if is_half else None), None, lengths
        )
    # Dividing by a power of two rounds nothing. The factors are the rest of the length.
    fractions = torch.frexp(lengths.masked_fill_(lengths == 0, 1)).mantissa
    divisors = lengths / fractions
    values = torch.div(given, divisors[:, None], out=given.new_empty(given.shape, dtype=dtype))
    return Prepared(Operand(values, fractions.reciprocal_()), divisors, lengths)


def pair_products(left: Operand, right: Operand) -> Tensor:
    products = (left.values.to(left.dtype) * right.values).sum(1)
    for factors in (left.factors, right.factors):
        if factors is not None:
            products *= factors
    return products


def pull_back(
    gradient: Tensor,
    prepared: Prepared,
    factor: Tensor | float,
    pairs: tuple[Operand, Tensor] | None,
) -> Tensor:
    operand, divisors, _ = prepared
    if pairs is not None:
        others, weights = pairs
        if operand.factors is not None and others.factors is not None:
            weights = weights * operand.factors * others.factors
        gradient.addcmul_(weights[:, None], others.values)
    if divisors is None:
        return gradient.mul_(factor)
    # Only the part across a vector changes its direction.
    along = pair_products(Operand(gradient, operand.factors), operand)
    gradient.addcmul_(along[:, None], operand.values, value=-1)
    return gradient.mul_(torch.div(factor, divisors).unsqueeze(1))


def add_positives(
    log_sums: Tensor,
    products: Tensor,
    scale: Tensor | float,
    offsets: Tensor | None,
    log_sum_exp: Tensor,
    by_pair: Tensor,
) -> None:
    positives = products * scale if offsets is None else (products * scale).add_(offsets)
    log_add(log_sums, positives, log_sum_exp)
    excess, (terms, slopes) = (log_sums - positives).mul_(math.log(2)), by_pair.unbind()
    torch.sum(F.softplus(excess, threshold=_LINEAR_FROM), 0, out=terms)
    torch.sum(excess.sigmoid_(), 0, out=slopes).neg_()


def log_add(first: Tensor, second: Tensor, out: Tensor) -> None:
    if first.is_cpu:
        torch.logaddexp2(first, second, out=out)
        return
    # On MPS, torch's own overflows from a logit of 128.
    larger = torch.maximum(first, second)
    rest = torch.minimum(first, second).sub_(larger).exp2_().log1p_()
    torch.add(larger, rest, alpha=1 / math.log(2), out=out)


def merge_sums(parts: Tensor, out: Tensor) -> None:
    out[LOG_SUM] = log_sum(parts[:, LOG_SUM], 0)
    if len(out) > 1:
        out[1:] = parts[:, 1:].sum(0)
