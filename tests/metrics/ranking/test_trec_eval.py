"""EmbeddingRetrieval beside trec_eval, which BEIR and MTEB report."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_gather.metrics import EmbeddingRetrieval
from tests.checks import algorithms_of, assert_close
from tests.search.tiles import small_tiles

TREC_NAMES = {
    "recall": "recall",
    "ndcg": "ndcg_cut",
    "hit": "success",
    "precision": "P",
    "map": "map_cut",
}
MEASURES = (*TREC_NAMES, "mrr")


def trec_eval(scores, ids, grades, excluded, top_k):
    """trec_eval keeps scores in float32 and breaks ties by name, so it is given places."""
    import pytrec_eval  # here, or every rank would import it

    qrels = {str(row): {str(x): y for x, y in each.items()} for row, each in enumerate(grades)}
    rankings = []
    for row, hidden in zip(scores.tolist(), excluded, strict=True):
        own = grades[len(rankings)]
        # Of equal scores, the least relevant stands first.
        order = sorted((-score, own.get(x, 0), x) for score, x in zip(row, ids, strict=True))
        rankings.append([str(x) for *_, x in order if x not in hidden])

    def mean(measure, depth=None):
        run = {
            str(row): {name: -place for place, name in enumerate(ranking[:depth])}
            for row, ranking in enumerate(rankings)
        }
        results = pytrec_eval.RelevanceEvaluator(qrels, {measure}).evaluate(run)
        assert len(results) == len(grades)
        return sum(each[measure.replace(".", "_")] for each in results.values()) / len(grades)

    expected = {f"{name}@{k}": mean(f"{x}.{k}") for name, x in TREC_NAMES.items() for k in top_k}
    return expected | {f"mrr@{k}": mean("recip_rank", k) for k in top_k}


def random_case(seed):
    """Updates for random ranks, with grades, missing and repeated documents, and exclusions."""
    choice, has_ties = random.Random(seed), seed % 3 == 0
    size, count = choice.choice([3, 20, 150, 600]), choice.choice([1, 9, 70])
    rows = torch.randn(count + size, 4, dtype=torch.float64)
    queries, documents = ((rows * 2).round().float() if has_ties else rows).split([count, size])
    normalize = seed % 3 == 1
    scores = F.normalize(queries) @ F.normalize(documents).T if normalize else queries @ documents.T
    names = [f"d{row}" if seed % 2 else row * 7 - 20 for row in range(size + 4)]
    ids, absent = names[:size], names[size:]
    grades, excluded = [], []
    for nearest in scores.topk(min(size, 15)).indices.tolist():
        likely = [ids[row] for row in nearest] + choice.choices(ids, k=15) + absent
        judged = choice.choices(likely, k=choice.choice([1, 3, 25]))
        grades.append({name: choice.choice([0, 1, 1, 2, 3]) for name in judged})
        excluded.append(
            [x for x in choice.choices(likely, k=choice.choice([0, 1, 6])) if x != ids[0]]
        )
    updates = [
        {"documents": documents[rows], "document_ids": [ids[row] for row in rows]}
        for rows in torch.cat([torch.randperm(size), torch.randint(size, (5,))]).tensor_split(4)
    ] + [
        {
            "queries": queries[rows],
            "relevant_ids": [grades[row] for row in rows],
            "exclude_ids": [excluded[row] for row in rows],
        }
        for rows in torch.arange(count).tensor_split(3)
    ]
    top_k = choice.choice([(1,), (1, 3, 10), (5, 100), (1000,)])
    case = top_k, normalize, [(choice.randrange(3), update) for update in updates]
    return case, trec_eval(scores, ids, grades, excluded, top_k)


def measure_own(cases, backend):
    results = []
    for top_k, normalize, updates in cases:
        metric = EmbeddingRetrieval(top_k, measures=MEASURES, normalize=normalize, missing="count")
        for rank, update in updates:
            if rank == dist.get_rank():
                metric.update(**update)
        with small_tiles(screened=True), algorithms_of(backend):
            results.append({key: value.item() for key, value in metric.compute().items()})
    return results


@pytest.mark.parametrize(("backend", "seeds"), [("gloo", range(30)), ("nccl", range(30, 39))])
def test_every_measure_agrees_on_random_judgements(ranks, backend, seeds):
    cases, expected = zip(*map(random_case, seeds), strict=True)
    for results in ranks.run(measure_own, cases, backend):
        for seed, *pair in zip(seeds, results, expected, strict=True):
            assert_close(*pair, 1e-6 if seed % 3 == 0 else 1e-9)


def test_a_negative_grade_is_no_gain_and_no_loss():
    metric, grades = EmbeddingRetrieval(3, measures=MEASURES), [{0: -2, 1: 1, 2: 3}]
    query, ids = torch.tensor([[3.0, 2, 1]]), [0, 1, 2]
    metric.update(query, torch.eye(3), relevant_ids=grades, document_ids=ids)
    assert metric.compute() == pytest.approx(trec_eval(query, ids, grades, [[]], [3]))
