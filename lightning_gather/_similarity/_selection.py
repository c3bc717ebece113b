"""Picks each query's best scores. Of equal scores, the one with the smaller key is better."""

import math

import numpy as np
import torch
from torch import Tensor

# A maximum costs a fiftieth of a top-k for each score, so scores are sifted in groups of this size.
GROUP_SIZE = 16
_MANY = 1.5  # times k groups of a query are worth a higher floor before they are read
_MOST_WAITING = 4096  # candidates; in the worst case, each query's row is padded to as many
_LAST_KEY = torch.iinfo(torch.int64).max


def select_best(scores: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best ``k`` of each row of ``(queries, candidates)`` with their keys, in no order."""
    best, places = scores.topk(k, sorted=False)
    last = best.amin(1, keepdim=True)
    # `topk` chooses freely among scores that equal the k-th.
    rivals = (scores >= last).sum(1, dtype=torch.int32)
    (tied,) = torch.where((rivals > k) & (last[:, 0] > -math.inf))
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


def reaching(scores: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each score that is at least ``floor``, which broadcasts."""
    if not scores.is_cpu or scores.dtype == torch.bfloat16:
        rows, columns = torch.where(scores >= floor)
        return rows, columns
    # NumPy vectorises both steps, and torch neither.
    places = torch.from_numpy(np.flatnonzero(scores.numpy() >= floor.numpy()))
    rows = places // scores.shape[1]
    return rows, places.sub_(rows, alpha=scores.shape[1])


def sift(tile: Tensor, group: Tensor, query: Tensor, floor: Tensor) -> tuple[Tensor, Tensor] | None:
    """The document and query of each score that reaches its floor, or None if most groups do.

    ``group`` and ``query`` list the groups whose maximum does.
    """
    if len(query) * GROUP_SIZE * 8 > tile.numel() * 7:
        return None
    scores = tile.unflatten(0, (-1, GROUP_SIZE)).transpose(1, 2)[group, query]
    hit, offset = reaching(scores, floor.index_select(0, query)[:, None])
    return offset.add_(group.index_select(0, hit), alpha=GROUP_SIZE), query.index_select(0, hit)


class RunningBest:
    """The best ``k`` scores of some queries, over tiles that arrive one by one.

    A query's k-th best score so far is a floor, which few scores of a later tile reach.
    """

    def __init__(self, queries: int, k: int, like: Tensor) -> None:
        self.k = k
        self._scores = [like.new_full((queries, k), -math.inf)]  # the best, then the candidates
        self._keys = [like.new_zeros((queries, k), dtype=torch.int64)]
        self._waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        self.floor = like.new_full((queries,), torch.finfo(like.dtype).min)
        # A score at the floor needs a key up to this one.
        self._floor_key = like.new_full((queries,), _LAST_KEY, dtype=torch.int64)

    def add(self, tile: Tensor, keys: Tensor) -> None:
        """``tile`` is ``(documents, queries)``, with whole groups of documents, and their keys."""
        maxima, many = group_maxima(tile), _MANY * self.k * len(self.floor)
        group, query = reaching(maxima, self._floor_for(keys))
        if len(query) > many:
            first_keys, last_keys = keys.view(-1, GROUP_SIZE).aminmax(dim=1)
            group, query = self._competing(maxima, first_keys)
            if len(query) > many:  # each of the best k groups has a score that is at least as good
                by_query = maxima.T.contiguous()
                self._raise_floor(*select_best(by_query, last_keys.expand_as(by_query), self.k))
                group, query = self._competing(maxima, first_keys)
        if (found := sift(tile, group, query, self.floor)) is not None:
            document, query = found
            self.add_candidates(query, tile[document, query], keys[document])
        else:
            self._scores.append(tile.T)
            self._keys.append(keys.expand(len(self.floor), -1))
            self._merge()

    def result(self) -> tuple[Tensor, Tensor]:
        """Scores and keys, ``(queries, k)``, in no order. An unfilled place has the score -inf."""
        self._arrange_waiting()
        self._merge()
        return self._scores[0], self._keys[0]

    def add_candidates(self, query: Tensor, scores: Tensor, keys: Tensor) -> None:
        """Single scores with their queries and keys. A few wait for those of later tiles."""
        self._waiting.append((query, scores, keys))
        count = sum([each[0].shape[0] for each in self._waiting])
        if count >= min(_MOST_WAITING, self.k * len(self.floor) // 2):
            self._arrange_waiting()

    def _arrange_waiting(self) -> None:
        """Those that still compete go into a padded row for each query."""
        if not self._waiting:
            return
        query, scores, keys = map(torch.cat, zip(*self._waiting, strict=True))
        self._waiting.clear()
        floor = self.floor.index_select(0, query)
        wins_tie = (scores == floor) & (keys <= self._floor_key.index_select(0, query))
        (kept,) = torch.where((scores > floor) | wins_tie)
        if not len(kept):
            return
        query, order = query.index_select(0, kept).int().sort(stable=True)
        query, kept = query.long(), kept.index_select(0, order)
        starts = torch.searchsorted(query, torch.arange(len(self.floor), device=query.device))
        place = torch.arange(len(query), device=query.device) - starts.index_select(0, query)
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
            self._raise_floor(scores, keys)

    def _floor_for(self, keys: Tensor) -> Tensor:
        """A step higher where all these keys would lose a tie, as a collapsed model's do."""
        above = self.floor.nextafter(self.floor.new_full((), math.inf))
        return above.where(keys.amin() > self._floor_key, self.floor)

    def _competing(self, maxima: Tensor, first_keys: Tensor) -> tuple[Tensor, ...]:
        may_win_tie = (maxima == self.floor) & (first_keys[:, None] <= self._floor_key)
        return torch.where((maxima > self.floor) | may_win_tie)

    def _raise_floor(self, scores: Tensor, keys: Tensor) -> None:
        """To the worst of each query's ``k`` scores, unless it stands higher already."""
        floor = scores.amin(1)
        key = keys.masked_fill(scores > floor[:, None], -_LAST_KEY).amax(1)
        is_higher = (floor > self.floor) | ((floor == self.floor) & (key < self._floor_key))
        self._floor_key = key.where(is_higher, self._floor_key)
        self.floor = floor.where(is_higher, self.floor)
