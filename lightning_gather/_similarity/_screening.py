"""Scores a search's tiles after a product in low precision has ruled out most pairs."""

import math
import warnings

import torch
from torch import Tensor

from lightning_gather._similarity._scorers import ProductScorer, TileShape
from lightning_gather._similarity._selection import RunningBest, group_maxima, reaching, sift

# float32 comes second, for embeddings that lie too close together for bfloat16 to tell apart.
_ROUGH_DTYPES = torch.bfloat16, torch.float32
_DENSE_SHARE = 1 / 16  # from this share of a tile's pairs, scoring all of them is faster
_MOST_RESTS = 31  # tiles that a rough product sits out after it has failed again and again
_SHORTEST = 1e-15  # for a shorter row, the bound on the error would not cover underflow


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether it is a CPU with instructions for bfloat16 products. An older torch cannot tell."""
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_fast = features.get("avx512_bf16", False) and torch.backends.mkldnn.enabled
    return device.type == "cpu" and bool(is_fast)


class ScreenedScorer(ProductScorer):
    """For float32 on a CPU. It scores only the pairs that a rough product cannot rule out.

    The error of that product has a bound, so no score that belongs among the best is lost. A score
    is summed in float64 and then rounded, which gives the same float32 whether a pair is scored
    alone or in a whole tile. Equal documents therefore still tie.
    """

    def __init__(self, queries: Tensor, shape: TileShape, normalize: bool) -> None:
        super().__init__(queries, shape, normalize)
        queries, documents, strip = self._queries, self._documents, shape.queries
        self._rough = [
            _RoughProduct(queries, documents, self._tile, dtype) for dtype in _ROUGH_DTYPES
        ]
        self._exact_documents = documents.new_empty(documents.shape, dtype=torch.float64)
        self._exact_queries = self._exact_documents.new_empty(strip, queries.shape[1])
        self._exact_tile = self._exact_documents.new_empty(self._tile.shape)
        self._seen = 0

    def start_tile(self, documents: Tensor, keys: Tensor) -> None:
        self._seen += self._count
        super().start_tile(documents, keys)
        self._longest = float(_lengths(self._documents[: len(keys)]).max())
        self._exact_documents.copy_(self._documents)
        for rough in self._rough:
            rough.documents.copy_(self._documents)

    def add_to(
        self, best: RunningBest, strip: slice, masked: Tensor, ceiling: Tensor | None
    ) -> Tensor:
        self._exact_queries.copy_(self._queries[strip])
        candidates = self._find_candidates(best, strip, masked, ceiling)
        if candidates is None:
            return super().add_to(best, strip, masked, ceiling)
        document, query = candidates
        scores = self._score_pairs(*torch.cat([masked, torch.stack(candidates)], 1))
        masked_scores, scores = scores.split([masked.shape[1], len(query)])
        if ceiling is not None:
            scores.masked_fill_(scores > ceiling[query], -math.inf)
        best.add_candidates(query, scores, self._keys[document])
        return masked_scores

    def _find_candidates(
        self, best: RunningBest, strip: slice, masked: Tensor, ceiling: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """The documents and queries whose scores may compete, or None if they are many."""
        if best.k > self._seen * _DENSE_SHARE / 2:  # the floors are still low
            return None
        for rough in self._rough:
            if rough.rests:
                rough.rests -= 1
                continue
            dtype, count = rough.tile.dtype, len(best.floor)
            scores = torch.mm(rough.documents, rough.queries[strip].T, out=rough.tile)[:, :count]
            # Rounding a sum to `dtype` keeps its order, so the bounds need only be rounded alike.
            margin = rough.errors[strip][:count] * self._longest
            self._hide(scores, masked, None if ceiling is None else (ceiling + margin).to(dtype))
            floor = (best.floor - margin).to(dtype).clamp_(min=torch.finfo(dtype).min)
            if (candidates := _find_few(scores, floor)) is not None:
                rough.failures = 0
                return candidates
            # Rows that lie this close together will go on doing so.
            rough.rests = min(2**rough.failures - 1, _MOST_RESTS)
            rough.failures += 1
        return None

    def _score_all(self, strip: slice) -> Tensor:
        exact = torch.mm(self._exact_documents, self._exact_queries.T, out=self._exact_tile)
        return self._tile.copy_(exact)

    def _score_pairs(self, document: Tensor, query: Tensor) -> Tensor:
        rows, columns = shape = self._tile.shape
        pairs, places = (document * columns + query).unique(return_inverse=True)
        starts = torch.searchsorted(pairs, columns * torch.arange(rows + 1, device="cpu"))
        parts = starts, pairs % columns, self._exact_tile.new_zeros(len(pairs))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # torch calls the layout a beta
            wanted = torch.sparse_csr_tensor(*parts, shape, device="cpu", check_invariants=False)
        exact = torch.sparse.sampled_addmm(wanted, self._exact_documents, self._exact_queries.T)
        return exact.values().float()[places]


class _RoughProduct:
    """The operands in ``dtype``, and each query's largest error for a document of length 1."""

    def __init__(
        self, queries: Tensor, documents: Tensor, tile: Tensor, dtype: torch.dtype
    ) -> None:
        self.queries, self.documents, self.tile = (x.to(dtype) for x in (queries, documents, tile))
        self.failures = self.rests = 0
        # The query's own rounding is known. A document's is half an epsilon at most, and so is that
        # of each sum in float32.
        relative = 0.51 * torch.finfo(dtype).eps + (queries.shape[1] + 2) * 2.0**-23
        rounding = torch.cat([_lengths(x - x.to(dtype)) for x in queries.split(tile.shape[1])])
        self.errors = rounding + relative * _lengths(queries)


def _lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1).clamp_(min=_SHORTEST)


def _find_few(scores: Tensor, floor: Tensor) -> tuple[Tensor, Tensor] | None:
    if scores.dtype == torch.bfloat16 and floor.min() > 0:
        # Against a positive number, floats compare as their bits do, which is five times as fast.
        scores, floor = scores.view(torch.int16), floor.view(torch.int16)
    found = sift(scores, *reaching(group_maxima(scores), floor), floor)
    return found if found and len(found[0]) <= scores.numel() * _DENSE_SHARE else None
