"""InfoNCE, the loss of retrievers, with the options of today's recipes."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._similarity import Impl
from lightning_gather.losses._directions import (
    DEFAULT_DIRECTIONS,
    GUIDE,
    LOG_Q,
    PartitionMode,
    Recipe,
)
from lightning_gather.losses._engine import (
    GlobalBatch,
    LossInputs,
    Outcome,
    Source,
    compiled_whole,
    evaluate,
    paired_softmax,
)
from lightning_gather.losses._inputs import (
    check_same_rows,
    check_smoothing,
    checked_negatives,
    checked_pairs,
    ids_by_row,
    numbers_by_row,
)


@compiled_whole("queries", "documents", "negatives", stats=("accuracy",))
def info_nce_loss(
    queries: Tensor,
    documents: Tensor,
    logit_scale: float | Tensor,
    *,
    negatives: Tensor | None = None,
    ids: Tensor | Sequence[str] | None = None,
    negative_ids: Tensor | Sequence[Any] | None = None,
    label_smoothing: float = 0.0,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
    query_ids: Tensor | Sequence[str] | None = None,
    shared_negatives: Tensor | None = None,
    in_batch: bool = True,
    directions: Collection[str] = DEFAULT_DIRECTIONS,
    partition_mode: PartitionMode = "joint",
    false_negative_margin: float | None = None,
    guide: Sequence[Tensor] | None = None,
    return_stats: bool = False,
    weights: Tensor | None = None,
    log_q: Tensor | None = None,
    negative_log_q: Tensor | None = None,
    shared_log_q: Tensor | None = None,
) -> Any:
    """The mean cross-entropy of each query over the documents and hard negatives of all ranks.

    The other arguments, the result and the gradient rule are those of ``clip_loss``. Every rank
    must call this.

    Args:
        queries: ``(n, d)``. Row i matches row i of ``documents``.
        documents: ``(n, d)``.
        negatives: ``(m, d)`` or ``(n, k, d)``, in any number on each rank. All queries see all.
        ids: ``(n,)`` integers or strings that name the documents. A candidate with the id of a
            query's own document is left out of that query's negatives.
        negative_ids: The same for ``negatives``: ``(m,)`` or ``(n, k)``. It needs ``ids``.
        query_ids: ``(n,)`` ids. Pairs with the same query are no negatives of each other.
        shared_negatives: ``(s, d)``, the same on every rank, such as a queue. They count once,
            never travel and get no gradient.
        in_batch: With False, the other pairs' documents are no negatives, as in MoCo.
        directions: ``"query_to_doc"``, and any of ``"query_to_query"``, ``"doc_to_query"`` and
            ``"doc_to_doc"``. The last leaves out a pair's own ``(n, k, d)`` negatives.
        partition_mode: ``"joint"`` for one softmax over all directions, or ``"per_direction"`` for
            the mean of one loss each.
        false_negative_margin: Drop a negative whose cosine exceeds its pair's own by more than
            this, in every direction. It may be negative.
        guide: A frozen model's ``(queries, documents[, negatives])``, of any width. Their cosines
            then decide what is dropped, and the margin is 0 unless given.
        return_stats: Return ``(loss, stats)``. ``stats["accuracy"]`` is the share of all ranks'
            pairs whose positive beats every negative that they see.
        log_q: ``(n,)``, the log of each document's sampling probability. It is subtracted from that
            document's scaled logit for every query, its own included, and gets no gradient.
        negative_log_q, shared_log_q: The same for ``negatives`` and ``shared_negatives``. With any
            of the three, every kind of candidate needs its own.

    Examples:
        >>> import torch
        >>> info_nce_loss(torch.eye(4), torch.eye(4), 2.0, negatives=torch.ones(1, 4))
        tensor(0.5732)
    """
    recipe = Recipe(directions, partition_mode, in_batch, false_negative_margin)
    accuracies = {"accuracy": slice(None)} if return_stats else {}

    def describe() -> LossInputs:
        check_smoothing(label_smoothing)
        recipe.check()
        own = _checked_vectors(queries, documents, negatives)
        if negatives is not None:
            _check_owners(negatives, len(queries), recipe)
        shared = None
        if shared_negatives is not None:
            if guide is not None:
                raise ValueError(
                    "guide cannot be combined with shared_negatives, for which it has no "
                    "embeddings. Use false_negative_margin alone."
                )
            shared = checked_negatives("shared_negatives", shared_negatives, documents)
        of_guide, columns = _checked_guide(guide, own), recipe.columns(guide is not None)
        sources = {name: Source(own.get(name), name in columns) for name in GUIDE}
        sources["shared_negatives"] = Source(shared, is_shared=True)
        for name, guide_name in GUIDE.items():
            sources[guide_name] = Source(of_guide.get(name), name in columns, is_frozen=True)
        pairs = ("queries", "documents"), (GUIDE["queries"], GUIDE["documents"])
        per_row = {
            "ids": ids_by_row("ids", ids, queries, "queries"),
            "query_ids": ids_by_row("query_ids", query_ids, queries, "queries"),
            "negative_ids": ids_by_row("negative_ids", negative_ids, negatives, "negatives"),
            "weights": numbers_by_row("weights", weights, queries, "queries"),
        }
        candidates = documents, negatives, shared_negatives
        logs = zip(LOG_Q.items(), candidates, (log_q, negative_log_q, shared_log_q), strict=True)
        for (source, name), vectors, given in logs:
            per_row[name] = numbers_by_row(name, given, vectors, source)
        numbers, has_owners = {"logit_scale": logit_scale}, "doc_to_doc" in recipe.directions
        return LossInputs(sources, numbers, normalize, pairs, per_row, has_own_blocks=has_owners)

    def score(batch: GlobalBatch) -> Outcome:
        biases = recipe.biases(batch)
        blocks = recipe.blocks(batch, _negatives_each(negatives), biases)
        if all(max(batch.meta.counts[block.columns]) < 0 for block in blocks):
            raise ValueError(
                "info_nce_loss: in_batch=False needs negatives or shared_negatives, but both are "
                "None on every rank."
            )
        return paired_softmax(
            batch,
            blocks,
            smoothing=label_smoothing,
            copies=recipe.copies,
            accuracies=accuracies,
            weights=batch.per_row("weights"),
            bias=biases.get("documents"),
        )

    agreed = recipe.changes() | ({"return_stats": True} if return_stats else {})
    agreed |= {"label_smoothing": label_smoothing or 0, "normalize": bool(normalize)}
    return evaluate("info_nce_loss", describe, score, impl, group, accuracies, **agreed)


def _checked_vectors(queries: Any, documents: Any, negatives: Any) -> dict[str, Tensor]:
    rows, columns = checked_pairs(queries=queries, documents=documents)
    vectors = {"queries": rows, "documents": columns}
    if negatives is not None:
        vectors["negatives"] = checked_negatives("negatives", negatives, columns)
    return vectors


def _checked_guide(guide: Any, own: dict[str, Tensor]) -> dict[str, Tensor]:
    if guide is None:
        return {}
    if not isinstance(guide, tuple | list) or len(guide) not in (2, 3):
        raise TypeError("guide must be a tuple: (queries, documents[, negatives]).")
    rows, columns = checked_pairs(**{GUIDE["queries"]: guide[0], GUIDE["documents"]: guide[1]})
    vectors = {"queries": rows, "documents": columns, "negatives": rows[:0]}
    if len(guide) == 3 and guide[2] is not None:
        vectors["negatives"] = checked_negatives(GUIDE["negatives"], guide[2], columns)
    for name, of_guide in vectors.items():
        check_same_rows(**{name: own.get(name, rows[:0]), GUIDE[name]: of_guide})
    return vectors


def _negatives_each(negatives: Tensor | None) -> int | None:
    """The k of ``(n, k, d)``. With no rows, the pairs would claim the next rank's negatives."""
    if negatives is None or negatives.ndim != 3 or not len(negatives):
        return None
    return negatives.shape[1]


def _check_owners(negatives: Tensor, pairs: int, recipe: Recipe) -> None:
    if _negatives_each(negatives) and "doc_to_doc" in recipe.directions and len(negatives) != pairs:
        raise ValueError(
            f"With 'doc_to_doc', negatives of shape (n, k, d) need a row for each of the {pairs} "
            f"pairs, but got {tuple(negatives.shape)}. Pass (m, d) for those that belong to none."
        )
