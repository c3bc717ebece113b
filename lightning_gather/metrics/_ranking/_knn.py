"""The accuracy of a nearest-neighbour vote among embeddings."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lightning_gather._search import (
    Corpus,
    Exclusions,
    SearchResult,
    as_numbers,
    check_embeddings,
    is_count,
    search_in_blocks,
)
from lightning_gather._tree import read_ids
from lightning_gather.metrics._ranking._search_metric import SearchMetric, without_gaps
from lightning_gather.metrics._sync import NoDataError, call_name


class KNNAccuracy(SearchMetric, embeddings=("features", "bank_features")):
    """The share of samples whose ``k`` nearest neighbours by cosine vote for their label.

    Neighbours come from the bank of all ranks. With no bank, each sample searches all the others.
    Of equally near neighbours the smaller label counts as nearer, and a tied vote goes to the tied
    label with the nearest neighbour. A NaN or an infinity in the features makes the result NaN.

    Every rank must call ``compute``. Each searches its own part of the bank.

    Args:
        k: The number of neighbours. Where there are fewer, all vote.
        temperature: With one, a vote weighs ``exp(cosine / temperature)``, and else 1.
        kwargs: As for ``GatherMetric``, except ``id_state``.

    Examples:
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
    temperature: float | None = None  # for the pickles of release 0.1.0

    def __init__(self, k: int = 20, *, temperature: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not is_count(k):
            raise ValueError(f"k must be a positive int, but got {k!r}.")
        if temperature is not None and not (isinstance(temperature, Real) and temperature > 0):
            raise ValueError(f"temperature must be positive or None, but got {temperature!r}.")
        self.k, self.temperature = int(k), temperature and float(temperature)
        for name in ("features", "labels", "bank_features", "bank_labels"):
            self.add_gather_state(name)

    def update(self, features: Tensor, labels: Any, *, bank: bool = False) -> None:
        """Add ``(n, d)`` features with ``n`` integer or string labels: to score, or to the bank."""
        check_embeddings(features, "features")
        labels = read_ids(labels, "labels", (len(features),), features.device, strings=True)
        (self.bank_labels if bank else self.labels).append(labels)
        (self.bank_features if bank else self.features).append(without_gaps(features))

    def compute(self) -> Tensor:
        """The accuracy over all samples that are not in the bank."""
        comm, name = self._synced_comm, call_name(self)
        call = f"{name}(k={self.k}, temperature={self.temperature})"
        (samples, bank), device = self._describe_shards(call, "features", "bank_features")
        has_bank = bank.was_given
        bank = bank if has_bank else samples
        self._check_sides({"features to score": samples, "features in the bank": bank})
        k = min(self.k, len(bank) - (not has_bank))
        if not k:
            raise NoDataError(f"{name}: with no bank, it takes at least 2 samples.")
        (labels, bank_labels), _ = as_numbers(
            name, labels=self.labels, bank_labels=self.bank_labels if has_bank else self.labels
        )
        # Keys follow the labels, so that a tie ends alike wherever the rows are.
        label_of_key, order = bank_labels.sort()
        keys = order.argsort()
        exclusions = Exclusions(
            torch.full_like(labels, not has_bank), keys[:0] if has_bank else keys
        )
        corpus = Corpus(bank, keys)
        blocks = search_in_blocks(
            comm, call, samples, corpus, k, device=device, normalize=True, exclusions=exclusions
        )

        def total_of(block: SearchResult) -> Tensor:
            votes = label_of_key[block.keys.cpu()]
            winners = _count_votes(votes, _weigh(block.scores.cpu().double(), self.temperature))
            return (winners == labels[block.queries]).sum(dtype=torch.float64)

        return self._mean_over_queries(call, (samples, bank), blocks, total_of, 1)[0]


def _weigh(cosines: Tensor, temperature: float | None) -> Tensor:
    """The weights of each row relative to its first and largest, so that none overflows."""
    if temperature is None:
        return torch.ones_like(cosines)
    return ((cosines - cosines[:, :1]) / temperature).exp()


def _count_votes(labels: Tensor, weights: Tensor) -> Tensor:
    """The label of each row with the most weight; of several, the one that comes first."""
    slots = torch.searchsorted(labels.sort(1).values, labels)  # one for each label of a row
    totals = torch.zeros_like(weights).scatter_add_(1, slots, weights).gather(1, slots)
    return labels.gather(1, totals.argmax(1, keepdim=True))[:, 0]
