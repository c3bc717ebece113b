import contextlib
import math
import pickle
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_gather import search
from lightning_gather.metrics import EmbeddingRetrieval
from tests.checks import (
    TensorMemory,
    algorithms_of,
    assert_close,
    assert_same,
    error_of,
    own_rows,
    the_same_error,
)
from tests.maxsim.dense import dense_scores, texts
from tests.search.test_search import random_split
from tests.search.tiles import small_tiles


def own_texts(name, tokens, mask, split, as_list):
    tokens, mask = own_rows(tokens, split), own_rows(mask, split)
    if as_list:
        return {name: [text[is_real] for text, is_real in zip(tokens, mask, strict=True)]}
    extra = dist.get_rank()  # each rank pads to a length of its own
    mask_name = "query_mask" if name == "queries" else "document_mask"
    return {name: F.pad(tokens, (0, 0, extra, 0)), mask_name: F.pad(mask, (extra, 0)).long()}


def check_random_corpora():
    """Small integers give exact products, with many ties."""
    for seed in range(30):
        draw, normalize = random.Random(seed), seed % 3 == 0
        torch.manual_seed(seed)
        count, size = draw.choice([0, 1, 7, 70]), draw.choice([0, 2, 30, 120, 120])
        empty = 1 if seed == 29 else 0.15
        queries, query_mask = texts(count, 5, 3, empty)
        documents, mask = texts(size, draw.choice([1, 20, 60]), 3, 1 if seed == 28 else 0.15)
        if not normalize:
            queries, documents = queries.round(), documents.round()
        scores = dense_scores(queries, documents, query_mask, mask, normalize)
        ids, excluded = torch.randperm(size), torch.randint(size + 1, (count, 2))
        is_hidden = (ids == excluded[..., None]).any(1) | (scores > 9)
        scores = F.pad(
            scores.masked_fill(is_hidden, -math.inf)[:, ids.argsort()], (0, 4), value=-math.inf
        )
        best, places = (x[:, :4] for x in scores.sort(descending=True, stable=True))
        if not normalize:
            queries, documents, best = queries.half(), documents.bfloat16(), best.float()
        split, of_documents = random_split(draw, count), random_split(draw, size)
        with (
            small_tiles() if seed % 5 else contextlib.nullcontext(),
            algorithms_of(draw.choice(["gloo", "nccl"])),
        ):
            found = search(
                **own_texts("queries", queries, query_mask, split, draw.random() < 0.3),
                **own_texts("documents", documents, mask, of_documents, draw.random() < 0.3),
                k=4,
                document_ids=own_rows(ids, of_documents),
                exclude_ids=own_rows(excluded, split),
                max_score=9,
                normalize=normalize,
                score="maxsim",
            )
        expected = best, places.masked_fill(best == -math.inf, -1)
        assert_close((found[0].to(best), found[1]), tuple(own_rows(x, split) for x in expected))


def test_random_corpora_agree_with_a_full_sort(ranks):
    ranks.run(check_random_corpora)


def test_the_scores_are_those_of_sentence_transformers():
    util = pytest.importorskip("sentence_transformers", "6").util
    queries, documents = ([torch.randn(n % 37 + 1, 16) for n in range(rows)] for rows in (9, 500))
    expected = util.maxsim(queries, documents).topk(5).values
    assert_close(search(queries, documents, 5, normalize=False, score="maxsim")[0], expected, 1e-5)


def check_copies():
    torch.manual_seed(0)
    queries, distinct = torch.randn(3, 9, 37), [torch.randn(n, 37) for n in (1, 8, 13, 70, 29)]
    ids = torch.randperm(105)
    results = [
        search(
            queries, own_rows(distinct * 21, x), 8, document_ids=own_rows(ids, x), score="maxsim"
        )
        for x in [(105, 0, 0), (35, 35, 35), (1, 90, 14)]
    ]
    nearest = search(queries, own_rows(distinct, (5, 0, 0)), 1, score="maxsim")[1][:, 0]
    for scores, found in results:
        assert (scores == scores[:, :1]).all()
        assert_same(found, ids.view(21, 5).T[nearest].sort().values[:, :8])


def test_copies_of_a_document_tie_wherever_they_are(ranks):
    ranks.run(check_copies)


def test_the_corpus_is_not_copied():
    documents, mask = texts(1500, 8, 128)
    with small_tiles(), TensorMemory() as memory:
        search(torch.randn(2, 3, 128), documents, 5, document_mask=mask, score="maxsim")
    assert memory.peak < 0.15 * documents.nbytes


class WithItsOwnCompute(EmbeddingRetrieval):
    """It sees the states of all ranks, joined."""

    def compute(self):
        return super().compute()


def check_the_measures(kind):
    """Against the metric for vectors, on one-hot documents and the dense scores as queries."""
    torch.manual_seed(0)
    (queries, query_mask), (documents, mask) = texts(20, 5, 3), texts(60, 12, 3)
    scores = dense_scores(queries, documents, query_mask, mask)
    grades = [{int(j): 1 + n % 3 for n, j in enumerate(row.argsort()[::9])} for row in scores]
    excluded, split, of_documents = scores.argmax(1), (13, 0, 7), (0, 41, 19)
    settings = {"top_k": (1, 10, 100), "measures": ("ndcg", "recall", "map"), "missing": "count"}
    judged = {"relevant_ids": own_rows(grades, split), "exclude_ids": own_rows(excluded, split)}
    metric, ids = kind(score="maxsim", **settings), own_rows(torch.arange(60), of_documents)
    metric.update(**own_texts("queries", queries, query_mask, split, False), **judged)
    for part in ids.split(16):
        metric.update(documents=documents[part], document_mask=mask[part], document_ids=part)
    assert sum(len(each["tokens"]) for each in metric.documents) == mask[ids].sum()
    expected, ids = EmbeddingRetrieval(normalize=False, **settings), ids[mask[ids].any(1)]
    expected.update(own_rows(scores.nan_to_num(neginf=0), split), **judged)
    expected.update(documents=torch.eye(60, dtype=torch.float64)[ids], document_ids=ids)
    with small_tiles():
        assert_close(pickle.loads(pickle.dumps(metric)).compute(), expected.compute())


@pytest.mark.parametrize("kind", [EmbeddingRetrieval, WithItsOwnCompute])
def test_the_measures_are_those_of_the_dense_scores(ranks, kind):
    ranks.run(check_the_measures, kind)


def test_pairs_need_no_ids_and_a_collapsed_model_scores_zero():
    metric, tokens = (
        EmbeddingRetrieval(1, measures="hit", score="maxsim"),
        torch.eye(6).view(3, 2, 6),
    )
    assert metric(tokens[:, :1], tokens) == {"hit@1": 1}
    collapsed = torch.rand(30, 32, 1) * torch.randn(6)
    assert metric(collapsed, collapsed) == {"hit@1": 0}
    assert metric(tokens / 0, tokens)["hit@1"].isnan()
    with pytest.raises(ValueError, match="query_mask was given without queries"):
        metric.update(documents=tokens, document_ids=range(3), query_mask=tokens[..., 0] > 0)


TOKENS = torch.ones(2, 3, 4)


def fail_on_rank_1(changes):
    arguments = {"queries": TOKENS, "documents": TOKENS, "k": 1, "score": "maxsim"}
    return error_of(search, **arguments | (changes if dist.get_rank() == 1 else {}))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"document_mask": torch.ones(2, 4, dtype=bool)}, "document_mask must have shape (2, 3)"),
        ({"queries": list(TOKENS), "query_mask": TOKENS > 0}, "but queries is a list"),
        ({"documents": [TOKENS[0], TOKENS[0].T]}, "must have one width"),
        ({"documents": TOKENS / 0}, "the documents of rank 1 hold a NaN"),
    ],
)
def test_one_rank_with_bad_input_fails_all(ranks, changes, words):
    assert words in the_same_error(ranks.run(fail_on_rank_1, changes), ValueError)
