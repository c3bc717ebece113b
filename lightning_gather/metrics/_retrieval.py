"""Retrieval quality of paired embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_gather.collectives._exchange import Options, exchange
from lightning_gather.collectives._precision import accumulation_dtype
from lightning_gather.metrics._gather_metric import GatherMetric
from lightning_gather.metrics._ranking import rank_own_documents


class EmbeddingRetrieval(GatherMetric):
    """Recall, MRR and nDCG of finding each query's own document among those of all ranks.

    Row i of ``queries`` matches row i of ``documents``, and scores are cosines. A tie counts
    against the query, so a model that maps everything to one point scores 0. A NaN or an infinity
    in the embeddings makes every result NaN.

    Every rank must call ``compute``. Each scores its share of the queries.

    Args:
        top_k: The cut-offs. Each gives the keys ``recall@k``, ``mrr@k`` and ``ndcg@k``.
        kwargs: As for ``GatherMetric``.

    Example:
        >>> metric = EmbeddingRetrieval(top_k=1)
        >>> metric.update(torch.eye(4), torch.eye(4)[[0, 1, 3, 2]])
        >>> metric.compute()
        {'recall@1': tensor(0.5000), 'mrr@1': tensor(0.5000), 'ndcg@1': tensor(0.5000)}
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    queries: Any
    documents: Any

    def __init__(self, top_k: int | Sequence[int] = (1, 5, 10), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.top_k = tuple(top_k) if isinstance(top_k, Sequence) else (top_k,)
        if not self.top_k or not all(isinstance(k, int) and k > 0 for k in self.top_k):
            raise ValueError(f"top_k must be one or more positive ints, but got {top_k!r}.")
        self.add_gather_state("queries")
        self.add_gather_state("documents")

    def update(self, queries: Tensor, documents: Tensor) -> None:
        """Add ``(n, d)`` queries and their ``(n, d)`` documents."""
        for name, tensor in (("queries", queries), ("documents", documents)):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a Tensor, but got a {type(tensor).__name__}.")
        if queries.shape != documents.shape or (queries.ndim != 2 and queries.shape != (0,)):
            raise ValueError(
                "queries and documents must have one shape (rows, width), "
                f"but got {tuple(queries.shape)} and {tuple(documents.shape)}."
            )
        self.queries.append(queries)
        self.documents.append(documents)

    def compute(self) -> dict[str, Tensor]:
        """The three measures at each cut-off, as means over all queries."""
        call, size = f"{type(self).__name__}.compute", len(self.queries)
        if not size:
            raise RuntimeError(f"{call}: there is no data, as every update had zero rows.")
        dtype = accumulation_dtype(self.queries.dtype, self.documents.dtype)
        queries, documents = self.queries.to(dtype), self.documents.to(dtype)
        route = self._synced_route
        first, last = (size * rank // route.size for rank in (route.rank, route.rank + 1))

        def count_own_ranks() -> Tensor:
            ranks = rank_own_documents(queries[first:last], documents, first)
            deepest = min(max(self.top_k), size)
            return ranks.clamp(max=deepest + 1).bincount(minlength=deepest + 2)[None, 1:-1].cpu()

        # Counts are integers, so the result does not depend on how the queries were shared.
        counts = exchange(route, f"{call}(top_k={self.top_k})", count_own_ranks, Options()).sum(0)
        shares = counts.double() / size
        if not (queries.isfinite().all() and documents.isfinite().all()):
            shares.fill_(math.nan)
        ranks = torch.arange(1, len(shares) + 1, dtype=torch.float64, device="cpu")
        gains = {"recall": shares, "mrr": shares / ranks, "ndcg": shares / (ranks + 1).log2()}
        return {
            f"{name}@{k}": gain[:k].sum().to(queries.device, dtype)
            for name, gain in gains.items()
            for k in self.top_k
        }
