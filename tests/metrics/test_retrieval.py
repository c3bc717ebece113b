import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import ndcg_score, top_k_accuracy_score

from lightning_gather.metrics import EmbeddingRetrieval, _ranking
from tests.checks import assert_close, own_rows


def measured(queries, documents, **options):
    metric = EmbeddingRetrieval(**options)
    metric.update(queries, documents)
    return metric.compute()


def measure_own(queries, documents, split):
    metric = EmbeddingRetrieval()
    batches = (own_rows(side, split).split(4) for side in (queries, documents))
    for pair in zip(*batches, strict=True):
        if len(pair[0]):
            metric.update(*pair)
    with mock.patch.object(_ranking, "_STRIP_BYTES", 1000):
        return metric.compute()


def by_scikit_learn(queries, documents):
    scores = (F.normalize(queries) @ F.normalize(documents).T).numpy()
    own = np.arange(len(scores))
    places = 1 + ((-scores).argsort(1) == own[:, None]).argmax(1)
    results = {}
    for k in (1, 5, 10):
        results[f"recall@{k}"] = top_k_accuracy_score(own, scores, k=k)
        results[f"mrr@{k}"] = np.mean((places <= k) / places)
        results[f"ndcg@{k}"] = ndcg_score(np.eye(len(scores)), scores, k=k)
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in results.items()}


@pytest.mark.parametrize("split", [(20, 13, 8), (0, 40, 1)], ids=str)
@pytest.mark.parametrize("offset", [0, 3], ids=["mixed scores", "negative scores"])
def test_any_split_agrees_with_scikit_learn(ranks, split, offset):
    queries = torch.randn(41, 6, dtype=torch.float64)
    documents = queries + torch.randn_like(queries)
    queries[:, 0] += offset
    documents[:, 0] -= offset
    expected = by_scikit_learn(queries, documents)
    assert_close(ranks.run(measure_own, queries, documents, split), [expected] * 3)


def test_fewer_queries_than_ranks(ranks):
    for result in ranks.run(measure_own, torch.eye(2), torch.eye(2).flip(0), (0, 2, 0)):
        assert (result["recall@1"], result["recall@10"], result["mrr@5"]) == (0, 1, 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 37, 768])
def test_a_collapsed_model_scores_zero(dtype, width):
    for point in (torch.randn(1, width, dtype=dtype), torch.zeros(1, width, dtype=dtype)):
        assert set(map(float, measured(*[point.repeat(131, 1)] * 2).values())) == {0}


def test_autocast_changes_nothing():
    queries, documents = 10 + torch.randn(2, 50, 8)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = measured(queries, documents)
    assert under_autocast == measured(queries, documents)


def test_a_nan_is_not_a_match():
    queries = torch.eye(3)
    queries[0, 0] = math.nan
    assert all(value.isnan() for value in measured(queries, torch.eye(3)).values())


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: EmbeddingRetrieval(top_k=(1, 0)), ValueError, "top_k must be"),
        (lambda: EmbeddingRetrieval(top_k=()), ValueError, "top_k must be"),
        (lambda: measured(torch.ones(2, 3), torch.ones(3, 3)), ValueError, r"\(2, 3\) and \(3, 3"),
        (lambda: measured(torch.ones(2), torch.ones(2)), ValueError, "rows, width"),
        (lambda: measured([1.0], torch.ones(2)), TypeError, "queries must be a Tensor"),
        (lambda: measured(torch.ones(0, 3), torch.ones(0, 3)), RuntimeError, "no data"),
    ],
)
def test_bad_input(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
