"""How a loss describes itself to the engine: its inputs by name, and its blocks of logits."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from lightning_gather._similarity import Mask
from lightning_gather.losses._inputs import PerRow


class Source(NamedTuple):
    """This rank's ``(n, d)`` vectors of one kind, or None for an argument that was left out."""

    vectors: Tensor | None
    is_gathered: bool = False  # some block has all ranks' vectors as its columns
    is_shared: bool = False  # the same on every rank: it stays here, and gets no gradient
    is_frozen: bool = False  # a guide's or a teacher's: its own width and dtype, and no gradient


class LossInputs(NamedTuple):
    """A rank's checked arguments. All ranks use the same names, and errors show them.

    The first source has a vector for each of this rank's rows of the batch.
    """

    sources: Mapping[str, Source]
    numbers: Mapping[str, Tensor | float]  # the same on every rank, `logit_scale` among them
    normalize: bool
    # Sources whose rows match one to one. The first pair holds the loss's positives. A source that
    # is paired with itself has each pair in neighbouring rows.
    pairs: tuple[tuple[str, str], ...] = ()
    per_row: Mapping[str, PerRow] = {}
    normalize_frozen: bool = True
    # Whether a rank's blocks depend on how it shaped its arguments, so that no peer can score them.
    has_own_blocks: bool = False

    def without_rows(self) -> "LossInputs":
        """The inputs of an empty rank, still attached to the graph."""

        def none_of(rows: Tensor | None) -> Tensor | None:
            return None if rows is None else rows[:0]

        sources = {name: x._replace(vectors=none_of(x.vectors)) for name, x in self.sources.items()}
        per_row = {name: x._replace(values=none_of(x.values)) for name, x in self.per_row.items()}
        return self._replace(sources=sources, per_row=per_row)


class Block(NamedTuple):
    """The logits of this rank's vectors of one source against all of a gathered or shared source.

    The loss has one or more softmaxes for each row of the batch. ``row_softmax`` is the number of
    the one that a row of the block feeds. With ``column_softmax``, column j also feeds that softmax
    of the batch's row j, which spares a block for the reverse direction. Such softmaxes come last.
    """

    rows: str
    columns: str
    mask: Mask = Mask()
    row_softmax: int = 0
    column_softmax: int | None = None
    scale: str = "logit_scale"
    labels: tuple[Tensor, Tensor] | None = None  # by row and by column
    teacher: "Block | None" = None
    bias: Tensor | None = None  # by column, in base 2; added to the scaled logits

    @property
    def is_symmetric(self) -> bool:
        """Then a vector's gradient as a column equals that as a row, and need not travel."""
        return self.rows == self.columns and self.column_softmax is not None
