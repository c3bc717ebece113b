"""Which documents each query should find, how much each is worth, and which it must not see."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_gather._search import Exclusions, as_numbers
from lightning_gather._tree import Ids


class IdSets(NamedTuple):
    ids: Ids  # those of all queries, end to end
    counts: Tensor  # how many of them each query has


class Judgements(NamedTuple):
    """Each relevant or excluded document of each query once, ordered by query, on the CPU.

    The search leaves them all out and reports their scores, so that the relevant ones can be placed
    among their rivals with ties against them.
    """

    queries: Tensor
    keys: Tensor
    grades: Tensor  # float64; 0 for a document that is only excluded
    can_be_found: Tensor  # relevant, in the corpus, and not excluded

    def exclusions(self, queries: int) -> Exclusions:
        return Exclusions(self.queries.bincount(minlength=queries), self.keys)


def read_grades(relevant_ids: Any, count: int, device: torch.device) -> Tensor:
    """The grade of each of the ``count`` ids. It is 1 unless a query's ids are a mapping."""
    is_listed = isinstance(relevant_ids, list | tuple | np.ndarray)
    if not (is_listed and any(isinstance(each, Mapping) for each in relevant_ids)):
        return torch.ones(count, dtype=torch.float32, device=device)
    if not all(isinstance(each, Mapping) for each in relevant_ids):
        raise TypeError("relevant_ids must hold {id: grade} for all queries of an update, or none.")
    grades = [grade for each in relevant_ids for grade in each.values()]
    grades = [each.tolist() if isinstance(each, Tensor | np.generic) else each for each in grades]
    for grade in grades:
        if not (isinstance(grade, Real) and math.isfinite(grade)):
            raise ValueError(f"A grade in relevant_ids must be a finite number, but got {grade!r}.")
    return torch.tensor(grades, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def paired_judgements(size: int) -> Judgements:
    """Query i should find document i."""
    rows = torch.arange(size, device="cpu")
    return Judgements(rows, rows, torch.ones_like(rows, dtype=torch.float64), rows >= 0)


def match_judgements(
    call: str,
    document_ids: Ids,
    relevant: IdSets,
    grades: Tensor,
    excluded: IdSets,
    pad_id: int | str | None,
    allow_missing: bool,
) -> tuple[Tensor, Judgements]:
    """The key of each document, and the judgements in terms of those keys."""
    size = len(relevant.counts)
    queries, relevant_ids, is_real = _without_padding(relevant, pad_id)
    excluded_queries, exclude_ids, _ = _without_padding(excluded, pad_id)
    if unjudged := size - len(queries.unique_consecutive()):
        raise ValueError(
            f"{call}: {unjudged} of {size} queries have no relevant id. "
            "Leave them out, as their recall has no value."
        )
    (known, keys, excluded_keys), strings = as_numbers(
        call, document_ids=document_ids, relevant_ids=relevant_ids, exclude_ids=exclude_ids
    )
    grades = grades.cpu()[is_real].double()
    queries, keys, grades = (each[grades > 0] for each in (queries, keys, grades))
    is_known = torch.from_numpy(np.isin(keys.numpy(), known.numpy()))
    if not (allow_missing or is_known.all()):
        missing = keys[~is_known].tolist()
        example = strings[missing[0]] if strings else missing[0]
        raise ValueError(
            f"{call}: the relevant id {example!r} is not among the {len(known.unique())} document "
            f"ids of all ranks. {len(missing)} of {len(keys)} relevant ids are missing. Pass "
            'missing="count" to take them as never found.'
        )
    # One number for each pair of a query and a key, so that an id named twice counts once.
    distinct, columns = torch.cat([keys, excluded_keys]).unique(return_inverse=True)
    width = max(1, len(distinct))
    numbers = torch.cat([queries, excluded_queries]) * width + columns
    pairs, places = numbers.unique(return_inverse=True)
    of_relevant, of_excluded = places.split([len(keys), len(excluded_keys)])
    can_be_found = torch.zeros_like(pairs, dtype=torch.bool).index_put_((of_relevant,), is_known)
    return known, Judgements(
        pairs // width,
        distinct[pairs % width],
        grades.new_zeros(len(pairs)).index_put_((of_relevant,), grades),
        can_be_found.index_fill_(0, of_excluded, False),
    )


def _without_padding(sets: IdSets, pad_id: int | str | None) -> tuple[Tensor, Ids, Tensor]:
    """The query of each real id, those ids, and which of all ids they are."""
    queries, ids = torch.repeat_interleave(sets.counts.cpu()), sets.ids
    is_real = torch.ones_like(queries, dtype=torch.bool)
    if isinstance(ids, Tensor) and isinstance(pad_id, int):
        ids = ids.cpu()
        is_real = ids != pad_id
        ids = ids[is_real]
    elif isinstance(ids, list) and isinstance(pad_id, str):
        is_real = torch.tensor([each != pad_id for each in ids], dtype=torch.bool, device="cpu")
        ids = [each for each in ids if each != pad_id]
    return queries[is_real], ids, is_real
