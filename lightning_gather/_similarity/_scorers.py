"""Scores a search's tiles of documents against strips of its queries."""

import abc
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather._similarity._selection import GROUP_SIZE, RunningBest

# A product's kernels round their edges and unaligned rows differently. With these multiples there
# are none, so equal documents get equal scores wherever they stand.
_SIDE_MULTIPLE = 3 * GROUP_SIZE
_STRIDE_MULTIPLE = 16
_ALIGNED_BYTES = 64


class TileShape(NamedTuple):
    documents: int
    queries: int
    is_screened: bool = False
    document_tokens: int = 0  # for MaxSim, those in one product


class TileScorer(abc.ABC):
    """``like`` has the device and the dtype of the products."""

    def __init__(self, like: Tensor, shape: TileShape, normalize: bool) -> None:
        self._tile = like.new_empty(shape.documents, shape.queries)
        self._normalize, self._count = normalize, 0

    def start_tile(self, documents: Any, keys: Tensor) -> None:
        """Take up to ``shape.documents``, of any device and dtype."""
        self._count = len(keys)
        padding = keys[-1:].expand(len(self._tile) - len(keys))
        self._keys = torch.cat([keys, padding]).to(self._tile.device)

    def add_to(
        self, best: RunningBest, strip: slice, masked: Tensor, ceiling: Tensor | None
    ) -> Tensor:
        """Offer ``best`` the strip's scores, and return those of the masked pairs.

        Args:
            masked: ``(2, pairs)``, the documents and queries that do not compete.
            ceiling: For each query, the highest score that competes.
        """
        scores = self._score_all(strip)[:, : len(best.floor)]
        masked_scores = scores[tuple(masked)]
        self._hide(scores, masked, ceiling)
        best.add(scores, self._keys)
        return masked_scores

    @abc.abstractmethod
    def _score_all(self, strip: slice) -> Tensor:
        """Fill the tile, and return it."""

    def _hide(self, scores: Tensor, masked: Tensor, ceiling: Tensor | None) -> None:
        scores[self._count :] = -math.inf
        if masked.numel():
            scores[tuple(masked)] = scores.new_full((), -math.inf)
        if ceiling is not None:
            scores.masked_fill_(scores > ceiling, -math.inf)


class ProductScorer(TileScorer):
    """For one vector a row."""

    def __init__(self, queries: Tensor, shape: TileShape, normalize: bool) -> None:
        super().__init__(queries, shape, normalize)
        self._queries = aligned_rows(round_up(len(queries), shape.queries), queries)
        load_rows(self._queries, queries, normalize)
        self._documents = self._buffer = aligned_rows(shape.documents, queries)

    def start_tile(self, documents: Tensor, keys: Tensor) -> None:
        super().start_tile(documents, keys)
        is_ready = not self._normalize and _layout(documents) == _layout(self._buffer)
        self._documents = documents if is_ready else self._buffer
        if not is_ready:
            load_rows(self._buffer, documents, self._normalize)

    def _score_all(self, strip: slice) -> Tensor:
        return torch.mm(self._documents, self._queries[strip].T, out=self._tile)


def _layout(rows: Tensor) -> tuple[object, ...]:
    return rows.shape, rows.stride(), rows.dtype, rows.device, rows.data_ptr() % _ALIGNED_BYTES


def round_up(size: float, unit: int) -> int:
    return math.ceil(size / unit) * unit


def even_side(size: int, most: int) -> int:
    """The side of the fewest equal tiles that cover ``size``."""
    return round_up(size / math.ceil(size / max(1, most)), _SIDE_MULTIPLE)


def aligned_rows(rows: int, like: Tensor) -> Tensor:
    width = like.shape[1]
    return like.new_zeros(rows, round_up(width, _STRIDE_MULTIPLE))[:, :width]


def load_rows(buffer: Tensor, rows: Tensor, normalize: bool) -> None:
    """Copy ``rows`` to the start of ``buffer``."""
    buffer[: len(rows)] = rows.to(buffer.device)  # converted there, so half precision travels
    if not normalize:
        return
    lengths = torch.linalg.vector_norm(buffer, dim=1, keepdim=True)
    # The squares of a shorter row underflow. A power of two lifts it, and rounds nothing.
    info = torch.finfo(buffer.dtype)
    is_short = lengths[: len(rows)] < math.sqrt(info.tiny) / info.eps
    if not buffer.is_cpu or is_short.any():
        lift = torch.ones_like(is_short, dtype=buffer.dtype)
        buffer[: len(rows)] *= lift.masked_fill_(is_short, 1 / (math.sqrt(info.tiny) * info.eps))
        lengths = torch.linalg.vector_norm(buffer, dim=1, keepdim=True)
    buffer.div_(lengths.masked_fill_(lengths == 0, 1))
