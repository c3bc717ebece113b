import collections
import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure

from lightning_gather.metrics import EmbeddingRetrieval, KNNAccuracy
from tests.checks import assert_close, own_rows
from tests.search.tiles import small_tiles

EYE = torch.eye(3)


def measured(features, labels, bank=None, k=20, temperature=None):
    metric = KNNAccuracy(k, temperature=temperature)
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


def vote_on_own_rows(scored, bank, temperatures):
    scored = [own_rows(column, (0, 150, 50)) for column in scored]
    bank = [own_rows(column, (450, 0, 150)) for column in bank]
    with small_tiles():
        return [measured(*scored, bank, 50, each).item() for each in temperatures]


def test_weighted_votes_agree_with_lightly(ranks):
    from lightly.utils.benchmarking import knn_predict

    labels = torch.randint(12, (800,))
    features = F.normalize(torch.randn(12, 6)[labels] + torch.randn(800, 6)).double()
    bank, scored = (features[200:], labels[200:]), (features[:200], labels[:200])
    temperatures, expected = (0.01, 0.07, 1), []
    for temperature in temperatures:
        winners = knn_predict(scored[0], bank[0].T, bank[1], 12, 50, temperature)[:, 0]
        expected.append((winners == scored[1]).double().mean().item())
    assert len(set(expected)) == 3
    assert_close(ranks.run(vote_on_own_rows, scored, bank, temperatures), [expected] * 3)


@pytest.mark.parametrize(("temperature", "k"), [(5e-324, 1), (1e-9, 1), (math.inf, 9)])
def test_extreme_temperatures_give_the_nearest_or_the_majority(temperature, k):
    features, labels = torch.randn(200, 4), torch.randint(3, (200,))
    assert measured(features, labels, None, 9, temperature) == measured(features, labels, None, k)


def test_of_equally_near_neighbours_the_smaller_label_votes():
    for labels in ([2, 1, 3], [1, 3, 2]):
        assert measured(EYE[:1], [1], (EYE[[1, 1, 1]], labels), k=1) == 1


@pytest.mark.parametrize("rows", [1, 4])
def test_a_first_token_does_not_keep_the_others_alive(rows):
    first, knn, retrieval = torch.randn(rows, 50, 8)[:, 0], KNNAccuracy(), EmbeddingRetrieval()
    knn.update(first, range(rows))
    retrieval.update(first, first)
    for (kept,) in (knn.features, retrieval.queries, retrieval.documents):
        assert kept.equal(first)
        assert kept.untyped_storage().nbytes() == first.nbytes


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
        (lambda: KNNAccuracy(temperature=0), ValueError, "temperature must be positive"),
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
