"""Vectors in the form that the tiles multiply, and the way back for their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_gather._precision import accumulation_dtype, unit_rows
from lightning_gather.losses._tiles._interface import Side
from lightning_gather.losses._tiles._products import has_wide_products

_HALF = (torch.float16, torch.bfloat16)


def operand_dtype(matrices: Sequence[Tensor]) -> torch.dtype:
    """Half precision stays as it is where the device can multiply it into float32."""
    filled = [matrix for matrix in matrices if len(matrix)] or matrices
    dtype, *others = {matrix.dtype for matrix in filled}
    if not others and dtype in _HALF and has_wide_products(filled[0].device, dtype):
        return dtype
    return accumulation_dtype(dtype, *others)


class Embeddings:
    """A matrix as a ``Side``, normalised on request."""

    def __init__(self, given: Tensor, dtype: torch.dtype, normalize: bool) -> None:
        values, factors = given.detach().to(dtype).contiguous(), None
        self._divisors: Tensor | None = None
        if dtype not in _HALF and normalize:
            values, lengths = unit_rows(values)
            self._divisors = lengths
        else:
            wide = accumulation_dtype(dtype)
            lengths = torch.linalg.vector_norm(values, dim=1, keepdim=True, dtype=wide)
        if dtype in _HALF and normalize:
            # Dividing by a power of two rounds nothing. The factors are the rest of the length.
            fractions = torch.frexp(lengths.masked_fill_(lengths == 0, 1)).mantissa
            self._divisors, factors = lengths / fractions, fractions.reciprocal_().view(-1)
            values = torch.div(values, self._divisors, out=torch.empty_like(values))
        elif dtype in _HALF:
            factors = lengths.new_ones(len(values))
        self.side = Side(values, factors)
        self.longest: Tensor | float = lengths.amax() if len(values) else 0.0  # as given

    def pull_back(self, gradient: Tensor, factor: Tensor | float) -> Tensor:
        """Turn, in place, a gradient for the values into ``factor`` times one for the given."""
        if self._divisors is None:
            return gradient.mul_(factor)
        # Only the part across a vector changes its direction.
        along = row_products(Side(gradient, self.side.factors), self.side)
        gradient.addcmul_(along[:, None], self.side.values, value=-1)
        return gradient.mul_(factor / self._divisors)


def row_products(left: Side, right: Side) -> Tensor:
    """The product of each row with its counterpart, in full precision."""
    products = (left.values.to(right.dtype) * right.values).sum(1)
    for factors in (left.factors, right.factors):
        if factors is not None:
            products *= factors
    return products
