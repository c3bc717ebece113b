"""The best cosines of each query in a corpus, tile by tile. Nothing here knows of ranks."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather._precision import accumulation_dtype, full_precision, unit_rows

# Tiles are wide because picking the best of a row gets cheaper per score as the row grows.
_TILE_COLUMNS = 2**15
_TILE_ROWS = {"cpu": 256}
_ACCELERATOR_TILE_ROWS = 2048
_CORPUS_TILE_ELEMENTS = 2**24
_LANE_DEPTH = 16


class Pairs(NamedTuple):
    """Entries of the query-by-corpus matrix."""

    rows: Tensor
    columns: Tensor


class Found(NamedTuple):
    scores: Tensor  # (queries, k), best first; -inf where too few columns are left
    columns: Tensor  # (queries, k)
    set_aside: Tensor  # the score of each pair, from the same product as its rivals'


def search(queries: Tensor, corpus: Tensor, chosen: Tensor, k: int, set_aside: Pairs) -> Found:
    """The ``k`` best of ``corpus[chosen]`` for each query, without the pairs in ``set_aside``.

    Columns index ``chosen``. The corpus is converted and normalised one tile at a time.
    """
    dtype, device = accumulation_dtype(queries.dtype, corpus.dtype), queries.device
    height = min(len(queries), _TILE_ROWS.get(device.type, _ACCELERATOR_TILE_ROWS))
    width = _tile_width(len(chosen), corpus.shape[1])
    tops, lefts = range(0, len(queries), height), range(0, len(chosen), width)
    rows, columns = (side.to(device) for side in set_aside)
    tile_of_pair = columns // width * len(tops) + rows // height
    counts = tile_of_pair.bincount(minlength=len(lefts) * len(tops))
    pairs_by_tile = iter(tile_of_pair.argsort().split(counts.tolist()))
    found = Found(
        torch.full((len(queries), k), -math.inf, dtype=dtype, device=device),
        torch.zeros(len(queries), k, dtype=torch.int64, device=device),
        torch.empty(len(rows), dtype=dtype, device=device),
    )
    scratch = found.scores.new_empty(height, width)
    with full_precision(device.type):
        queries = unit_rows(queries.to(dtype))[0]
        for left in lefts:
            part = chosen[left : left + width]
            # Padded, since a product of another shape would round equal scores differently.
            padded = torch.cat([part, part[:1].expand(width - len(part))])
            tile = unit_rows(corpus[padded.to(corpus.device)].to(device, dtype))[0]
            for top, pairs in zip(tops, itertools.islice(pairs_by_tile, len(tops)), strict=True):
                strip = slice(top, top + height)
                scores = torch.mm(queries[strip], tile.T, out=scratch[: len(queries) - top])
                scores[:, len(part) :] = -math.inf
                if len(pairs):
                    entries = rows[pairs] - top, columns[pairs] - left
                    found.set_aside[pairs] = scores[entries]
                    scores[entries] = -math.inf
                _keep_best(found.scores[strip], found.columns[strip], scores, left)
    return found


def _tile_width(size: int, features: int) -> int:
    """Equal tiles that waste few columns."""
    widest = min(_TILE_COLUMNS, max(1, _CORPUS_TILE_ELEMENTS // features))
    tiles = math.ceil(size / widest)
    return math.ceil(size / tiles / _LANE_DEPTH) * _LANE_DEPTH


def _keep_best(best: Tensor, best_columns: Tensor, scores: Tensor, left: int) -> None:
    (height, width), k = scores.shape, best.shape[1]
    lanes = width // _LANE_DEPTH
    columns = torch.arange(width, device=scores.device)
    if lanes >= 4 * k:
        # The k best scores lie in the k lanes with the best maxima, and a maximum is far cheaper
        # than a top-k.
        maxima = scores.view(height, _LANE_DEPTH, lanes).amax(1)
        winners = maxima.topk(k, sorted=False).indices
        columns = (winners[:, None] + columns[::lanes, None]).view(height, -1)
        scores = scores.gather(1, columns)
    scores, places = scores.topk(min(k, width), sorted=False)
    columns = columns.expand(height, -1).gather(1, places) + left
    scores, places = torch.cat([best, scores], 1).topk(k)
    best_columns.copy_(torch.cat([best_columns, columns], 1).gather(1, places))
    best.copy_(scores)
