"""The recipes of docs/losses.md on uneven ranks, against dense float64 code in one process."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.checks import assert_close, own_rows
from tests.test_docs import ROOT, code_of

SPLIT = 6, 0, 3
ITEMS = torch.tensor([0, 3, 0, 1, 4, 2, 0, 3, 5])
COUNTS = torch.tensor([900.0, 40, 7, 300, 1, 2], dtype=torch.float64)


def retrieval_task(users, items, item_ids, weights):
    """The formula of TensorFlow Recommenders, as a weighted mean."""
    scores = (
        F.normalize(users) @ F.normalize(items).T / 0.05 - (COUNTS / COUNTS.sum())[item_ids].log()
    )
    is_accidental_hit = (item_ids[:, None] == item_ids).fill_diagonal_(False)
    terms = -scores.masked_fill(is_accidental_hit, -torch.inf).log_softmax(1).diagonal()
    return terms @ weights / weights.sum()


def dense_splade(queries, documents):
    ranking = F.cross_entropy(queries @ documents.T, torch.arange(len(queries)))
    return ranking + 5e-5 * (queries.mean(0) ** 2).sum() + 3e-5 * (documents.mean(0) ** 2).sum()


def compare_with_one_process(data, weights, layer):
    page = {}
    exec(code_of(ROOT / "docs" / "losses.md"), page)
    own, whole = (layer(x).unbind(1) for x in (own_rows(data, SPLIT), data))
    by_row = [own_rows(x, SPLIT) for x in (ITEMS, weights)]
    for loss, expected in (
        (page["two_tower_loss"](*own, *by_row, COUNTS), retrieval_task(*whole, ITEMS, weights)),
        (page["splade_loss"](*map(F.relu, own)), dense_splade(*map(F.relu, whole))),
    ):
        ours, wanted = (
            torch.autograd.grad(x, layer.weight, retain_graph=True)[0] for x in (loss, expected)
        )
        dist.all_reduce(ours := ours.contiguous() / len(SPLIT))
        assert_close((loss, ours), (expected, wanted))


def test_the_recommender_and_splade(ranks):
    data, weights = torch.randn(9, 2, 4).double(), torch.arange(9.0).double() % 4
    ranks.run(compare_with_one_process, data, weights, torch.nn.Linear(4, 6).double())
