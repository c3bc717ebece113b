"""The public search."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import get_context
from lightning_gather._errors import name_sources
from lightning_gather._precision import accumulation_dtype
from lightning_gather._search._blocks import Exclusions, search_in_blocks
from lightning_gather._search._corpus import Corpus
from lightning_gather._search._inputs import (
    Score,
    as_numbers,
    check_score,
    is_count,
    read_id_sets,
    read_side,
)
from lightning_gather._search._repeats import are_repeats
from lightning_gather._search._shards import Shard, check_widths, describe_shards
from lightning_gather._torch_internals import never_compiled
from lightning_gather._tree import Ids, read_ids

_CPU = torch.device("cpu")


@never_compiled
def search(
    queries: Tensor | Sequence[Tensor],
    documents: Tensor | Sequence[Tensor],
    k: int,
    *,
    document_ids: Any = None,
    exclude_ids: Any = None,
    max_score: float | Tensor | None = None,
    normalize: bool = True,
    score: Score = "dot",
    query_mask: Tensor | None = None,
    document_mask: Tensor | None = None,
    fixed_corpus: bool | None = None,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Any]:
    """Find the best ``k`` of all ranks' documents for each of this rank's queries, exactly.

    Every rank must call this, with any number of queries and documents, or none. The documents stay
    where they are. If they are on the CPU and the queries on an accelerator, they are searched
    there a tile at a time. Of equal scores, the smaller id comes first. No gradient flows.

    Args:
        queries: ``(n, d)``.
        documents: ``(m, d)``, this rank's part of the corpus.
        k: The number of documents for each query, alike on all ranks.
        document_ids: ``m`` integers or strings. Of the rows with one id, the first counts. Without
            them, a document's id is its row in rank order.
        exclude_ids: For each query, an id or several that it must not find, such as its positives:
            a tensor or an array of shape ``(n,)`` or ``(n, r)``, or a list of ids or of their sets.
        max_score: Scores above this are left out. One number, or ``(n,)`` with one for each query.
        normalize: Whether scores are cosines, or else inner products.
        score: With "maxsim", each side is ``(rows, tokens, d)`` or a list of ``(tokens, d)``, and
            a score is as in ``maxsim_loss``. A document with no real token is never found.
        query_mask: ``(n, tokens)`` booleans or integers, nonzero for a real token.
        document_mask: The same for ``documents``.
        fixed_corpus: For a Trainer's step, where this rank may stand in with a repeated batch.
            False says that the documents come from the batch, so that a repeat is left out. True
            says that they do not. The very tensor that the last search took needs neither.
        group: The ranks that hold the corpus. By default all, or the strategy's data-parallel ones.

    Returns:
        The scores, ``(n, k)`` and best first, in float32 or float64 on the device of ``queries``.
        And their ids: an int64 tensor like the scores, or ``n`` lists of strings. A place that
        cannot be filled has the score ``-inf``, and the id -1 or None.

    Examples:
        >>> queries, documents = torch.tensor([[1.0, 0.5, 0.0]]), torch.eye(3)
        >>> search(queries, documents, 2, normalize=False)
        (tensor([[1.0000, 0.5000]]), tensor([[0, 1]]))
        >>> search(queries, documents, 3, document_ids=["a", "b", "c"], exclude_ids=["a"])[1]
        [['b', 'c', None]]
    """
    by_tokens = "" if score == "dot" else f", score={score!r}"
    comm, call = get_context(group), f"search(k={k}, normalize={bool(normalize)}{by_tokens})"
    with comm.preparing(call):
        check_score(score)
        asked = read_side("queries", queries, query_mask, score)
        held = [read_side("documents", documents, document_mask, score)]
        if not is_count(k):
            raise ValueError(f"k must be a positive int, but got {k!r}.")
        if are_repeats(len(asked), documents, fixed_corpus):
            held, document_ids = [], None
        own = _read_options(len(asked), sum(map(len, held)), document_ids, exclude_ids, max_score)
    sides = {"queries": [asked], "documents": held}
    (all_queries, shard), device = describe_shards(comm, call, sides, _CPU)
    _check_sides(queries=all_queries, documents=shard)
    options = comm.all_gather(call, own)
    known, excluded, strings = _number_ids(options, shard)

    dtype, size = accumulation_dtype(all_queries.dtype, shard.dtype), (len(queries), int(k))
    with comm.preparing(call):
        scores = torch.full(size, -math.inf, dtype=dtype, device=asked.device)
        keys = torch.full(size, -1, dtype=torch.int64, device=asked.device)
        corpus, limits = Corpus(shard, known), options["max_score"]
    if len(all_queries) and corpus.size:
        depth, first = min(int(k), corpus.size), all_queries.own.start
        for block in search_in_blocks(
            comm,
            call,
            all_queries,
            corpus,
            depth,
            device=device,
            normalize=normalize,
            exclusions=Exclusions(options["exclude_counts"], excluded),
            max_scores=limits if limits.lt(math.inf).any() else None,
        ):
            rows = slice(block.queries.start - first, block.queries.stop - first)
            scores[rows, :depth] = block.scores
            keys[rows, :depth] = block.keys.masked_fill(block.scores == -math.inf, -1)
    if not strings:
        return scores, keys
    return scores, [[strings[key] if key >= 0 else None for key in row] for row in keys.tolist()]


def _read_options(
    queries: int, documents: int, document_ids: Any, exclude_ids: Any, max_score: Any
) -> dict[str, Any]:
    """What every rank needs of this one's arguments, in columns that a gather joins."""
    known: Any = []
    if document_ids is not None:
        known = read_ids(document_ids, "document_ids", (documents,), _CPU, strings=True)
        _check_signs("document_ids", document_ids, known)
    excluded: Any = []
    counts = torch.zeros(queries, dtype=torch.int64, device=_CPU)
    if exclude_ids is not None:
        excluded, counts = read_id_sets(exclude_ids, "exclude_ids", queries, _CPU)
        _check_signs("exclude_ids", exclude_ids, excluded)
    return {
        "document_ids": known,
        "exclude_ids": excluded,
        "exclude_counts": counts,
        "max_score": _read_limits(math.inf if max_score is None else max_score, queries),
    }


def _check_signs(name: str, given: Any, read: Ids) -> None:
    """Ids come back as int64, in which a large unsigned one would be negative."""
    parts = given if isinstance(given, list | tuple) else [given]
    if isinstance(read, Tensor) and read.lt(0).any():
        unsigned = (x for x in parts if isinstance(x, Tensor) and x.dtype == torch.uint64)
        if any(x.long().lt(0).any() for x in unsigned):
            raise ValueError(f"{name} must fit in int64; pass larger ids as strings.")


def _read_limits(max_score: Any, queries: int) -> Tensor:
    if not isinstance(max_score, Real | Tensor):
        kind = type(max_score).__name__
        raise TypeError(f"max_score must be a number or a Tensor, but got a {kind}.")
    given = max_score.detach().cpu() if isinstance(max_score, Tensor) else float(max_score)
    limits = torch.as_tensor(given, dtype=torch.float64, device=_CPU)
    if limits.shape not in ((), (queries,)):
        raise ValueError(
            f"max_score must be one number or have shape ({queries},), one for each query, "
            f"but got {tuple(limits.shape)}."
        )
    if limits.isnan().any():
        raise ValueError("max_score must not hold NaN.")
    return limits.expand(queries)


def _check_sides(**sides: Shard) -> None:
    check_widths("search", sides)
    for name, shard in sides.items():
        if shard.spoiled_ranks:
            raise ValueError(
                f"search: the {name} of {name_sources(shard.spoiled_ranks)} hold a NaN, an "
                "infinity, or a value whose square overflows."
            )


def _number_ids(options: dict[str, Any], shard: Shard) -> tuple[Tensor | None, Tensor, list[str]]:
    """The keys of all documents and of the excluded ones, and the strings that they stand for."""
    ids = options["document_ids"]
    if len(ids) not in (0, len(shard)):
        raise ValueError("search: some ranks passed document_ids, so all with documents must.")
    named = ids if len(ids) else torch.arange(min(1, len(shard)), device=_CPU)  # rows are integers
    (known, excluded), strings = as_numbers(
        "search", document_ids=named, exclude_ids=options["exclude_ids"]
    )
    return known if len(ids) else None, excluded, strings
