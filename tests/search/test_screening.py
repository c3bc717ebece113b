"""Screening in low precision must find exactly what a product in float64 does."""

import collections
import math
from unittest import mock

import pytest
import torch

from lightning_gather import search
from lightning_gather._similarity import _screening, _topk
from tests.checks import assert_same
from tests.search.tiles import small_tiles


def rounds_one_way(rows, width):
    """Each row's entries all round up, or all down, by nearly the most that bfloat16 can."""
    signs = torch.randint(2, (rows, 1)) * 2 - 1
    return (
        1 + 2**-8 + signs * 2**-12 * torch.rand(rows, width) + (torch.rand(rows, width) < 0.3) / 128
    )


# Each makes rows, and names a way of scoring that must then serve.
EMBEDDINGS = {
    "spread": (torch.randn, "bfloat16"),
    "in a cone": (lambda *shape: torch.randn(shape) + 1, "bfloat16"),
    "of all lengths": (lambda n, d: torch.randn(n, d) * torch.randn(n, 1).exp(), "bfloat16"),
    "close together": (lambda *shape: torch.randn(shape) / 300 + 1, "float32"),
    "rounded one way": (rounds_one_way, "float32"),
    "tiny": (lambda *shape: torch.randn(shape) * 1e-20, "whole"),
    "collapsed": (torch.ones, "whole"),
}


def search_and_count(*args, **kwargs):
    """The result, and how many tiles each way of scoring has served."""
    served, find_few = collections.Counter(), _screening._find_few

    def spy(scores, floor):
        found = find_few(scores, floor)
        if found or scores.dtype == torch.float32:
            served[str(scores.dtype).removeprefix("torch.") if found else "whole"] += 1
        return found

    with small_tiles(screened=True), mock.patch.object(_screening, "_find_few", spy):
        return search(*args, **kwargs), served


@pytest.mark.parametrize("kind", EMBEDDINGS)
@pytest.mark.parametrize("sign", [1, -1], ids=["positive scores", "negative scores"])
def test_it_gives_the_rounded_scores_of_float64(kind, sign):
    make, way = EMBEDDINGS[kind]
    queries, documents = make(55, 24) * sign, make(1500, 24)
    scores = (queries.double() @ documents.double().T).float()
    ordered, order = scores.sort(descending=True, stable=True)
    excluded = order[:, [1, 3, 3]]
    # A bound that is a score, a bound that nothing is under, and none.
    limits = torch.cat([ordered[:20, 2], ordered[20:22, -1] - 1, torch.full((33,), math.inf)])
    scores.scatter_(1, excluded, -math.inf).masked_fill_(scores > limits[:, None], -math.inf)
    best, ids = (each[:, :5] for each in scores.sort(descending=True, stable=True))
    with torch.inference_mode():
        found, served = search_and_count(
            queries, documents, 5, exclude_ids=excluded, max_score=limits, normalize=False
        )
    assert_same(found, (best, ids.masked_fill(best == -math.inf, -1)))
    assert served[way], served


def test_a_rough_product_that_keeps_failing_is_seldom_tried():
    (_, ids), served = search_and_count(torch.ones(5, 8), torch.ones(96 * 40, 8), 2)
    assert ids.tolist() == [[0, 1]] * 5
    assert served == {"whole": 6}


def test_the_worst_rounding_loses_no_winner():
    """Both factors round down by half an epsilon, so the winner looks worse than the first."""
    edge = 1 + 2**-8 - 2**-20
    queries, documents = torch.full((1, 15), edge), torch.zeros(500, 15)
    documents[0], documents[-1] = edge - 2**-20, edge
    (_, ids), served = search_and_count(queries, documents, 1, normalize=False)
    assert (ids.item(), served.keys()) == (499, {"bfloat16"})


def test_only_a_large_float32_search_is_screened():
    def is_screened(documents=100_000, queries=1000, k=100, dtype=torch.float32):
        return _topk.choose_tile(documents, queries, 8, k, dtype, torch.device("cpu")).is_screened

    assert is_screened() == _screening.has_fast_bfloat16(torch.device("cpu"))
    others = {"documents": 9000, "queries": 10, "k": 1000, "dtype": torch.float64}
    assert not any(is_screened(**{name: value}) for name, value in others.items())
    assert not _screening.has_fast_bfloat16(torch.device("cuda"))
