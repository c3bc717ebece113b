"""Retrieval quality of embeddings."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_gather._tree import first_of_each_id
from lightning_gather.metrics._ranking._entries import Entries
from lightning_gather.metrics._ranking._ids import as_numbers, read_id_sets, read_ids
from lightning_gather.metrics._ranking._measures import MEASURES, sum_measures
from lightning_gather.metrics._ranking._search import Pairs, search
from lightning_gather.metrics._ranking._search_metric import (
    SearchMetric,
    check_embeddings,
    is_count,
)
from lightning_gather.metrics._sync import call_name

_STATES = ("queries", "documents", "document_ids", "relevant_ids", "relevant_counts")


class EmbeddingRetrieval(SearchMetric):
    """Recall, MRR and nDCG of finding each query's relevant documents among those of all ranks.

    Scores are cosines. A tie counts against the query, so a model that maps everything to one
    point scores 0. A NaN or an infinity in the embeddings makes every result NaN.

    Every rank must call ``compute``. Each scores its share of the queries. ``metric["mrr@10"]`` is
    one entry of the result as a metric for ``self.log``, and ``self.log_dict(metric)`` logs all.

    Args:
        top_k: The cut-offs. Each gives the keys ``recall@k``, ``mrr@k`` and ``ndcg@k``.
        pad_id: An entry of ``relevant_ids`` that only fills its row, such as -1.
        kwargs: As for ``GatherMetric``, except ``id_state``.

    Example:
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

    def __init__(
        self,
        top_k: int | Sequence[int] = (1, 5, 10),
        *,
        pad_id: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        cutoffs = tuple(top_k) if isinstance(top_k, Iterable) else (top_k,)
        if not cutoffs or not all(map(is_count, cutoffs)):
            raise ValueError(f"top_k must be one or more positive ints, but got {top_k!r}.")
        if not isinstance(pad_id, int | str | None):
            raise TypeError(f"pad_id must be an int, a string or None, but got {pad_id!r}.")
        self.top_k, self.pad_id = tuple(dict.fromkeys(map(int, cutoffs))), pad_id
        self._scores = Entries(self, [f"{name}@{k}" for name in MEASURES for k in self.top_k])
        for name in _STATES:
            self.add_gather_state(name)

    def update(
        self,
        queries: Tensor | None = None,
        documents: Tensor | None = None,
        *,
        relevant_ids: Any = None,
        document_ids: Any = None,
    ) -> None:
        """Add queries, documents or both.

        Args:
            queries: ``(n, d)``. Without ``relevant_ids``, row i matches row i of ``documents``.
            documents: ``(m, d)``. Without ids they must come with their queries.
            relevant_ids: For each query, the id of a document or several: a tensor or an array of
                shape ``(n,)`` or ``(n, r)``, or a list of ids or of collections of ids.
            document_ids: ``m`` integers or strings. Of the rows with one id, the first counts.
        """
        _check_combination(queries, documents, relevant_ids, document_ids)
        if documents is not None:
            self.documents.append(documents)
            if document_ids is not None:
                self.document_ids.append(read_ids(document_ids, "document_ids", documents))
        if queries is not None:
            self.queries.append(queries)
            relevant_ids = document_ids if relevant_ids is None else relevant_ids
            if relevant_ids is not None:
                ids, counts = read_id_sets(relevant_ids, "relevant_ids", queries, self.pad_id)
                self.relevant_ids.append(ids)
                self.relevant_counts.append(counts)

    def compute(self) -> dict[str, Tensor]:
        """The three measures at each cut-off, as means over all queries."""
        queries, documents = self.queries, self.documents
        self._check_sides(queries=queries, documents=documents)
        chosen, columns, counts = self._match_ids()
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        depth = min(max(self.top_k), len(chosen))

        def total_of(block: slice) -> Tensor:
            rows = torch.repeat_interleave(counts[block])
            wanted = columns[starts[block.start] : starts[block.stop]]
            entries = (rows * len(chosen) + wanted).unique()  # an id named twice counts once
            pairs = Pairs(entries // len(chosen), entries % len(chosen))
            found = search(queries[block], documents, chosen, depth, pairs)
            return sum_measures(found, pairs.rows, self.top_k)

        keys = list(self._scores)
        means = self._mean_over_queries(
            f"top_k={self.top_k}", queries, documents, len(keys), total_of
        )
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
        return f"{type(self).__name__}(top_k={self.top_k})"

    def _match_ids(self) -> tuple[Tensor, Tensor, Tensor]:
        """The documents that count, each relevant one's place among them, and their counts."""
        call, size = call_name(self), len(self.queries)
        with_ids = len(self.relevant_counts), len(self.document_ids)
        if not any(with_ids):
            rows = torch.arange(size, device="cpu")
            return rows, rows, torch.ones_like(rows)
        if with_ids != (size, len(self.documents)):
            raise ValueError(f"{call}: some updates had ids and some had none. Give ids in all.")
        counts = self.relevant_counts.cpu()
        if not counts.all():
            raise ValueError(
                f"{call}: {int((counts == 0).sum())} of {size} queries have no relevant id. "
                "Leave them out, as their recall has no value."
            )
        known, wanted = as_numbers(
            call, document_ids=self.document_ids, relevant_ids=self.relevant_ids
        )
        chosen = torch.from_numpy(first_of_each_id(known, "document_ids"))
        known = known[chosen]
        columns = torch.searchsorted(known, wanted).clamp_(max=len(known) - 1)
        missing = (known[columns] != wanted).nonzero().flatten().tolist()
        if missing:
            example = self.relevant_ids[missing[0]]
            example = example if isinstance(example, str) else int(example)
            raise ValueError(
                f"{call}: the relevant id {example!r} is not among the {len(known)} document ids "
                f"of all ranks. {len(missing)} of {len(wanted)} relevant ids are missing."
            )
        return chosen, columns, counts


def _check_combination(queries: Any, documents: Any, relevant_ids: Any, document_ids: Any) -> None:
    sides = (
        ("queries", queries, "relevant_ids", relevant_ids),
        ("documents", documents, "document_ids", document_ids),
    )
    for name, side, ids_name, ids in sides:
        if side is not None:
            check_embeddings(side, name)
        elif ids is not None:
            raise ValueError(f"{ids_name} were given without {name}.")
    if queries is None and documents is None:
        raise ValueError("update needs queries, documents or both.")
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
