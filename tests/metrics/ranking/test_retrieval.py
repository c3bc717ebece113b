import math
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torchmetrics import MetricCollection

from lightning_gather import GatherMismatchError
from lightning_gather.metrics import EmbeddingRetrieval, fuse_sync
from tests.checks import assert_close, error_of, own_rows, the_same_error
from tests.metrics.feeding import counted
from tests.search.tiles import small_tiles

EYE = torch.eye(3)


def measured(*args, top_k=(1, 5, 10), pad_id=None, **kwargs):
    metric = EmbeddingRetrieval(top_k, pad_id=pad_id)
    metric.update(*args, **kwargs)
    return metric.compute()


def dense(queries, documents, relevant, top_k=(1, 5, 10)):
    """Scikit-learn's nDCG, and the other two from a full sort."""
    from sklearn.metrics import ndcg_score  # here, or every rank would import it

    scores = (F.normalize(queries) @ F.normalize(documents).T).numpy()
    truth = np.zeros(scores.shape)
    for row, columns in enumerate(relevant):
        truth[row, list(columns)] = 1
    hits = np.take_along_axis(truth, (-scores).argsort(1), 1)
    first = 1 + hits.argmax(1)
    results = {}
    for k in top_k:
        results[f"recall@{k}"] = np.mean(hits[:, :k].sum(1) / truth.sum(1))
        results[f"mrr@{k}"] = np.mean((first <= k) / first)
        results[f"ndcg@{k}"] = ndcg_score(truth, scores, k=k)
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in results.items()}


def measure_own_pairs(queries, documents, split):
    metric = EmbeddingRetrieval()
    batches = (own_rows(side, split).split(4) for side in (queries, documents))
    for pair in zip(*batches, strict=True):
        if len(pair[0]):
            metric.update(*pair)
    with small_tiles():
        return metric.compute()


@pytest.mark.parametrize("split", [(20, 13, 8), (0, 40, 1)], ids=str)
@pytest.mark.parametrize("offset", [0, 5], ids=["mixed scores", "negative scores"])
def test_pairs_agree_with_scikit_learn(ranks, split, offset):
    from sklearn.metrics import top_k_accuracy_score

    queries = torch.randn(41, 6, dtype=torch.float64)
    documents = queries + torch.randn_like(queries)
    queries[:, 0] += offset
    documents[:, 0] -= offset
    expected = dense(queries, documents, [[row] for row in range(41)])
    scores = F.normalize(queries) @ F.normalize(documents).T
    assert expected["recall@5"] == top_k_accuracy_score(range(41), scores, k=5)
    assert_close(ranks.run(measure_own_pairs, queries, documents, split), [expected] * 3)


def measure_random_corpora(cases):
    results = []
    for top_k, updates in cases:
        metric = EmbeddingRetrieval(top_k)
        for rank, update in updates:
            if rank == dist.get_rank():
                metric.update(**update)
        with small_tiles():
            results.append(metric.compute())
    return results


def random_corpus(seed):
    """Updates for random ranks, with repeated documents and repeated relevant ids."""
    choice = random.Random(seed)
    size, count = choice.choice([2, 9, 150, 700]), choice.randint(1, 30)
    queries, documents = torch.randn(count + size, 4, dtype=torch.float64).split([count, size])
    ids = [f"d{row}" if seed % 2 else (row - 5) * 2**50 + 1 for row in range(size)]
    relevant = [choice.choices(range(size), k=choice.choice([1, 3, 40])) for _ in queries]
    updates = []
    for rows in torch.cat([torch.randperm(size), torch.randint(size, (5,))]).tensor_split(4):
        updates.append({"documents": documents[rows], "document_ids": [ids[row] for row in rows]})
    for rows in torch.arange(count).tensor_split(3):
        wanted = [[ids[column] for column in relevant[row]] for row in rows]
        updates.append({"queries": queries[rows], "relevant_ids": wanted})
    top_k = choice.choice([(1,), (2, 1), (3, 20), (1000,)])
    case = top_k, [(choice.randrange(3), update) for update in updates]
    return case, dense(queries, documents, relevant, top_k)


def test_random_corpora_agree_with_a_full_sort(ranks):
    cases, expected = zip(*map(random_corpus, range(24)), strict=True)
    assert_close(ranks.run(measure_random_corpora, cases), [list(expected)] * 3)


def test_fewer_queries_than_ranks(ranks):
    for result in ranks.run(measure_own_pairs, torch.eye(2), torch.eye(2).flip(0), (0, 2, 0)):
        assert (result["recall@1"], result["recall@10"], result["mrr@5"]) == (0, 1, 0.5)


@pytest.mark.parametrize(
    ("relevant_ids", "document_ids", "pad_id"),
    [
        ([[0, 2], 1], range(3), None),
        ([{0, 2}, torch.tensor([1])], np.arange(3, dtype=np.uint8), None),
        (torch.tensor([[0, 2], [1, 1]]), list(torch.arange(3)), None),
        (torch.tensor([[0, -1, 2], [-1, 1, -1]]), torch.arange(3, dtype=torch.int32), -1),
        (np.array([["a", "c"], ["b", ""]]), np.array(["a", "b", "c"]), ""),
        (np.array([["a", "c"], ["b"]], dtype=object), ("a", "b", "c"), -1),
    ],
)
def test_every_form_of_ids(relevant_ids, document_ids, pad_id):
    queries, documents = torch.randn(5, 4, dtype=torch.float64).split([2, 3])
    ids = {"relevant_ids": relevant_ids, "document_ids": document_ids}
    result = measured(queries, documents, top_k=(1, 2), pad_id=pad_id, **ids)
    assert_close(result, dense(queries, documents, [[0, 2], [1]], (1, 2)))


def test_paired_rows_may_share_a_document():
    rows = EYE[[0, 0, 1]]
    assert measured(rows, rows)["recall@1"] == pytest.approx(1 / 3)
    assert measured(rows, rows, document_ids=[7, 7, 8])["recall@1"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 37, 768])
def test_a_collapsed_model_scores_zero(dtype, width):
    for point in (torch.randn(1, width, dtype=dtype), torch.zeros(1, width, dtype=dtype)):
        rows = point.repeat(131, 1)
        with small_tiles():
            in_tiles = measured(rows, rows)
        several = measured(rows[:1], rows, relevant_ids=[[0, 130]], document_ids=range(131))
        for result in (measured(rows, rows), in_tiles, several):
            assert set(map(float, result.values())) == {0}


def test_low_precision_is_scored_in_float32():
    queries, documents = (10 + torch.randn(2, 50, 8)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = measured(queries, documents)
    assert_close(under_autocast, measured(queries.float(), documents.float()), 0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_nan_is_not_a_match(bad):
    spoiled = EYE.clone()
    spoiled[1, 0] = bad
    for result in (measured(spoiled, EYE), measured(EYE, spoiled)):
        assert all(value.isnan() for value in result.values())


def compute_entries():
    metric = EmbeddingRetrieval(top_k=(1, 2))
    if dist.get_rank() == 0:
        metric.update(EYE[:2], EYE[:2])
    first, second = counted(metric["recall@1"].compute), counted(metric["mrr@2"].compute)
    if dist.get_rank() == 2:
        metric.update(-EYE[:2], EYE[[2, 2]] + EYE[:2])
    clone = pickle.loads(pickle.dumps(metric.clone()))
    metric["ndcg@1"].reset()
    assert metric.queries == []
    both = fuse_sync(MetricCollection({"a": clone, "b": clone.clone()}))
    return first, second, clone["recall@1"].compute(), counted(lambda: both.compute()["b_mrr@1"])


def test_entries_share_one_search_and_are_never_stale(ranks):
    assert ranks.run(compute_entries) == [((1, 8), (1, 1), 0.5, (0.5, 13))] * 3


def fail_to_compute(update, top_k=1):
    metric = EmbeddingRetrieval(top_k if dist.get_rank() == 1 else 1)
    metric.update(EYE, EYE, document_ids=[0, 1, 2])
    if dist.get_rank() == 1 and update:
        metric.update(**update)
    error = error_of(metric.compute)
    assert metric.queries[0].equal(EYE)
    return error


@pytest.mark.parametrize(
    ("update", "kind", "words"),
    [
        (
            {"queries": EYE, "relevant_ids": [0, 9, 8]},
            ValueError,
            "id 9 is not among the 3 document ids of all ranks. 2 of 12",
        ),
        ({"queries": EYE, "relevant_ids": [0, [], 1]}, ValueError, "1 of 12 queries have no"),
        ({"queries": EYE, "documents": EYE}, ValueError, "some updates had ids and some had none"),
        ({"queries": EYE[:, :2], "relevant_ids": [0, 1, 2]}, GatherMismatchError, "has shape"),
        (None, GatherMismatchError, "(top_k=(1,)) on ranks 0, 2 but"),
    ],
)
def test_one_rank_with_bad_data_fails_all(ranks, update, kind, words):
    assert words in the_same_error(ranks.run(fail_to_compute, update, 1 if update else 2), kind)


def with_ids(relevant_ids, document_ids=(0, 1, 2), queries=EYE):
    return lambda: measured(queries, EYE, relevant_ids=relevant_ids, document_ids=document_ids)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: EmbeddingRetrieval(top_k=(1, 0)), ValueError, "top_k must be"),
        (lambda: EmbeddingRetrieval(top_k=()), ValueError, "top_k must be"),
        (lambda: EmbeddingRetrieval(pad_id=0.5), TypeError, "pad_id must be"),
        (lambda: EmbeddingRetrieval(measures=["f1"]), ValueError, "measures must be some of"),
        (lambda: EmbeddingRetrieval(missing="skip"), ValueError, "missing must be"),
        (lambda: measured(EYE, EYE, exclude_ids=range(3)), ValueError, "exclude_ids need"),
        (with_ids([{0: 1}, [1], {2: 1}]), TypeError, "for all queries of an update, or none"),
        (with_ids([{0: 1}, {1: "2"}, {2: 1}]), ValueError, "must be a finite number, but got '2'"),
        (lambda: EmbeddingRetrieval(id_state="document_ids"), ValueError, "takes no id_state"),
        (lambda: EmbeddingRetrieval()["recall@2"], KeyError, "The keys are"),
        (lambda: EmbeddingRetrieval()["recall@1"](EYE, EYE), TypeError, "update that metric"),
        (lambda: EmbeddingRetrieval()(EYE, relevant_ids=[0, 1, 2]), RuntimeError, "call update"),
        (lambda: measured(EYE[:2], EYE), ValueError, r"\(2, 3\) and \(3, 3"),
        (lambda: measured(torch.ones(2), torch.ones(2)), ValueError, "rows, width"),
        (lambda: measured([1.0], EYE), TypeError, "queries must be a Tensor"),
        (lambda: measured(EYE, EYE * 1j), TypeError, "documents must be real"),
        (lambda: measured(EYE[:0], torch.empty(0)), RuntimeError, "no data"),
        (measured, ValueError, "needs queries, documents or both"),
        (lambda: measured(EYE), ValueError, "queries need relevant_ids"),
        (lambda: measured(None, EYE), ValueError, "documents need document_ids"),
        (lambda: measured(None, EYE, document_ids=range(3)), RuntimeError, "there are no queries"),
        (with_ids([0, 1, 2], queries=None), ValueError, "relevant_ids were given without"),
        (with_ids([0, 1, 2], None), ValueError, "documents need document_ids"),
        (with_ids([0, 1]), ValueError, "relevant_ids has 2 entries for 3 rows"),
        (with_ids([0, 1, 2], EYE.long()), ValueError, r"document_ids must.*shape \(3, 3\)"),
        (with_ids("abc"), TypeError, "relevant_ids must hold one id.*got a str"),
        (with_ids(EYE), TypeError, "integers or strings, but got torch.float32"),
        (with_ids([0, "1", 2]), TypeError, "but got int and str"),
        (with_ids([0, 1, 2**63]), ValueError, "must fit in int64"),
        (with_ids(list("abc")), TypeError, "document_ids are integers but relevant_ids are str"),
        (with_ids(list("abd"), list("abc")), ValueError, "relevant id 'd' is not among"),
        (with_ids([0, 1, 2], queries=EYE[:, :2]), ValueError, "queries have width 2 but doc"),
    ],
)
def test_bad_input(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_cut_offs_may_come_from_numpy():
    assert repr(EmbeddingRetrieval(np.array([1, 5]))) == "EmbeddingRetrieval(top_k=(1, 5))"


def test_float16_updates_are_searched_under_a_cpus_autocast():
    metric = EmbeddingRetrieval(1)
    for rows in torch.eye(4).half().split(2):
        metric.update(rows, rows)
    with torch.autocast("cpu", torch.bfloat16):
        assert metric.compute()["recall@1"] == 1
