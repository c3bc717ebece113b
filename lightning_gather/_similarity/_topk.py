"""The best scores of each query in a corpus, tile by tile."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather._precision import full_precision
from lightning_gather._similarity._maxsim_scorer import MaxSimScorer
from lightning_gather._similarity._scorers import ProductScorer, TileScorer, TileShape, even_side
from lightning_gather._similarity._screening import ScreenedScorer, has_fast_bfloat16
from lightning_gather._similarity._selection import RunningBest
from lightning_gather._similarity._tokens import Tokens

# The most documents and queries in a tile. On a CPU it stays in the cache until it is sifted.
_CPU_TILE = 3072, 1008
_ACCELERATOR_TILE = 32736, 2016
_DOCUMENT_ELEMENTS = 2**24
# Screening pays once there are so many queries, and so many documents in all and for each place.
_SCREENED_FROM = 192, 24_576, 512


class MaskedPairs(NamedTuple):
    """Documents that do not compete for certain queries. Both tensors are on the CPU."""

    queries: Tensor  # row numbers
    keys: Tensor


class TopK(NamedTuple):
    scores: Tensor  # (queries, k); -inf where too few documents are left
    keys: Tensor  # (queries, k)
    masked_scores: Tensor  # (pairs,), from the same products; 0 where no document has the key


def choose_tile(
    documents: int, queries: int, width: int, k: int, dtype: torch.dtype, device: torch.device
) -> TileShape:
    """A shape that covers ``documents`` by ``queries`` with little padding."""
    most_documents, most_queries = _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE
    most_documents = min(most_documents, max(1, _DOCUMENT_ELEMENTS // width))
    is_large = all(map(operator.ge, (queries, documents, documents // k), _SCREENED_FROM))
    return TileShape(
        even_side(documents, most_documents),
        even_side(queries, most_queries),
        is_large and dtype == torch.float32 and has_fast_bfloat16(device),
    )


def topk(
    queries: Tensor | Tokens,
    tiles: Iterable[tuple[Any, Tensor]],
    k: int,
    shape: TileShape,
    *,
    normalize: bool,
    masked: MaskedPairs,
    max_scores: Tensor | None = None,
) -> TopK:
    """The best ``k`` documents for each query, in no order. Ties go to the smaller key.

    Args:
        queries: ``(n, d)`` with ``n > 0``, on the device and in the dtype of the products.
            ``Tokens`` are scored by MaxSim.
        tiles: Up to ``shape.documents`` rows at a time, of any device and dtype, with a key for
            each on the CPU. No two documents share a key.
        max_scores: ``(n,)``. Scores above a query's own are left out.
    """
    scorer: TileScorer
    if isinstance(queries, Tokens):
        scorer, like = MaxSimScorer(queries, shape, normalize), queries.values
    else:
        kind = ScreenedScorer if shape.is_screened else ProductScorer
        scorer, like = kind(queries, shape, normalize), queries
    starts = range(0, len(queries), shape.queries)
    running = [RunningBest(min(shape.queries, len(queries) - start), k, like) for start in starts]
    masks = _PairIndex(masked, shape.queries, len(starts), queries.device)
    masked_scores = like.new_zeros(len(masked.keys))
    with full_precision(queries.device.type):
        for rows, keys in tiles:
            scorer.start_tile(rows, keys)
            for start, best, found in zip(starts, running, masks.find(keys), strict=True):
                strip = slice(start, start + shape.queries)
                ceiling = None if max_scores is None else max_scores[strip]
                masked_scores[found[0]] = scorer.add_to(best, strip, found[1:], ceiling)
    scores, keys = map(torch.cat, zip(*(best.result() for best in running), strict=True))
    return TopK(scores, keys, masked_scores)


class _PairIndex:
    """Finds the masked pairs that fall into a tile, without visiting the others."""

    def __init__(self, pairs: MaskedPairs, height: int, strips: int, device: torch.device) -> None:
        self._keys, self._pairs = pairs.keys.sort()
        self._queries, self._height = pairs.queries, height
        self._strips, self._device = strips, device

    def find(self, keys: Tensor) -> tuple[Tensor, ...]:
        """For each strip of queries, ``(3, pairs)``: a pair's number, document and query."""
        if not len(self._keys):
            return (keys.new_empty(3, 0, device=self._device),) * self._strips
        first = torch.searchsorted(self._keys, keys)
        counts = torch.searchsorted(self._keys, keys, right=True) - first
        document = torch.repeat_interleave(counts)
        shift = (first - counts.cumsum(0) + counts)[document]
        pair = self._pairs[shift + torch.arange(len(document), device="cpu")]
        query = self._queries[pair]
        strip = query // self._height
        found = torch.stack([pair, document, query % self._height])[:, strip.argsort()]
        return found.to(self._device).split(strip.bincount(minlength=self._strips).tolist(), 1)
