"""Retrieval quality of embeddings."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gather._search import (
    Corpus,
    Score,
    Shard,
    check_score,
    is_count,
    read_id_sets,
    read_side,
    search_in_blocks,
)
from lightning_gather._similarity import Tokens
from lightning_gather._tree import read_ids
from lightning_gather.metrics._ranking._entries import Entries
from lightning_gather.metrics._ranking._judgements import (
    IdSets,
    Judgements,
    match_judgements,
    paired_judgements,
    read_grades,
)
from lightning_gather.metrics._ranking._measures import MEASURES, sum_measures
from lightning_gather.metrics._ranking._search_metric import SearchMetric, to_store
from lightning_gather.metrics._sync import call_name

_FIRST_STATES = ("queries", "documents", "document_ids", "relevant_ids", "relevant_counts")
_LATER_STATES = ("relevant_grades", "exclude_ids", "exclude_counts")  # release 0.1.0 lacks these
_DEFAULT_MEASURES = ("recall", "mrr", "ndcg")


class EmbeddingRetrieval(SearchMetric, embeddings=("queries", "documents")):
    """How well each query finds its relevant documents among those of all ranks.

    The measures are trec_eval's. A tie counts against the query, so a model that maps everything to
    one point scores 0. A NaN or an infinity in the embeddings makes every result NaN.

    Every rank must call ``compute``. Each searches its own documents. ``metric["mrr@10"]`` is one
    entry of the result as a metric for ``self.log``, and ``self.log_dict(metric)`` logs all.

    Args:
        top_k: The cut-offs. Each gives a key such as ``recall@k`` for each measure.
        measures: Any of "recall", "mrr", "ndcg", "hit", "precision" and "map".
        normalize: Whether scores are cosines, or else inner products.
        score: "dot", or "maxsim" for a vector for each token, as in ``search``.
        missing: For a relevant id that no document has: "raise", or "count" it as never found.
        pad_id: An entry of ``relevant_ids`` or ``exclude_ids`` that only fills its row, such as -1.
        kwargs: As for ``GatherMetric``, except ``id_state``.

    Examples:
        >>> metric = EmbeddingRetrieval(top_k=1)
        >>> metric.update(documents=torch.eye(3), document_ids=["a", "b", "c"])
        >>> metric.update(torch.eye(3)[:2], relevant_ids=[["a", "c"], ["c"]])
        >>> metric.compute()
        {'recall@1': tensor(0.2500), 'mrr@1': tensor(0.5000), 'ndcg@1': tensor(0.5000)}
    """

    queries: Any
    documents: Any
    document_ids: Any
    relevant_ids: Any  # those of all queries, end to end
    relevant_counts: Any  # how many of them each query has
    relevant_grades: Any
    exclude_ids: Any
    exclude_counts: Any

    # For the pickles of earlier releases.
    measures: Sequence[str] = _DEFAULT_MEASURES
    normalize = True
    missing = "raise"
    score: Score = "dot"

    def __init__(
        self,
        top_k: int | Sequence[int] = (1, 5, 10),
        *,
        measures: str | Sequence[str] = _DEFAULT_MEASURES,
        normalize: bool = True,
        missing: Literal["raise", "count"] = "raise",
        pad_id: int | str | None = None,
        score: Score = "dot",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_score(score)
        cutoffs = tuple(top_k) if isinstance(top_k, Iterable) else (top_k,)
        if not cutoffs or not all(map(is_count, cutoffs)):
            raise ValueError(f"top_k must be one or more positive ints, but got {top_k!r}.")
        if not isinstance(pad_id, int | str | None):
            raise TypeError(f"pad_id must be an int, a string or None, but got {pad_id!r}.")
        names = tuple(measures) if isinstance(measures, list | tuple) else (measures,)
        if not names or not all(isinstance(name, str) and name in MEASURES for name in names):
            raise ValueError(f"measures must be some of {list(MEASURES)}, but got {measures!r}.")
        if missing not in ("raise", "count"):
            raise ValueError(f'missing must be "raise" or "count", but got {missing!r}.')
        self.top_k, self.pad_id = tuple(dict.fromkeys(map(int, cutoffs))), pad_id
        self.measures = tuple(dict.fromkeys(map(str, names)))
        self.normalize, self.missing, self.score = bool(normalize), missing, score
        self._scores = Entries(self, [f"{name}@{k}" for name in self.measures for k in self.top_k])
        for name in _FIRST_STATES + _LATER_STATES:
            self.add_gather_state(name)

    def update(
        self,
        queries: Tensor | Sequence[Tensor] | None = None,
        documents: Tensor | Sequence[Tensor] | None = None,
        *,
        relevant_ids: Any = None,
        document_ids: Any = None,
        exclude_ids: Any = None,
        query_mask: Tensor | None = None,
        document_mask: Tensor | None = None,
    ) -> None:
        """Add queries, documents or both.

        Args:
            queries: ``(n, d)``. Without ``relevant_ids``, row i matches row i of ``documents``.
            documents: ``(m, d)``. Without ids they must come with their queries.
            relevant_ids: For each query, the id of a document or several: a tensor or an array of
                shape ``(n,)`` or ``(n, r)``, or a list of ids, of collections of ids, or of
                ``{id: grade}``. A grade is the gain in nDCG, and 0 or less is not relevant.
            document_ids: ``m`` integers or strings. Of the rows with one id, the first counts.
            exclude_ids: For each query, the documents to leave out of its ranking, such as itself.
                It takes the forms of ``relevant_ids``.
            query_mask: With ``score="maxsim"``, each side is ``(rows, tokens, d)`` with a mask of
                its real tokens, or a list of ``(tokens, d)``. Only real tokens are stored.
            document_mask: The same for ``documents``.
        """
        asked = _read(
            "queries", queries, self.score, query_mask=query_mask, relevant_ids=relevant_ids
        )
        held = _read(
            "documents",
            documents,
            self.score,
            document_mask=document_mask,
            document_ids=document_ids,
        )
        _check_combination(asked, held, relevant_ids, document_ids, exclude_ids)
        if held is not None:
            self.documents.append(to_store(held))
            if document_ids is not None:
                shape, device = (len(held),), held.device
                document_ids = read_ids(document_ids, "document_ids", shape, device, strings=True)
                self.document_ids.append(document_ids)
        if asked is not None:
            self.queries.append(to_store(asked))
            relevant_ids = document_ids if relevant_ids is None else relevant_ids
            if relevant_ids is not None:
                self._add_judgements(asked, relevant_ids, exclude_ids)

    def compute(self) -> dict[str, Tensor]:
        """Each measure at each cut-off, as a mean over all queries."""
        comm, settings = self._synced_comm, self._settings(pad_id=self.pad_id)
        call = f"{call_name(self)}({settings})"
        (queries, documents), device = self._describe_shards(call, "queries", "documents")
        self._check_sides({"queries": queries, "documents": documents})
        with comm.preparing(call):
            corpus, judgements = self._match_ids(queries, documents)
        blocks = search_in_blocks(
            comm,
            call,
            queries,
            corpus,
            min(max(self.top_k), corpus.size),
            device=device,
            normalize=self.normalize,
            exclusions=judgements.exclusions(len(queries)),
        )
        total_of = functools.partial(
            sum_measures,
            judgements=judgements,
            measures=self.measures,
            cutoffs=self.top_k,
            are_cosines=self.normalize,
            are_sums=self.score == "maxsim",
        )
        keys = list(self._scores)
        means = self._mean_over_queries(call, (queries, documents), blocks, total_of, len(keys))
        return dict(zip(keys, means, strict=True))

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Update the states, and return the measures of this batch alone."""
        scores = super().forward(*args, **kwargs)
        self._scores.note_step(scores)
        return scores

    def reset(self) -> None:
        """Forget all queries and documents."""
        super().reset()
        self._scores.note_step(None)

    def items(self) -> Iterable[tuple[str, Metric]]:
        """Each key with its metric, which is what ``self.log_dict`` asks for."""
        return [(key, self[key]) for key in self._scores]

    def __getitem__(self, key: str) -> Any:  # type: ignore[override]
        if key not in self._scores:
            raise KeyError(f"The keys are {list(self._scores)}, but got {key!r}.")
        return self._scores[key]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._settings()})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, items in _later_states(state, "").items():
            self.add_gather_state(name, persistent=self._persistent["relevant_counts"])
            setattr(self, name, items)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.update(_later_states(state_dict, prefix))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        super()._reduce_states(incoming_state | _later_states(incoming_state, ""))

    def _settings(self, pad_id: int | str | None = None) -> str:
        """The arguments, without those that have their default."""
        values = {
            name: getattr(self, name) for name in ("measures", "normalize", "missing", "score")
        }
        changed = {name: x for name, x in values.items() if x != getattr(EmbeddingRetrieval, name)}
        shown = {"top_k": self.top_k, **changed, "pad_id": pad_id}
        return ", ".join(f"{name}={x!r}" for name, x in shown.items() if x is not None)

    def _add_judgements(
        self, queries: Tensor | Tokens, relevant_ids: Any, exclude_ids: Any
    ) -> None:
        ids, counts = read_id_sets(relevant_ids, "relevant_ids", len(queries), queries.device)
        self.relevant_ids.append(ids)
        self.relevant_counts.append(counts)
        self.relevant_grades.append(read_grades(relevant_ids, len(ids), queries.device))
        if exclude_ids is None:
            self.exclude_counts.append(torch.zeros_like(counts))
        else:
            ids, counts = read_id_sets(exclude_ids, "exclude_ids", len(queries), queries.device)
            self.exclude_ids.append(ids)
            self.exclude_counts.append(counts)

    def _match_ids(self, queries: Shard, documents: Shard) -> tuple[Corpus, Judgements]:
        call, with_ids = call_name(self), (len(self.relevant_counts), len(self.document_ids))
        if not any(with_ids):
            return Corpus(documents), paired_judgements(len(queries))
        if with_ids != (len(queries), len(documents)):
            raise ValueError(f"{call}: some updates had ids and some had none. Give ids in all.")
        keys, judgements = match_judgements(
            call,
            self.document_ids,
            IdSets(self.relevant_ids, self.relevant_counts),
            self.relevant_grades,
            IdSets(self.exclude_ids, self.exclude_counts),
            self.pad_id,
            allow_missing=self.missing == "count",
        )
        return Corpus(documents, keys), judgements


def _later_states(states: dict[str, Any], prefix: str) -> dict[str, list[Tensor]]:
    """What stored states of release 0.1.0 lack: every grade is 1, and nothing is excluded."""
    if f"{prefix}relevant_grades" in states or f"{prefix}relevant_counts" not in states:
        return {}
    counts = states[f"{prefix}relevant_counts"]
    grades = [each.new_ones(int(each.sum()), dtype=torch.float32) for each in counts]
    later: list[list[Tensor]] = [grades, [], list(map(torch.zeros_like, counts))]
    return {prefix + name: items for name, items in zip(_LATER_STATES, later, strict=True)}


def _read(name: str, side: Any, score: Score, **beside: Any) -> Tensor | Tokens | None:
    """``beside`` has the side's mask, and then its ids."""
    if side is not None:
        return read_side(name, side, next(iter(beside.values())), score)
    for other, value in beside.items():
        if value is not None:
            raise ValueError(
                f"{other} {'were' if other.endswith('s') else 'was'} given without {name}."
            )
    return None


def _check_combination(
    queries: Any, documents: Any, relevant_ids: Any, document_ids: Any, exclude_ids: Any
) -> None:
    if queries is None and documents is None:
        raise ValueError("update needs queries, documents or both.")
    if exclude_ids is not None and (queries is None or relevant_ids is document_ids is None):
        raise ValueError("exclude_ids need queries, and relevant_ids or document_ids.")
    is_paired = queries is not None and relevant_ids is None
    if documents is not None and document_ids is None and not is_paired:
        raise ValueError("documents need document_ids, unless row i belongs to query i.")
    if is_paired:
        if documents is None:
            raise ValueError("queries need relevant_ids, or documents that match them row by row.")
        if len(queries) != len(documents) or (len(queries) and queries.shape != documents.shape):
            raise ValueError(
                "Without relevant_ids, queries and documents must have one shape, "
                f"but got {tuple(queries.shape)} and {tuple(documents.shape)}."
            )
