"""The accuracy of a nearest-neighbour vote among embeddings."""

from typing import Any

import torch
from torch import Tensor

from lightning_gather.metrics._ranking._ids import as_numbers, read_ids
from lightning_gather.metrics._ranking._search import Pairs, search
from lightning_gather.metrics._ranking._search_metric import (
    SearchMetric,
    check_embeddings,
    is_count,
)
from lightning_gather.metrics._sync import NoDataError, call_name


class KNNAccuracy(SearchMetric):
    """The share of samples whose ``k`` nearest neighbours by cosine vote for their label.

    Neighbours come from the bank of all ranks. With no bank, each sample searches all the others.
    Every vote counts alike, and a tied vote goes to the tied label with the nearest neighbour. A
    NaN or an infinity in the features makes the result NaN.

    Every rank must call ``compute``. Each scores its share of the samples.

    Args:
        k: The number of neighbours. Where there are fewer, all vote.
        kwargs: As for ``GatherMetric``, except ``id_state``.

    Example:
        >>> metric = KNNAccuracy(k=1)
        >>> metric.update(torch.eye(2), ["cat", "dog"], bank=True)
        >>> metric.update(torch.tensor([[0.9, 0.1], [0.8, 0.3]]), ["cat", "dog"])
        >>> metric.compute()
        tensor(0.5000)
    """

    features: Any
    labels: Any
    bank_features: Any
    bank_labels: Any

    def __init__(self, k: int = 20, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not is_count(k):
            raise ValueError(f"k must be a positive int, but got {k!r}.")
        self.k = int(k)
        for name in ("features", "labels", "bank_features", "bank_labels"):
            self.add_gather_state(name)

    def update(self, features: Tensor, labels: Any, *, bank: bool = False) -> None:
        """Add ``(n, d)`` features with ``n`` integer or string labels: to score, or to the bank."""
        check_embeddings(features, "features")
        (self.bank_labels if bank else self.labels).append(read_ids(labels, "labels", features))
        (self.bank_features if bank else self.features).append(features)

    def compute(self) -> Tensor:
        """The accuracy over all samples that are not in the bank."""
        call, has_bank = call_name(self), isinstance(self.bank_features, Tensor)
        features = self.features
        bank = self.bank_features if has_bank else features
        self._check_sides(**{"features to score": features, "features in the bank": bank})
        k = min(self.k, len(bank) - (not has_bank))
        if not k:
            raise NoDataError(f"{call}: with no bank, it takes at least 2 samples.")
        labels, bank_labels = as_numbers(
            call, labels=self.labels, bank_labels=self.bank_labels if has_bank else self.labels
        )
        every = torch.arange(len(bank), device="cpu")

        def total_of(block: slice) -> Tensor:
            themselves = every[:0] if has_bank else every[block]
            pairs = Pairs(themselves - block.start, themselves)
            neighbours = search(features[block], bank, every, k, pairs).columns.cpu()
            return (_vote(bank_labels[neighbours]) == labels[block]).sum(dtype=torch.float64)

        return self._mean_over_queries(f"k={self.k}", features, bank, 1, total_of)[0]


def _vote(labels: Tensor) -> Tensor:
    """The most frequent label of each row; of several, the one that comes first."""
    ordered = labels.sort(1).values
    votes = torch.searchsorted(ordered, labels, right=True) - torch.searchsorted(ordered, labels)
    return labels.gather(1, votes.argmax(1, keepdim=True))[:, 0]
