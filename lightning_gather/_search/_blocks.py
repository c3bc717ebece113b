"""The search over ranks: queries travel in blocks, and the best of each rank go to their owners."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_gather._comm import CommContext, short_name
from lightning_gather._precision import accumulation_dtype
from lightning_gather._search._corpus import Corpus
from lightning_gather._search._shards import Chunk, Shard
from lightning_gather._similarity import (
    MaskedPairs,
    Tokens,
    TopK,
    choose_tile,
    choose_token_tile,
    select_best,
    sort_best_first,
    topk,
)

_BLOCK_QUERIES = 8064  # each block reads and normalises the corpus anew
_BLOCK_TOKENS = 2**15
_MERGED_SCORES = 2**20  # the most that one rank receives for a block
_QUIET_SECONDS = 10
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


class Exclusions(NamedTuple):
    """Documents that do not compete for certain queries: all ranks' pairs, on the CPU."""

    counts: Tensor  # (queries,)
    keys: Tensor  # those of all queries, end to end


class SearchResult(NamedTuple):
    """The result for some of this rank's queries."""

    queries: slice  # among those of all ranks
    scores: Tensor  # (queries, k), best first; -inf where too few documents are left
    keys: Tensor  # (queries, k)
    pairs: slice  # these queries' part of the exclusions,
    pair_scores: Tensor  # and its scores, which are 0 where no document has the key


def search_in_blocks(
    comm: CommContext,
    call: str,
    queries: Shard,
    corpus: Corpus,
    k: int,
    *,
    device: torch.device,
    normalize: bool,
    exclusions: Exclusions,
    max_scores: Tensor | None = None,
) -> Iterator[SearchResult]:
    """The best ``k`` for this rank's queries, in order. Every rank must run this to its end.

    Neither side may be empty. ``max_scores`` has an entry for each query of all ranks.
    """
    dtype = accumulation_dtype(queries.dtype, corpus.shard.dtype)
    rounds = _split_queries(queries, k)
    # One shape on all ranks, since another would round equal scores differently.
    largest = max(sum(map(len, spans)) for spans in rounds)
    sizes = max(corpus.shard.counts), largest, queries.width
    if queries.longest is None or corpus.shard.longest is None:
        shape = choose_tile(*sizes, k, dtype, device)
    else:
        shape = choose_token_tile(*sizes, (corpus.shard.longest, queries.longest), device)
    steps = math.ceil(max(corpus.shard.counts) / shape.documents)
    pair_starts = torch.cat([exclusions.counts.new_zeros(1), exclusions.counts.cumsum(0)])
    with _progress_bar(comm, call, len(rounds) * steps) as bar:
        for number, spans in enumerate(rounds):
            own = spans[comm.rank]
            with comm.preparing(call):
                sent = _own_queries(queries, own, device, dtype)
            values, *lengths = comm.all_gather(call, sent) if comm.size > 1 else sent
            with comm.raise_together(call):
                pairs = [range(pair_starts[each.start], pair_starts[each.stop]) for each in spans]
                rows = torch.repeat_interleave(_take(exclusions.counts, spans))
                limits = None if max_scores is None else _take(max_scores, spans)
                values = values.to(device)
                found = topk(
                    Tokens(values, *lengths) if lengths else values,
                    _counted(corpus.tiles(shape.documents), bar),
                    k,
                    shape,
                    normalize=normalize,
                    masked=MaskedPairs(rows, _take(exclusions.keys, pairs)),
                    max_scores=None if limits is None else limits.to(dtype).to(device),
                )
            found = _send_to_owners(comm, found, list(map(len, spans)), list(map(len, pairs)))
            bar.update((number + 1) * steps - bar.n)
            if own:
                with comm.preparing(call):
                    best = found.scores, found.keys
                    scores, keys = sort_best_first(
                        *select_best(*best, k) if comm.size > 1 else best
                    )
                yield SearchResult(
                    _slice(own), scores, keys, _slice(pairs[comm.rank]), found.masked_scores
                )


def _split_queries(queries: Shard, k: int) -> list[list[range]]:
    """Each rank's queries in each round. All ranks take part, so that all share the merging."""
    most = max(queries.counts)
    merged = most * len(queries.counts) * k
    tokens = len(queries) * (queries.longest or 0)
    blocks = len(queries) / _BLOCK_QUERIES, tokens / _BLOCK_TOKENS, merged / _MERGED_SCORES
    count = min(most, math.ceil(max(blocks)))
    return [
        [
            range(start + size * number // count, start + size * (number + 1) // count)
            for start, size in zip(queries.starts[:-1], queries.counts, strict=True)
        ]
        for number in range(count)
    ]


def _own_queries(
    queries: Shard, span: range, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Their vectors, and for texts their numbers of tokens."""
    rows = torch.arange(span.start, span.stop, device="cpu") - queries.own.start
    if not span:
        values = torch.empty(0, queries.width, dtype=dtype, device=device)
        return [values] if queries.longest is None else [values, rows]
    own = queries.take(rows)
    if isinstance(own, Tokens):
        return [own.values.to(device, dtype), own.lengths]
    return [own.to(device, dtype)]


def _send_to_owners(
    comm: CommContext, found: TopK, queries: Sequence[int], pairs: Sequence[int]
) -> TopK:
    """For this rank's own queries, the best of all ranks side by side: ``(queries, W * k)``."""
    if comm.size == 1:
        return found
    bits, own = _BITS[found.scores.dtype], queries[comm.rank]
    sent = torch.stack([found.scores.view(bits).long(), found.keys], 1)
    received = comm.all_to_all(sent, queries, [own] * comm.size)
    # A pair's document is on one rank, so this sum rounds nothing.
    masked_scores = comm.reduce_scatter(found.masked_scores, pairs)
    scores, keys = received.view(comm.size, own, *sent.shape[1:]).permute(2, 1, 0, 3).flatten(2)
    return TopK(scores.to(bits).view(found.scores.dtype), keys, masked_scores)


def _progress_bar(comm: CommContext, call: str, tiles: int) -> Any:
    """The first rank shows it, once a search has run long."""
    is_hidden = comm.rank > 0 or tiles == 1
    return tqdm(None, short_name(call), tiles, unit="tile", delay=_QUIET_SECONDS, disable=is_hidden)


def _counted(tiles: Iterable[tuple[Chunk, Tensor]], bar: Any) -> Iterator[tuple[Chunk, Tensor]]:
    for tile in tiles:
        yield tile
        bar.update()


def _take(values: Tensor, spans: Iterable[range]) -> Tensor:
    return torch.cat([values[_slice(span)] for span in spans])


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)
