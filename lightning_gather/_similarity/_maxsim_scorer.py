"""Scores a search's tiles by MaxSim.

All tokens lie end to end, and every product has one shape, whatever the lengths of the texts. So a
document gets the same score wherever it stands.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather._similarity._scorers import (
    TileScorer,
    TileShape,
    aligned_rows,
    even_side,
    load_rows,
    round_up,
)
from lightning_gather._similarity._tokens import Tokens, rows_of_spans, sum_spans, to_device

# A document is padded to whole runs of tokens, with copies of its last. Their maxima are cheap.
_RUN = 8


class _Limits(NamedTuple):
    product: tuple[int, int]  # tokens of documents and of queries
    documents: int
    document_elements: int
    query_tokens: int


_CPU_LIMITS = _Limits((768, 672), 384, 2**21, 2**13)
_ACCELERATOR_LIMITS = _Limits((32736, 2016), 2016, 2**25, 2**14)


def choose_token_tile(
    documents: int, queries: int, width: int, longest: tuple[int, int], device: torch.device
) -> TileShape:
    """``longest`` has the most tokens of any document, and of any query."""
    limits = _limits_on(device)
    length, query_length = round_up(max(1, longest[0]), _RUN), max(1, longest[1])
    most = min(limits.documents, limits.document_elements // (length * width))
    return TileShape(
        even_side(documents, most),
        even_side(queries, min(limits.product[1], limits.query_tokens // query_length)),
        document_tokens=even_side(documents * length, limits.product[0]),
    )


class MaxSimScorer(TileScorer):
    """A document with no token scores -inf, and a query with none gives all others 0."""

    def __init__(self, queries: Tokens, shape: TileShape, normalize: bool) -> None:
        like = queries.values
        super().__init__(like, shape, normalize)
        self._height = shape.document_tokens
        self._documents = aligned_rows(0, like)
        # By its first query, a strip's tokens in equal parts, their number, and their starts.
        self._strips: dict[int, tuple[Tensor, int, Tensor]] = {}
        for first in range(0, len(queries), shape.queries):
            starts = queries.starts[first : first + shape.queries + 1]
            tokens = like[int(starts[0]) : int(starts[-1])]
            side = even_side(max(1, len(tokens)), _limits_on(like.device).product[1])
            buffer = aligned_rows(round_up(max(1, len(tokens)), side), like)
            load_rows(buffer, tokens, normalize)
            starts = to_device(starts - starts[0], like.device)
            self._strips[first] = buffer.unflatten(0, (-1, side)), len(tokens), starts

    def start_tile(self, documents: Tokens, keys: Tensor) -> None:
        super().start_tile(documents, keys)
        device, runs = self._tile.device, (documents.lengths + _RUN - 1) // _RUN
        owners = torch.repeat_interleave(runs)
        rows = rows_of_spans(documents.starts[:-1], runs * _RUN).view(-1, _RUN)
        rows = rows.minimum(documents.starts[1:][owners, None] - 1).view(-1)
        size = round_up(len(rows), self._height)
        if size > len(self._documents):
            self._documents = aligned_rows(size, self._documents)
        padded = documents.values.to(device).index_select(0, to_device(rows, device))
        load_rows(self._documents[:size], padded, self._normalize)
        # The runs beyond the last document go to a spare row.
        spare = owners.new_full((size // _RUN - len(owners),), len(self._tile))
        self._owners = to_device(torch.cat([owners, spare]), device).view(-1, self._height // _RUN)
        self._is_empty = to_device(runs == 0, device)[:, None]

    def _score_all(self, strip: slice) -> Tensor:
        (parts, length, starts), count = self._strips[strip.start], self._count
        side = parts.shape[1]
        products = parts.new_empty(self._height, side)
        maxima = parts.new_empty(len(self._tile) + 1, side)
        by_token = parts.new_empty(len(parts), side, len(self._tile))
        for queries, out in zip(parts, by_token, strict=True):
            maxima.fill_(-math.inf)
            for tokens, owners in zip(self._documents.split(self._height), self._owners):  # noqa: B905
                of_runs = torch.mm(tokens, queries.T, out=products).view(-1, _RUN, side).amax(1)
                maxima.scatter_reduce_(0, owners[:, None].expand(-1, side), of_runs, "amax")
            out.copy_(maxima[:-1].T)
        scores = sum_spans(by_token.flatten(0, 1)[:length], starts)
        self._tile[:count, : len(scores)] = scores.T[:count].masked_fill(self._is_empty, -math.inf)
        return self._tile


def _limits_on(device: torch.device) -> _Limits:
    return _CPU_LIMITS if device.type == "cpu" else _ACCELERATOR_LIMITS
