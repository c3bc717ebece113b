"""A score matrix as the tile kernels see it, and what they must do with it.

Logits are in base 2 throughout. ``exp2`` is the fast exponential on CPUs and GPUs, and a round trip
through base e would leave a large logit at odds with its own log-sum-exp.
"""

import math
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

# Half-precision weights are stored times this. That keeps small probabilities clear of float16's
# underflow, while the largest weight, 8, stays below its overflow.
HALF_GAIN = 2.0**12

LossKind = Literal["softmax", "distillation", "sigmoid"]


class Operand(NamedTuple):
    """``(n, d)`` vectors, ready to be multiplied.

    Half-precision ``values`` are never normalised, since that would round them. Each has a float32
    factor from 1 to 2 instead, which applies to its products.
    """

    values: Tensor
    factors: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of logits and gradients."""
        return (self.values if self.factors is None else self.factors).dtype

    def select(self, index: slice | Tensor) -> "Operand":
        return Operand(self.values[index], None if self.factors is None else self.factors[index])


class Logits(NamedTuple):
    """The matrix ``scale * rows @ columns.T + bias + column_bias``.

    Only the sigmoid has a ``bias``. On an accelerator the numbers are tensors, and the host knows
    no bounds.
    """

    rows: Operand
    columns: Operand
    scale: Tensor | float = 1.0
    bias: Tensor | float = 0.0
    largest: float = math.inf  # no logit is further from the bias
    lowest_log_sum_exp: float = -math.inf
    column_bias: Tensor | None = None


class Mask(NamedTuple):
    """The pairs of a row and a column that are hidden. They add to no sum and no gradient."""

    diagonal: int | None = None  # hides (i, diagonal + i)
    keys: tuple[tuple[Tensor, Tensor], ...] = ()  # up to two sets, by row and by column; equal hide
    ceilings: Tensor | None = None  # by row; hides a logit that is above it without any bias
    guide: Logits | None = None  # if given, its logits are the ones held against the ceilings


class Softmax(NamedTuple):
    """One softmax for each row, or for each column. Several score matrices may feed it.

    The first pass over the tiles adds to ``sums``. The caller then fills ``log_sum_exp`` and
    ``targets``, which the second pass reads.
    """

    sums: Tensor  # (k, n), as `new_sums` lays them out
    log_sum_exp: Tensor
    targets: Tensor | None = None  # the target probability of each visible pair
    to_beat: Tensor | None = None  # the sums then tell whether some logit reaches this

    def select(self, span: slice) -> "Softmax":
        if span.stop - span.start == self.sums.shape[1]:
            return self
        return Softmax(*[None if each is None else each[..., span] for each in self])  # type: ignore[arg-type]


class ScoreMatrix(NamedTuple):
    """Logits, the loss that they feed, and where their gradient goes.

    A "softmax" feeds ``by_row`` and perhaps ``by_column``. So does a "distillation", which has a
    ``teacher``. For the "sigmoid", each visible pair is a negative.
    """

    kind: LossKind
    logits: Logits
    mask: Mask = Mask()
    by_row: Softmax | None = None
    by_column: Softmax | None = None
    labels: tuple[Tensor, Tensor] | None = None  # only pairs with equal labels have a target
    teacher: "ScoreMatrix | None" = None  # its probabilities are the targets
    row_gradient: Tensor | None = None
    column_gradient: Tensor | None = None

    @property
    def reference(self) -> Logits | None:
        """A frozen model's logits for the same pairs."""
        return self.mask.guide if self.teacher is None else self.teacher.logits


class Tile(NamedTuple):
    """Products of the values, which a kernel may overwrite. Their rows may be padded in memory."""

    rows: slice
    columns: slice
    products: Tensor
    reference: Tensor | None = None  # the same for `ScoreMatrix.reference`
    is_kept: bool = False  # as `add_sums` left it

    def of_reference(self) -> "Tile":
        assert self.reference is not None
        return Tile(self.rows, self.columns, self.reference, None, self.is_kept)

    def empty(self, dtype: torch.dtype) -> Tensor:
        """New memory with the layout of the products."""
        (height, width), stride = self.products.shape, self.products.stride(0)
        return self.products.new_empty(height, stride, dtype=dtype)[:, :width]


class Tiling(NamedTuple):
    side: int  # of a square tile; one with fewer rows is wider
    kept_bytes: int  # tiles up to this size in all are kept for the gradient, not computed again


class TileKernels(Protocol):
    """The elementwise work on the tiles of one score matrix."""

    matrix: ScoreMatrix
    tiling: Tiling
    alignment: int  # of a tile's rows in memory, in elements

    def product_scale(self, logits: Logits) -> float:
        """What the matrix product should multiply by. The kernels apply the rest of the scale."""

    def add_sums(self, tile: Tile) -> None:
        """Add the tile to the sums of its softmaxes, and of the teacher's."""

    def weights(self, tile: Tile) -> tuple[Tensor, Tensor | None]:
        """The gradient of the tile's loss by its logits, and the sums that only this pass gives.

        The weights are ready to be multiplied with either side's values: in their dtype, and for
        half precision times both factors and ``HALF_GAIN``. They lie in the tile's memory or in
        their own. The sigmoid's sums are those of ``log2(1 + 2**logit)`` and of the weights. With
        a teacher, the one sum is the cross-entropy in bits.
        """


class Prepared(NamedTuple):
    operand: Operand
    divisors: Tensor | None  # (n,); what normalising divided the given rows by
    lengths: Tensor  # (n,); of the given rows


class VectorKernels(Protocol):
    """The work around the tiles, which is linear in the batch."""

    def prepare(self, given: Tensor, dtype: torch.dtype, normalize: bool) -> Prepared:
        """``given`` as an operand with values in ``dtype``. A zero row stays zero."""

    def pair_products(self, left: Operand, right: Operand) -> Tensor:
        """The product of each row with its counterpart, in full precision."""

    def pull_back(
        self,
        gradient: Tensor,
        prepared: Prepared,
        factor: Tensor | float,
        pairs: tuple[Operand, Tensor] | None,
    ) -> Tensor:
        """Turn, in place, a gradient for the values into ``factor`` times one for the given rows.

        ``pairs`` adds to it first: counterparts, and the gradient by each of ``pair_products``.
        """

    def add_positives(
        self,
        log_sums: Tensor,
        products: Tensor,
        scale: Tensor | float,
        offsets: Tensor | None,
        log_sum_exp: Tensor,
        by_pair: Tensor,
    ) -> None:
        """Complete ``(softmaxes, n)`` sums over negatives with ``products * scale + offsets``.

        This fills ``log_sum_exp``, and the ``(2, n)`` sums over softmaxes of the positive's
        cross-entropy in nats and of its derivative by that logit.
        """

    def merge_sums(self, parts: Tensor, out: Tensor) -> None:
        """Join ``(parts, k, n)`` sums over different pairs into ``(k, n)``."""
