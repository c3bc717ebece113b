import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_gather import GatherMismatchError, search
from lightning_gather._comm import StepState, use_step
from lightning_gather._search import _blocks
from lightning_gather._similarity import _selection
from tests.checks import (
    TensorMemory,
    algorithms_of,
    assert_close,
    assert_same,
    error_of,
    own_rows,
    the_same_error,
)
from tests.search.tiles import small_tiles

EYE = torch.eye(3)


def dense(queries, documents, k, ids, excluded, max_scores, normalize):
    """A full sort in float64. The first row of an id counts, and ties go to the smaller id."""
    sides = [side.double() for side in (queries, documents)]
    left, right = map(F.normalize, sides) if normalize else sides
    row_of = {name: row for row, name in reversed(list(enumerate(ids)))}
    scores, found = [], []
    for all_scores, hidden, limit in zip(
        (left @ right.T).tolist(), excluded, max_scores, strict=True
    ):
        entries = [(-all_scores[row], name) for name, row in row_of.items() if name not in hidden]
        best = sorted(entry for entry in entries if -entry[0] <= limit)[:k]
        scores.append([-score for score, _ in best] + [-math.inf] * (k - len(best)))
        found.append([name for _, name in best])
    return torch.tensor(scores, dtype=torch.float64).view(-1, k), found


def random_split(choice, size):
    first, second = sorted(choice.choice([0, size, choice.randint(0, size)]) for _ in range(2))
    return first, second - first, size - second


def random_case(seed):
    """Small integers give exact products with many ties, in any dtype."""
    choice = random.Random(seed)
    count, size = choice.choice([0, 1, 7, 130]), choice.choice([0, 2, 50, 400, 400])
    normalize = seed % 3 == 0
    if normalize:
        rows = torch.randn(count + size, 5, dtype=torch.float64)
    else:
        dtype = choice.choice([torch.float16, torch.bfloat16, torch.float32, torch.int8])
        rows = torch.randint(-3, 4, (count + size, choice.choice([1, 6]))).to(dtype)
    ids = list(range(size))
    if seed % 4:
        numbers = [choice.randrange(-size, size) * 2**50 for _ in ids]
        ids = [f"d{each}" for each in numbers] if seed % 2 else numbers
    return {
        "queries": rows[:count],
        "documents": rows[count:],
        "k": choice.choice([1, 3, 10, 60]),
        "ids": ids,
        "excluded": [
            choice.sample(ids, min(size, choice.choice([0, 1, 30]))) for _ in range(count)
        ],
        "max_scores": [choice.choice([math.inf, 0.5 if seed % 5 == 0 else math.inf])] * count,
        "normalize": normalize,
    }, (random_split(choice, count), random_split(choice, size), bool(seed % 4))


def search_own(cases, backend):
    results = []
    for number, (case, (of_queries, of_documents, has_ids)) in enumerate(cases):
        with small_tiles(screened=number % 2), algorithms_of(backend):
            found = search(
                own_rows(case["queries"], of_queries),
                own_rows(case["documents"], of_documents),
                case["k"],
                document_ids=own_rows(case["ids"], of_documents) if has_ids else None,
                exclude_ids=own_rows(case["excluded"], of_queries),
                max_score=torch.tensor(own_rows(case["max_scores"], of_queries)),
                normalize=case["normalize"],
            )
        results.append(found)
    return results


@pytest.mark.parametrize(("backend", "seeds"), [("gloo", range(45)), ("nccl", range(45, 60))])
def test_random_corpora_agree_with_a_full_sort(ranks, backend, seeds):
    cases = list(map(random_case, seeds))
    by_case = zip(*ranks.run(search_own, cases, backend), strict=True)
    for (case, _), by_rank in zip(cases, by_case, strict=True):
        scores, ids = dense(**case)
        assert_close(torch.cat([each for each, _ in by_rank]).double(), scores)
        rows = [row for _, each in by_rank for row in getattr(each, "tolist", lambda e=each: e)()]
        assert [[name for name in row if name not in (-1, None)] for row in rows] == ids


@pytest.mark.parametrize("k", [1, 10, 300])
@pytest.mark.parametrize("order", ["random", "rising"])
def test_full_tiles_agree_with_topk(k, order):
    queries, documents = torch.rand(9020, 4, dtype=torch.float64).split([20, 9000])
    if order == "rising":  # every tile then beats all before it
        documents = documents * torch.linspace(1, 50, 9000)[:, None]
    expected = (queries @ documents.T).topk(k)
    assert_close(search(queries, documents, k, normalize=False), tuple(expected))


@pytest.mark.parametrize("order", ["rising", "random", "falling"])
def test_ties_that_cannot_win_are_not_read(order):
    ids = {"rising": torch.arange(4800), "random": torch.randperm(4800)}.get(order)
    ids = torch.arange(4800).flip(0) if ids is None else ids
    spy = mock.patch.object(_selection, "sift", wraps=_selection.sift)
    with small_tiles(), spy as sift:
        _, found = search(torch.ones(2, 4), torch.ones(4800, 4), 3, document_ids=ids)
    assert found.tolist() == [[0, 1, 2]] * 2
    assert sum(len(call.args[1]) for call in sift.call_args_list) < 4800 / 10


def search_copies(queries, documents, ids, splits, screened):
    results = []
    for split in splits:
        own = {"documents": own_rows(documents, split), "document_ids": own_rows(ids, split)}
        with small_tiles(screened):
            results.append(search(queries, k=8, **own))
    return results


@pytest.mark.parametrize("way", ["float32", "screened", "float64"])
@pytest.mark.parametrize("width", [3, 37, 300])
def test_copies_of_a_document_tie_wherever_they_are(ranks, way, width):
    dtype = getattr(torch, way, torch.float32)
    queries, distinct = torch.randn(13, width, dtype=dtype).split([3, 10])
    documents, ids = distinct.repeat(21, 1), torch.randperm(210)
    nearest = (F.normalize(queries) @ F.normalize(distinct).T).argmax(1)
    expected = ids.view(21, 10).T[nearest].sort().values[:, :8]
    splits = [(210, 0, 0), (70, 70, 70), (1, 190, 19)]
    for results in ranks.run(search_copies, queries, documents, ids, splits, way == "screened"):
        assert_same([found for _, found in results], [expected] * 3)


def measure_memory():
    queries, documents = torch.randn(4100, 256).split([100, 4000])
    with small_tiles(), TensorMemory() as memory:
        search(queries, documents, 5)
    return memory.peak / documents.nbytes


def test_the_corpus_is_neither_gathered_nor_copied(ranks):
    assert max(ranks.run(measure_memory)) < 0.15


def search_in_a_stand_in_step(documents):
    own, stands_in = EYE[dist.get_rank()][None], dist.get_rank() == 2
    corpus = own.repeat(documents, 1)
    with use_step(StepState(is_stand_in=stands_in)):
        found = [search(own, corpus, 6, fixed_corpus=each)[1] for each in (False, True)]
        found.append(search(own, corpus[:0] if stands_in else corpus, 6)[1])
        found.append(search(own[:0] if stands_in else own, corpus, 6)[1])
        error = error_of(search, own, corpus, 6)
    search(own, corpus, 6)
    with use_step(StepState(is_stand_in=stands_in)):
        found += [search(own, corpus, 6, fixed_corpus=each)[1] for each in (False, None)]
    return [int((ids >= 0).sum()) for ids in found], error


@pytest.mark.parametrize("documents", [1, 2])
def test_a_stand_in_batch_is_not_found_but_a_fixed_corpus_is(ranks, documents):
    counts, errors = zip(*ranks.run(search_in_a_stand_in_step, documents), strict=True)
    assert counts[0] == counts[1] == [2 * documents, 3 * documents] * 3
    assert "Pass fixed_corpus=False" in the_same_error(errors, ValueError)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1e-20),
        (torch.float32, 1e-25),
        (torch.float32, 1e-42),
        (torch.float64, 1e-200),
    ],
)
def test_tiny_rows_keep_their_cosines(dtype, size):
    rows = (
        torch.randn(30, 8, dtype=dtype)
        * torch.tensor([size, 1, 0], dtype=dtype).repeat(10)[:, None]
    )
    unit = F.normalize(rows.double() / rows.double().abs().amax(1, keepdim=True).clamp(min=1e-300))
    assert_close(search(rows, rows, 30)[0].double(), (unit @ unit.T).topk(30).values, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_results_are_detached_float32_under_autocast(dtype):
    rows = (10 + torch.randn(50, 8)).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        scores, ids = search(rows, rows, 4)
    assert not scores.requires_grad
    assert_same((scores, ids), search(rows.float(), rows.float(), 4))


def test_only_a_long_search_shows_progress(capsys):
    with small_tiles():
        search(EYE, EYE.repeat(100, 1), 1)
        assert not capsys.readouterr().err
        with mock.patch.object(_blocks, "_QUIET_SECONDS", 0):
            search(EYE, EYE.repeat(100, 1), 1)
    assert "search: 100%" in capsys.readouterr().err


def fail_on_rank_1(changes):
    arguments = {"queries": EYE, "documents": EYE, "k": 1}
    error = error_of(search, **arguments | (changes if dist.get_rank() == 1 else {}))
    assert search(**arguments)[1].tolist() == [[0], [1], [2]]
    return error


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"k": 0}, ValueError, "rank 1: k must be a positive int, but got 0"),
        ({"k": 2}, GatherMismatchError, "on ranks 0, 2 but search(k=2, normalize=True) on rank 1"),
        ({"queries": [1.0]}, TypeError, "queries must be a Tensor"),
        ({"documents": EYE[:, :2]}, GatherMismatchError, "(3, 3) on ranks 0, 2 but (3, 2)"),
        ({"documents": EYE / 0}, ValueError, "the documents of rank 1 hold a NaN"),
        ({"queries": EYE * 1e30}, ValueError, "a value whose square overflows"),
        ({"document_ids": [1, 2, 3]}, ValueError, "some ranks passed document_ids"),
        ({"document_ids": [1]}, ValueError, "document_ids has 1 entries for 3 rows"),
        ({"exclude_ids": list("abc")}, TypeError, "are integers but exclude_ids are strings"),
        ({"exclude_ids": [1]}, ValueError, "exclude_ids has 1 entries for 3 rows"),
        ({"documents": EYE.to_sparse()}, TypeError, "torch.sparse_coo one. Call .to_dense()"),
        ({"score": "maxsim"}, ValueError, "queries must have the shape (rows, tokens, width)"),
        ({"score": "colbert"}, ValueError, 'score must be "dot" or "maxsim"'),
        ({"queries": EYE[None]}, ValueError, 'pass score="maxsim"'),
        ({"query_mask": EYE > 0}, ValueError, 'query_mask needs score="maxsim"'),
        ({"fixed_corpus": "yes"}, TypeError, "fixed_corpus must be True, False or None"),
        ({"max_score": torch.ones(2)}, ValueError, "max_score must be one number or have shape"),
        ({"max_score": math.nan}, ValueError, "max_score must not hold NaN"),
        ({"max_score": "1"}, TypeError, "max_score must be a number or a Tensor"),
    ],
)
def test_one_rank_with_bad_input_fails_all(ranks, changes, kind, words):
    assert words in the_same_error(ranks.run(fail_on_rank_1, changes), kind)


@pytest.mark.parametrize("name", ["document_ids", "exclude_ids"])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, list])
def test_unsigned_ids_must_fit(name, form):
    fitting, large = (torch.tensor([1, 2, 2**63 - x], dtype=torch.uint64) for x in (1, 0))
    assert search(EYE, EYE, 1, **{name: form(fitting)})[1].min() >= 0
    with pytest.raises(ValueError, match=f"{name} must fit in int64"):
        search(EYE, EYE, 1, **{name: form(large)})


def test_the_sides_need_one_width():
    with pytest.raises(ValueError, match="queries have width 2 but documents have width 3"):
        search(EYE[:, :2], EYE, 1)
