"""Picks each query's best scores. Of equal scores, the one with the smaller key is better."""

import math

import torch
from torch import Tensor

# A maximum costs a fiftieth of a top-k for each score, so scores are sifted in groups of this size.
GROUP_SIZE = 16
_LAST_KEY = torch.iinfo(torch.int64).max


def select_best(scores: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best ``k`` of each row of ``(queries, candidates)`` with their keys, in no order."""
    best, places = scores.topk(k, sorted=False)
    last = best.amin(1, keepdim=True)
    # `topk` chooses freely among scores that equal the k-th.
    (tied,) = torch.where(((scores >= last).sum(1) > k) & (last[:, 0] > -math.inf))
    if len(tied):
        rivals, last = scores[tied], last[tied]
        order = keys[tied].masked_fill_(rivals < last, _LAST_KEY)
        order.masked_fill_(rivals > last, -_LAST_KEY - 1)
        places[tied] = order.topk(k, largest=False, sorted=False).indices
        best = scores.gather(1, places)
    return best, keys.gather(1, places)


def sort_best_first(scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    keys, by_key = keys.sort(1)
    scores, places = scores.gather(1, by_key).sort(dim=1, descending=True, stable=True)
    return scores, keys.gather(1, places)


def group_maxima(tile: Tensor) -> Tensor:
    """``(groups, queries)``, from a tile of ``(documents, queries)`` with whole groups."""
    return tile.unflatten(0, (-1, GROUP_SIZE)).amax(1)


def sift(tile: Tensor, reaches: Tensor, floor: Tensor) -> tuple[Tensor, Tensor] | None:
    """The document and query of each score that reaches its floor, or None if most groups do.

    ``reaches`` is ``group_maxima(tile) >= floor``.
    """
    group, query = torch.where(reaches)
    if len(query) * 8 > reaches.numel() * 7:
        return None
    scores = tile.unflatten(0, (-1, GROUP_SIZE)).transpose(1, 2)[group, query]
    hit, offset = torch.where(scores >= floor[query, None])
    return group[hit] * GROUP_SIZE + offset, query[hit]


class RunningBest:
    """The best ``k`` scores of some queries, over tiles that arrive one by one.

    A query's k-th best score so far is a floor, which few scores of a later tile reach.
    """

    def __init__(self, queries: int, k: int, like: Tensor) -> None:
        self.k = k
        self._scores = [like.new_full((queries, k), -math.inf)]  # the best, then the candidates
        self._keys = [like.new_zeros((queries, k), dtype=torch.int64)]
        self.floor = like.new_full((queries,), torch.finfo(like.dtype).min)
        # A score at the floor needs a key up to this one.
        self._floor_key = like.new_full((queries,), _LAST_KEY, dtype=torch.int64)

    def add(self, tile: Tensor, keys: Tensor) -> None:
        """``tile`` is ``(documents, queries)``, with whole groups of documents, and their keys."""
        maxima = group_maxima(tile)
        reaches = maxima >= self.floor
        if reaches.count_nonzero() > 2 * self.k * len(self.floor):
            # k groups reach the k-th best maximum, so at least k scores do.
            self._raise_floor(maxima.T.topk(self.k, sorted=False).values.amin(1), _LAST_KEY)
            reaches = maxima >= self.floor
        if (found := sift(tile, reaches, self.floor)) is not None:
            document, query = found
            self.add_candidates(query, tile[document, query], keys[document])
        else:
            self._scores.append(tile.T)
            self._keys.append(keys.expand(len(self.floor), -1))
            self._merge()

    def result(self) -> tuple[Tensor, Tensor]:
        """Scores and keys, ``(queries, k)``, in no order. An unfilled place has the score -inf."""
        self._merge()
        return self._scores[0], self._keys[0]

    def add_candidates(self, query: Tensor, scores: Tensor, keys: Tensor) -> None:
        """Single scores with their queries and keys, which go into a padded row for each query."""
        floor = self.floor[query]
        wins_tie = (scores == floor) & (keys <= self._floor_key[query])
        (kept,) = torch.where((scores > floor) | wins_tie)
        if not len(kept):
            return
        query, order = query[kept].sort()
        kept = kept[order]
        place = torch.arange(len(query), device=query.device) - torch.searchsorted(query, query)
        shape = len(self.floor), int(place.max()) + 1
        self._scores.append(
            scores.new_full(shape, -math.inf).index_put_((query, place), scores[kept])
        )
        self._keys.append(keys.new_zeros(shape).index_put_((query, place), keys[kept]))
        if sum(each.shape[1] for each in self._scores) >= 2 * self.k:
            self._merge()

    def _merge(self) -> None:
        if len(self._scores) > 1:
            scores, keys = select_best(torch.cat(self._scores, 1), torch.cat(self._keys, 1), self.k)
            self._scores, self._keys = [scores], [keys]
            last = scores.amin(1)
            self._raise_floor(last, keys.masked_fill(scores > last[:, None], -_LAST_KEY).amax(1))

    def _raise_floor(self, floor: Tensor, key: Tensor | int) -> None:
        self._floor_key = torch.where(floor >= self.floor, key, self._floor_key)
        self.floor = torch.maximum(floor, self.floor)
