"""MaxSim in plain torch: each query token's best token in each document, and its gradients.

``queries`` is ``(tokens, d)``, all queries end to end. ``documents`` is ``(m, t, d)``, and a short
one is padded with copies of its first token, so that the products need no mask.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather._precision import accumulation_dtype
from lightning_gather._similarity._products import write_product

# The most products in a tile. On a CPU they stay in the cache until their maxima are taken.
_CPU_TILE, _ACCELERATOR_TILE = 2**19, 2**26
_STRIP_MULTIPLE = 16  # a GPU's fast products need aligned rows


BestTokens = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class MaxSimKind(NamedTuple):
    """What decides the program that ``best_tokens`` is compiled to."""

    dtype: torch.dtype
    width: int

    def run(self, kernel: BestTokens, device: torch.device) -> list[Tensor]:
        """On a sample with exact products. Tied winners may differ, so it gives their products."""
        steps = torch.arange(360 * self.width, device=device).view(-1, self.width)
        queries, tokens = ((steps * steps % 1009 % 13 - 6).to(self.dtype) / 8).split([150, 210])
        places, lengths = torch.arange(70, device=device), torch.arange(1, 70, 34, device=device)
        documents = tokens.view(3, 70, -1)
        documents = documents.where((places < lengths[:, None])[..., None], documents[:, :1])
        maxima, winners = kernel(queries, documents, lengths)
        won = tokens[_rows_of(winners, 70)].float()
        return [maxima, (won * queries).sum(2)]


def best_tokens(queries: Tensor, documents: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The largest product of each document with each query token, and the token that gave it.

    Both are ``(m, tokens)``. ``lengths`` counts each document's tokens before the copies,
    for a kernel that can skip those.
    """
    count, length, width = documents.shape
    shape, rows = (count, len(queries)), count * length
    maxima = queries.new_empty(shape, dtype=accumulation_dtype(queries.dtype))
    winners = queries.new_empty(shape, dtype=winner_dtype(length))
    most = (_CPU_TILE if queries.is_cpu else _ACCELERATOR_TILE) // rows
    even = len(queries) / math.ceil(len(queries) / max(most, _STRIP_MULTIPLE))
    side = math.ceil(even / _STRIP_MULTIPLE) * _STRIP_MULTIPLE
    memory = maxima.new_empty(rows * side)
    if not queries.is_cpu and len(queries) % _STRIP_MULTIPLE:
        queries = F.pad(queries, (0, 0, 0, -len(queries) % _STRIP_MULTIPLE))
    for start in range(0, shape[1], side):
        strip = queries[start : start + side]
        tile = memory[: rows * len(strip)].view(rows, len(strip))
        write_product(tile, documents.view(rows, width), strip.T)
        found = _maxima(tile.view(count, length, len(strip)))
        for out, part in zip((maxima, winners), found, strict=True):
            out[:, start : start + side] = part[:, : shape[1] - start]
    return maxima, winners


def winner_dtype(length: int) -> torch.dtype:
    return torch.int16 if length <= 2**15 else torch.int32


def add_query_gradient(out: Tensor, documents: Tensor, winners: Tensor, weights: Tensor) -> None:
    """Add each query token's winners to it. ``weights`` is the gradient by the maxima."""
    rows, weights = (x.T.contiguous() for x in (_rows_of(winners, documents.shape[1]), weights))
    out += F.embedding_bag(rows, documents.flatten(0, 1), mode="sum", per_sample_weights=weights)


def document_gradient(queries: Tensor, length: int, winners: Tensor, weights: Tensor) -> Tensor:
    """``(m * t, d)``: for each token, the weighted sum of the query tokens that it has won.

    A sort brings those together. Atomic adds would round differently from run to run.
    """
    rows, order = _rows_of(winners, length).view(-1).sort(stable=True)
    every = torch.arange(len(winners) * length, dtype=rows.dtype, device=rows.device)
    starts, weights = torch.searchsorted(rows, every), weights.view(-1).index_select(0, order)
    tokens = order.remainder_(len(queries))
    return F.embedding_bag(tokens, queries, starts, mode="sum", per_sample_weights=weights)


def _maxima(tile: Tensor) -> tuple[Tensor, Tensor]:
    if not tile.is_cpu:
        return tile.max(1)
    # A CPU's `max` is not vectorised. Pooling with the channels last is, and five times as fast.
    image = tile[:, :, None].permute(0, 3, 1, 2)
    maxima, winners = F.max_pool2d(image, (tile.shape[1], 1), return_indices=True)
    return maxima.flatten(1), winners.flatten(1)


def _rows_of(winners: Tensor, length: int) -> Tensor:
    """The winners' places among the tokens of all documents."""
    end = len(winners) * length
    return winners + torch.arange(0, end, length, dtype=torch.int32, device=winners.device)[:, None]
