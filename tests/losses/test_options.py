"""InfoNCE's options, the statistics and distillation, against dense float64 code."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import all_gather, losses
from lightning_gather.losses._engine import _softmaxes
from tests.checks import assert_close, own_rows, recorded_calls
from tests.losses.cases import (
    LOG_Q,
    Case,
    arguments_for,
    densely,
    in_one_process,
    own_part,
    random_case,
    random_distillation,
    random_recipe,
    value_and_gradients,
)
from tests.losses.dense import dense_info_nce_loss
from tests.losses.test_exactness import check_against_dense

SCALES = [0.01, 20.0, 450.0, 1e4]
EVERY_DIRECTION = "query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc"


def test_random_recipes(ranks):
    check_against_dense(ranks, [random_recipe(seed, SCALES) for seed in range(150)])


def test_random_distillation(ranks):
    check_against_dense(ranks, [random_distillation(seed, SCALES) for seed in range(30)])


def test_clips_accuracies(ranks):
    cases = [random_case("clip_loss", seed, SCALES) for seed in range(15)]
    for case in cases:
        case.arguments["return_stats"] = True
    assert any(0 < x["accuracy"] != x["reverse_accuracy"] for x in map(densely, cases))
    check_against_dense(ranks, cases)


def test_recipes_in_one_process_on_full_tiles():
    for seed in range(6):
        for make in (random_recipe, random_distillation):
            case = make(seed, [20.0, 1e3], most_rows=60)
            assert_close(in_one_process(case), densely(case))


def with_sums_reduced(cases):
    """As in a large world, where the columns' sums of all ranks are too many to gather."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_softmaxes, "_GATHERED_BYTES_ON_CPU", 0)
        results = [in_one_process(own_part(case)) for case in cases]
    return [{k: v for k, v in each.items() if v is not None and not v.ndim} for each in results]


def test_column_sums_that_are_reduced_and_not_gathered(ranks):
    options = {"label_smoothing": 0.1, "return_stats": True}
    both = {"directions": ("query_to_doc", "doc_to_query"), "negatives": 2, **options}
    cases = [
        Case(loss, arguments_for(loss, 8, scale=scale, noise=3, **more), (5, 0, 3), (0, 2, 0))
        for loss, more in (("clip_loss", options), ("info_nce_loss", both), ("supcon_loss", {}))
        for scale in (20.0, 1e4)
    ] + [random_distillation(seed, SCALES) for seed in range(6)]
    for results in ranks.run(with_sums_reduced, cases):
        for case, actual in zip(cases, results, strict=True):
            expected = densely(case)
            assert_close(actual, {name: expected[name] for name in actual})


def against_a_queue(queries, keys, queue, split):
    own = [own_rows(each, split).clone().requires_grad_() for each in (queries, keys)]
    with recorded_calls() as calls:
        loss = losses.info_nce_loss(*own, 5.0, shared_negatives=queue, in_batch=False)
    queue.zero_()  # as a push may
    return loss.detach(), torch.autograd.grad(loss, own)[0], max(call.nbytes for call in calls)


def test_shared_negatives_count_once_and_nothing_large_travels(ranks):
    (queries, keys), queue = torch.randn(2, 80, 256).double(), torch.randn(300, 256).double()
    arguments = {"queries": queries, "documents": keys, "logit_scale": 5.0}
    expected = value_and_gradients(
        dense_info_nce_loss, arguments, shared_negatives=queue, in_batch=False
    )
    values, gradients, sizes = zip(
        *ranks.run(against_a_queue, queries, keys, queue, (50, 0, 30)), strict=True
    )
    assert_close(values, [expected["loss"]] * 3)
    assert_close(torch.cat(gradients) / 3, expected["queries"])
    assert max(sizes) <= 3 * 8192  # the headers


def momentum_contrast(batches):
    """Each step's loss, statistics and gradient, with a push before the backward pass."""
    queue, results = losses.NegativeQueue(11, 6).double(), []
    inner = losses.InfoNCELoss(1.0, in_batch=False, false_negative_margin=0.2, return_stats=True)
    for batch in batches:
        queries, keys = own_rows(batch, (5, 0, 3)).clone().requires_grad_().unbind(1)
        value, stats = losses.MatryoshkaLoss(inner, [6, 3])(
            queries, keys.detach(), shared_negatives=queue.keys
        )
        queue.push(keys)
        gradient = all_gather(torch.autograd.grad(value, queries)[0]) / 3
        results.append((value.detach(), stats["accuracy_3"], gradient))
    return results


def test_a_queue_under_matryoshka_from_its_empty_start(ranks):
    batches, expected = torch.randn(3, 8, 2, 6, dtype=torch.float64), []
    options = {"in_batch": False, "false_negative_margin": 0.2, "return_stats": True}
    for step, (queries, keys) in enumerate(batches.transpose(1, 2).clone().requires_grad_()):
        queue = batches[:step, :, 1].flatten(0, 1)[-11:]
        (whole, _), (prefix, stats) = (
            dense_info_nce_loss(
                queries[:, :d], keys[:, :d], 1.0, shared_negatives=queue[:, :d], **options
            )
            for d in (6, 3)
        )
        value = whole + prefix
        expected.append((value, stats["accuracy"], *torch.autograd.grad(value, queries)))
    assert_close(ranks.run(momentum_contrast, batches), [expected] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_copy_of_the_positive_is_a_tie_and_no_matter_of_rounding(dtype):
    queries, documents = torch.randn(2, 64, 100, dtype=dtype)
    options = {"negatives": documents, "in_batch": False, "return_stats": True}
    documents += 3 * queries  # so only its copy comes near a positive
    for more in ({"false_negative_margin": 0.0}, {"guide": (queries, documents, documents)}):
        loss, stats = losses.info_nce_loss(queries, documents, 100.0, **options, **more)
        assert loss.item() == pytest.approx(math.log(2), abs=1e-4)
        assert stats["accuracy"] == 0


def test_a_guide_and_a_teacher_may_have_another_dtype():
    (a, b), frozen = torch.randn(2, 9, 4), torch.randn(2, 9, 6).bfloat16()
    for own, other in ((torch.float32, torch.float64), (torch.float64, torch.bfloat16)):
        x, y, (c, d) = a.to(own), b.to(own), frozen.to(other)
        for loss in (
            lambda c, d, x=x, y=y: losses.info_nce_loss(x, y, 5.0, guide=(c, d)),
            lambda c, d, x=x, y=y: losses.distillation_loss(x, y, 5.0, c, d, 9.0),
        ):
            assert_close(loss(c, d), loss(c.to(own), d.to(own)))


def beside_a_blank_rank(case):
    """Rank 1 passes no option that is a tensor."""
    if dist.get_rank() != 1:
        return in_one_process(own_part(case))["loss"]
    settings = {k: v for k, v in case.arguments.items() if not torch.is_tensor(v) and k != "guide"}
    loss, _ = losses.info_nce_loss(torch.empty(0), torch.empty(0), **settings)
    loss.backward()
    return loss.detach()


def test_an_empty_rank_needs_no_guide_ids_or_queue(ranks):
    vectors = torch.randn(2, 8, 3, dtype=torch.float64)
    for options in (
        {"guide": tuple(vectors), "directions": ("query_to_doc", "doc_to_query")},
        {"shared_negatives": torch.randn(4, 5).double(), "in_batch": False},
        {"query_ids": torch.arange(8) // 2, "directions": EVERY_DIRECTION},
    ):
        arguments = arguments_for("info_nce_loss", 8, return_stats=True, **options)
        case = Case("info_nce_loss", arguments, (5, 0, 3))
        assert_close(ranks.run(beside_a_blank_rank, case), [densely(case)["loss"]] * 3)


def with_negatives_on_rank_1(queries, documents, negatives):
    own = (own_rows(x, (2, 2, 0)) for x in (queries, documents))
    negatives = negatives if dist.get_rank() == 1 else negatives[:0]
    return losses.info_nce_loss(*own, 5.0, negatives=negatives, directions=EVERY_DIRECTION)


def test_pairs_with_no_negatives_do_not_claim_those_of_the_next_rank(ranks):
    queries, documents, negatives = torch.randn(3, 4, 8, dtype=torch.float64)
    logits = 5 * torch.cosine_similarity(
        torch.stack([queries, documents])[:, :, None],
        torch.cat([queries, documents, negatives]),
        -1,
    )
    pairs = torch.arange(4)
    logits[0, pairs, pairs] = logits[1, pairs, 4 + pairs] = -math.inf
    logits[1, 2, 8:10] = logits[1, 3, 10:] = -math.inf
    expected = (logits.logsumexp((0, 2)) - logits[1].diagonal()).mean()
    results = ranks.run(with_negatives_on_rank_1, queries, documents, negatives.view(2, 2, 8))
    assert_close(results, [expected] * 3)


@pytest.mark.parametrize("name", ["shared_negatives", "guide"])
def test_a_nan_in_vectors_with_no_gradient_shows(name):
    good, bad = torch.eye(3), torch.eye(3).fill_diagonal_(math.nan)
    option = {name: (good, bad) if name == "guide" else bad}
    loss, stats = losses.info_nce_loss(good, good, 5.0, return_stats=True, **option)
    assert loss.isnan()
    assert stats["accuracy"].isnan()
    assert losses.distillation_loss(good, good, 5.0, good, bad, 5.0).isnan()


def test_no_rows_have_an_accuracy_of_zero():
    _, stats = losses.clip_loss(torch.empty(0), torch.empty(0), 5.0, return_stats=True)
    assert stats == {"accuracy": 0, "reverse_accuracy": 0}


def test_settings_and_tensors_reach_the_function_through_the_module():
    tensors = "queries", "documents", "negatives", "ids", "negative_ids", "query_ids", "guide"
    tensors += "weights", *LOG_Q.values()
    for seed in range(12):
        case = random_recipe(seed, [4.0])
        settings = {k: v for k, v in case.arguments.items() if k != "logit_scale"}
        given = {k: settings.pop(k) for k in (*tensors, "shared_negatives") if k in settings}
        assert_close(
            losses.InfoNCELoss(0.25, **settings)(**given),
            losses.info_nce_loss(**case.arguments),
            1e-6,
        )
    a, b = torch.randn(2, 6, 3)
    weights = torch.rand(6)
    expected = losses.clip_loss(a, b, 4.0, weights=weights, return_stats=True)
    assert_close(losses.CLIPLoss(0.25, return_stats=True)(a, b, weights=weights), expected, 1e-6)


def with_ids_as_strings(cases):
    def spelled(name, value):
        if not name.endswith(("ids", "labels")):
            return value
        words = np.char.add("é", value.numpy().astype(str))
        return words if dist.get_rank() else words.tolist()

    parts = [own_part(case) for case in cases]
    parts = [
        x._replace(arguments={k: spelled(k, v) for k, v in x.arguments.items()}) for x in parts
    ]
    return [in_one_process(part)["loss"] for part in parts]


def test_ids_and_labels_may_be_strings(ranks):
    cases = [random_recipe(seed, [4.0]) for seed in range(12)]
    cases += [
        random_case(x, seed, [4.0]) for x in ("clip_loss", "supcon_loss") for seed in range(4)
    ]
    assert {"ids", "negative_ids", "query_ids"} <= {x for case in cases for x in case.arguments}
    assert_close(ranks.run(with_ids_as_strings, cases), [[densely(x)["loss"] for x in cases]] * 3)


def test_weights_and_probabilities_get_no_gradient_and_weights_of_zero_give_zero():
    a, b, numbers = (torch.randn(shape, requires_grad=True) for shape in ((4, 3), (4, 3), (4,)))
    losses.info_nce_loss(a, b, 5.0, weights=numbers.exp(), log_q=numbers).backward()
    assert numbers.grad is None
    loss = losses.clip_loss(a, b, 5.0, weights=torch.zeros(4, dtype=torch.bool))
    assert loss == 0
    assert not torch.autograd.grad(loss, a)[0].any()
