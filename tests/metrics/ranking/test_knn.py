import collections
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure

from lightning_gather.metrics import EmbeddingRetrieval, KNNAccuracy
from tests.checks import assert_close
from tests.search.tiles import small_tiles

EYE = torch.eye(3)


def measured(features, labels, bank=None, k=20):
    metric = KNNAccuracy(k)
    metric.update(features, labels)
    if bank:
        metric.update(*bank, bank=True)
    return metric.compute()


def dense(features, labels, bank, k):
    bank_features, bank_labels = bank or (features, labels)
    scores = F.normalize(features) @ F.normalize(bank_features).T
    right = 0
    for row, order in enumerate(scores.argsort(descending=True).tolist()):
        nearest = [column for column in order if bank or column != row][:k]
        # A Counter gives a tie to the label that it met first.
        votes = collections.Counter(bank_labels[column] for column in nearest)
        right += votes.most_common(1)[0][0] == labels[row]
    return torch.tensor(right / len(labels), dtype=torch.float64)


def random_case(seed):
    choice = random.Random(seed)

    def samples(count):
        labels = [choice.choice(["a", "b", "c"] if seed % 3 else [-4, 0, 9]) for _ in range(count)]
        return torch.randn(count, 5, dtype=torch.float64), labels

    scored, k = samples(choice.choice([2, 40, 300])), choice.choice([1, 2, 4, 20, 500])
    bank = samples(choice.choice([1, 30, 600])) if seed % 2 else None
    updates = [
        (choice.randrange(3), side[0][part::3], side[1][part::3], side is bank)
        for side in filter(None, (scored, bank))
        for part in range(3)
    ]
    return (k, updates), dense(*scored, bank, k)


def measure_own(cases):
    results = []
    for k, updates in cases:
        metric = KNNAccuracy(k)
        for rank, features, labels, is_bank in updates:
            if rank == dist.get_rank():
                metric.update(features, labels, bank=is_bank)
        with small_tiles():
            results.append(metric.compute())
    return results


def test_random_cases_agree_with_a_full_sort(ranks):
    cases, expected = zip(*map(random_case, range(20)), strict=True)
    assert_close(ranks.run(measure_own, cases), [list(expected)] * 3)


def test_it_agrees_with_scikit_learn():
    from sklearn.neighbors import KNeighborsClassifier  # here, or every rank would import it

    features = torch.randn(2500, 8, dtype=torch.float64)
    labels = (features[:, 0] + torch.randn(2500) > 0).long()  # two labels and an odd k never tie
    bank, scored = (features[200:], labels[200:]), (features[:200], labels[:200])
    expected = KNeighborsClassifier(7, metric="cosine").fit(*bank).score(*scored)
    assert measured(*scored, bank, k=7) == pytest.approx(expected)


def test_a_nan_is_not_a_neighbour():
    assert measured(EYE * math.nan, [0, 0, 0]).isnan()


@pytest.mark.parametrize(
    ("metric", "second", "points"), [(KNNAccuracy(), [0, 0, 1], 1), (EmbeddingRetrieval(), EYE, 9)]
)
def test_plot(metric, second, points):
    steps = [metric(EYE, second), metric(EYE, second)]
    for value, length in ((None, 1), (steps, 2)):
        _, axis = metric.plot(value, Figure().subplots())
        assert [len(line.get_ydata()) for line in axis.lines] == [length] * points
        assert axis.get_ylabel() == type(metric).__name__


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: KNNAccuracy(True), ValueError, "k must be a positive int"),
        (lambda: measured(EYE, [0, 1]), ValueError, "labels has 2 entries for 3 rows"),
        (lambda: measured(EYE, torch.ones(3)), TypeError, "labels must hold integers or strings"),
        (lambda: measured(EYE[:1], [0]), RuntimeError, "at least 2 samples"),
        (lambda: measured(EYE[:0], []), RuntimeError, "no data"),
        (lambda: measured(EYE[:0], [], (EYE, [0, 1, 2])), RuntimeError, "no features to score"),
        (lambda: measured(EYE, [0, 1, 2], (EYE[:0], [])), RuntimeError, "no features in the bank"),
        (lambda: measured(EYE, [0, 1, 2], (EYE, list("abc"))), TypeError, "labels are integers"),
        (lambda: measured(EYE, [0, 1, 2], (EYE[:, :2], [0, 1, 2])), ValueError, "have width 2"),
    ],
)
def test_bad_input(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
