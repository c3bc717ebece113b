"""What a set of tile kernels is given, and what it must do.

Logits are in base 2 throughout. ``exp2`` is the fast exponential on CPUs and GPUs, and a round trip
through base e would leave a large logit at odds with its own normaliser.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Half-precision weights are stored times this. That keeps small probabilities clear of float16's
# underflow, while the largest weight, 8, stays below its overflow.
HALF_GAIN = 2.0**12


class Side(NamedTuple):
    """A matrix of vectors.

    Half-precision ``values`` are never normalised, since that would round them. Each has a float32
    factor from 1 to 2 instead, which applies to its products.
    """

    values: Tensor
    factors: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of logits and gradients."""
        return (self.values if self.factors is None else self.factors).dtype

    def select(self, index: slice | Tensor) -> "Side":
        return Side(self.values[index], None if self.factors is None else self.factors[index])


class Logits(NamedTuple):
    """The matrix ``scale * rows @ columns.T + bias``. Only the sigmoid has a bias."""

    rows: Side
    columns: Side
    scale: float
    bias: float
    largest: float  # no scaled product is further from zero
    lowest_normaliser: float  # no softmax has a lower one


class Pairs(NamedTuple):
    """The part that each pair plays.

    Row i is the twin of column ``offset + i``: it has that column's key and target, and the pair of
    the two is hidden. A hidden pair adds nothing to any sum or gradient.
    """

    offset: int
    keys: Tensor | None = None  # integers below the number of columns; equal keys hide a pair
    keys_are_labels: bool = False  # then equal keys hide nothing, and only they have a target
    targets: Tensor | None = None  # the target probability that a softmax gives each visible pair
    both_ways: bool = False  # the columns have a softmax too


class Tile(NamedTuple):
    """Contiguous products, which a kernel may overwrite.

    They hold the scale, but not the bias. Those of half-precision values lack the scale too, and
    both factors.
    """

    rows: slice
    columns: slice
    products: Tensor
    is_kept: bool = False  # ``products`` is as ``softmax_sums`` left it


class Sums(NamedTuple):
    by_row: Tensor  # the log-sum-exp of the visible logits; hugely negative if there are none
    by_column: Tensor | None  # only both ways
    targeted: Tensor | None  # the sum of target times logit, if there are targets


class Tiling(NamedTuple):
    side: int  # of a square tile; one with fewer rows is wider
    kept_bytes: int  # tiles up to this size in all are kept for the gradient, not computed again


class Kernels(Protocol):
    """The elementwise work on tiles.

    Weights are the gradient of a tile's loss by its logits, ready to be multiplied with either
    side's values: in their dtype, and for half precision times both factors and ``HALF_GAIN``.
    They are valid until the next call.
    """

    tiling: Tiling

    def __init__(self, logits: Logits, pairs: Pairs) -> None: ...

    def softmax_sums(self, tile: Tile) -> Sums: ...

    def softmax_weights(self, tile: Tile, by_row: Tensor, by_column: Tensor | None) -> Tensor:
        """Probability less target, summed over the directions, given the tile's normalisers."""

    def sigmoid(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """The sums of ``log2(1 + 2**logit)`` and of the sigmoids, as one tensor; and weights."""
