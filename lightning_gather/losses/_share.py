"""One rank's share of a batch: as a loss describes it, and as it is offered to the peers."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather.losses._embeddings import Embeddings, operand_dtype, row_products
from lightning_gather.losses._graph import needs_gradient
from lightning_gather.losses._inputs import check_number
from lightning_gather.losses._tiles._choice import Impl, choose_kernels


class Share(NamedTuple):
    """A rank's checked arguments. ``rows`` stay here, and meet all ranks' other vectors.

    Row i and column i are twins: they have one id, and are never each other's negative.
    """

    rows: Tensor
    columns: Tensor | None  # None where the rows meet each other
    name: str  # what errors call the gathered vectors
    partners: slice | Tensor | None = slice(None)  # among the rank's columns, each row's positive
    ids: Tensor | None = None
    negatives: Tensor | None = None  # further columns, with no row of their own
    negative_ids: Tensor | None = None


class Settings(NamedTuple):
    """The arguments that all losses have, as the user gave them."""

    scale: float | Tensor
    normalize: bool
    impl: Impl
    bias: float | Tensor = 0.0


class Facts(NamedTuple):
    """What every rank needs from each on the host. Small enough to ride in the header."""

    rows: float
    negatives: float
    has_ids: float
    has_negative_ids: float
    wants_rows: float
    wants_columns: float
    wants_negatives: float
    wants_scale: float
    wants_bias: float
    scale: float
    bias: float
    longest_row: float
    longest_column: float
    longest_negative: float
    lowest_positive: float


class Offer:
    """A share, made ready for the tiles. It takes the call's one wait for the device."""

    def __init__(self, share: Share, settings: Settings) -> None:
        check_number("logit_scale", settings.scale)
        check_number("logit_bias", settings.bias)
        self.share, self.is_normalized = share, settings.normalize
        vectors = share.rows, share.columns, share.negatives
        self.inputs = (*vectors, settings.scale, settings.bias)
        dtype = operand_dtype([matrix for matrix in vectors if matrix is not None])
        self.rows = self.columns = Embeddings(share.rows, dtype, settings.normalize)
        self.kernels = choose_kernels(settings.impl, self.rows.side.values)
        if share.columns is not None:
            self.columns = Embeddings(share.columns, dtype, settings.normalize)
        self.negatives = None
        if share.negatives is not None and len(share.negatives):
            self.negatives = Embeddings(share.negatives, dtype, settings.normalize)
        self.positives = None
        if share.partners is not None and len(share.rows):
            self.positives = row_products(self.rows.side, self.columns.side.select(share.partners))
        numbers = _read_numbers(
            settings.scale,
            settings.bias,
            self.rows.longest,
            self.columns.longest,
            0.0 if self.negatives is None else self.negatives.longest,
            math.inf if self.positives is None else self.positives.amin(),
        )
        self.facts = Facts(
            len(share.rows),
            0 if share.negatives is None else len(share.negatives),
            share.ids is not None,
            share.negative_ids is not None,
            *map(needs_gradient, self.inputs),
            *numbers,
        )
        if self.facts.scale <= 0:  # a NaN passes, and shows in the loss as any other NaN does
            raise ValueError(
                f"logit_scale is 1 / temperature and must be positive, but got {self.facts.scale}."
            )

    def tensors(self) -> dict[str, Any]:
        """What the peers get, by the names that errors use. None adopts the peers' format."""
        columns = self.columns.side if self.facts.rows else (None, None)
        negatives = (None, None) if self.negatives is None else self.negatives.side
        return {
            self.share.name: columns[0],
            "negatives": negatives[0],
            "rest": (
                columns[1],
                negatives[1],
                self.positives,
                self.share.ids if self.facts.rows else None,
                self.share.negative_ids if self.facts.negatives else None,
            ),
        }


def _read_numbers(*numbers: Tensor | float) -> list[float]:
    """The values, with one transfer from the accelerator for all of them."""
    remote = {
        position: number.detach().reshape(())
        for position, number in enumerate(numbers)
        if isinstance(number, Tensor) and not number.is_cpu
    }
    fetched = {}
    if remote:
        device = next(iter(remote.values())).device
        values = torch.stack([number.to(device) for number in remote.values()]).tolist()
        fetched = dict(zip(remote, values, strict=True))
    local = (fetched.get(position, number) for position, number in enumerate(numbers))
    return [float(number.item() if isinstance(number, Tensor) else number) for number in local]
