import math

import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherMismatchError, losses
from tests.checks import error_of, the_same_error

ONES, IDS = torch.ones(2, 3), torch.arange(2)
TEACHER, WIDE, NONE = {"teacher_a": ONES, "teacher_b": ONES}, torch.ones(2, 4), torch.empty(0)
WITH_DOCUMENTS = {"directions": ("query_to_doc", "doc_to_doc")}
GOOD = {
    "clip": {"a": ONES, "b": ONES},
    "siglip": {"a": ONES, "b": ONES, "logit_bias": -1.0},
    "info_nce": {"queries": ONES, "documents": ONES, "negatives": ONES, "ids": IDS},
    "nt_xent": {"view1": ONES, "view2": ONES},
    "supcon": {"features": ONES, "labels": IDS},
    "distillation": {"a": ONES, "b": ONES, **TEACHER, "teacher_logit_scale": 5.0},
}
BAD = [
    ("clip", {"a": [1.0]}, TypeError, "a must be a Tensor"),
    ("clip", {"b": ONES.long()}, TypeError, "b must have a floating-point dtype"),
    ("clip", {"a": torch.ones(3)}, ValueError, "a must have shape (rows, width), but got (3,)"),
    ("clip", {"b": ONES[:1]}, ValueError, "one shape, but got (2, 3) and (1, 3)"),
    ("clip", {"b": ONES.to("meta")}, ValueError, "a and b must be on one device"),
    ("clip", {"logit_scale": 0.0}, ValueError, "must be positive, but got 0.0"),
    ("clip", {"logit_scale": torch.ones(2)}, ValueError, "logit_scale must hold one number"),
    ("clip", {"logit_scale": None}, TypeError, "logit_scale must be a number"),
    ("clip", {"ids": torch.arange(3)}, ValueError, "ids must have shape (2,)"),
    ("clip", {"ids": torch.ones(2)}, TypeError, "ids must hold integers"),
    ("clip", {"ids": ["x", 1]}, TypeError, "all of one kind, but got int and str"),
    ("clip", {"logit_scale": 1e8}, ValueError, "logit_scale must be at most 131072, but got 1e+08"),
    ("clip", {"weights": [1, -2]}, ValueError, "finite and not negative, but entry 1 is -2.0"),
    ("clip", {"weights": [math.inf, 1]}, ValueError, "weights must be finite"),
    ("clip", {"weights": ONES}, ValueError, "weights must have shape (2,), one for each row"),
    ("clip", {"weights": "xy"}, TypeError, "weights must be a Tensor or a list of numbers"),
    ("info_nce", {"log_q": IDS.log()}, ValueError, "log_q must be finite, but entry 0 is -inf"),
    ("info_nce", {"shared_log_q": IDS}, ValueError, "shared_log_q needs shared_negatives"),
    ("clip", {"label_smoothing": 2}, ValueError, "label_smoothing must be from 0 to 1"),
    ("clip", {"impl": "fast"}, ValueError, "impl must be"),
    ("siglip", {"logit_bias": None}, TypeError, "logit_bias must be a number"),
    ("siglip", {"logit_scale": torch.tensor(-1.0)}, ValueError, "must be positive"),
    ("info_nce", {"queries": ONES[:1]}, ValueError, "queries and documents must have one shape"),
    ("info_nce", {"negatives": torch.ones(2, 4)}, ValueError, "one width, but got 4 and 3"),
    ("info_nce", {"negatives": torch.ones(3)}, ValueError, "or (rows, k, width), but got (3,)"),
    ("info_nce", {"negative_ids": IDS[:1]}, ValueError, "negative_ids must have shape (2,)"),
    ("info_nce", {"negative_ids": IDS, "negatives": None}, ValueError, "needs negatives"),
    ("nt_xent", {"view2": ONES[:1]}, ValueError, "view1 and view2 must have one shape"),
    ("supcon", {"labels": None}, TypeError, "labels must hold integers"),
    ("supcon", {"labels": IDS[:, None]}, ValueError, "labels must have shape (2,)"),
    ("info_nce", {"directions": "query_to_doc"}, TypeError, "must be a tuple of names"),
    ("info_nce", {"directions": ["query_to_doc", "up"]}, ValueError, "directions must be among"),
    ("info_nce", {"directions": ["doc_to_query"]}, ValueError, "must include 'query_to_doc'"),
    ("info_nce", {"partition_mode": "both"}, ValueError, "partition_mode must be one of"),
    (
        "info_nce",
        WITH_DOCUMENTS | {"partition_mode": "per_direction"},
        ValueError,
        "cannot take the direction 'doc_to_doc'",
    ),
    (
        "info_nce",
        WITH_DOCUMENTS | {"negatives": torch.ones(1, 2, 3)},
        ValueError,
        "a row for each of the 2 pairs",
    ),
    ("info_nce", {"false_negative_margin": math.nan}, ValueError, "margin must be a finite"),
    ("info_nce", {"query_ids": IDS[:1]}, ValueError, "query_ids must have shape (2,)"),
    ("info_nce", {"shared_negatives": WIDE}, ValueError, "shared_negatives and documents must"),
    ("info_nce", {"guide": ONES}, TypeError, "guide must be a tuple"),
    ("info_nce", {"guide": (WIDE, WIDE)}, ValueError, "negatives and guide[2] must have one"),
    ("info_nce", {"guide": (WIDE[:1], WIDE[:1])}, ValueError, "queries and guide[0] must have"),
    (
        "info_nce",
        {"guide": (WIDE,) * 3, "shared_negatives": ONES},
        ValueError,
        "guide cannot be combined with shared_negatives",
    ),
    ("distillation", {"teacher_b": WIDE}, ValueError, "teacher_a and teacher_b must have one"),
    ("distillation", dict.fromkeys(TEACHER, ONES[:1]), ValueError, "one number of rows"),
    ("distillation", {"teacher_logit_scale": 0}, ValueError, "teacher_logit_scale is 1 / temp"),
]
DIFFERENT = [
    ("clip", {"a": WIDE, "b": WIDE}, "a has shape (2, 3) on ranks 0, 2 but (2, 4)"),
    ("clip", {"b": ONES.double()}, "a has dtype float32 on ranks 0, 2 but float64 on rank 1"),
    ("clip", {"logit_scale": 6.0}, "logit_scale is 5 on ranks 0, 2 but 6 on rank 1"),
    ("clip", {"ids": IDS}, "ids is None on ranks 0, 2 but given on rank 1"),
    ("clip", {"weights": IDS}, "weights is None on ranks 0, 2 but given on rank 1"),
    ("info_nce", {"log_q": IDS}, "log_q is None on ranks 0, 2 but given on rank 1"),
    ("info_nce", {"ids": ["x", "y"]}, "integers in ids on ranks 0, 2 but strings in ids on rank 1"),
    ("clip", {"normalize": False}, "normalize=False) on rank 1"),
    ("clip", {"label_smoothing": 0.5}, "label_smoothing=0.5"),
    ("siglip", {"logit_bias": 0.0}, "logit_bias is -1 on ranks 0, 2 but 0 on rank 1"),
    ("info_nce", {"negative_ids": IDS}, "negative_ids is None on ranks 0, 2 but given on rank 1"),
    ("nt_xent", {"view1": ONES.double()}, "view2 has dtype float32 on ranks 0, 2 but float64"),
    ("clip", {"return_stats": True}, "return_stats=True"),
    ("info_nce", WITH_DOCUMENTS, "directions=('doc_to_doc', 'query_to_doc')"),
    ("info_nce", {"false_negative_margin": 0}, "false_negative_margin=0.0"),
    ("info_nce", {"query_ids": IDS}, "query_ids is None on ranks 0, 2 but given on rank 1"),
    ("info_nce", {"guide": (WIDE,) * 3}, "guide[0] is None on ranks 0, 2 but given on rank 1"),
    ("info_nce", {"shared_negatives": ONES}, "their number is 0 on ranks 0, 2 but 2 on rank 1"),
    ("distillation", dict.fromkeys(TEACHER, WIDE), "teacher_a has shape (2, 3) on ranks 0, 2"),
    ("distillation", {"teacher_logit_scale": 6.0}, "teacher_logit_scale is 5 on ranks 0, 2 but 6"),
]


def call(name, changes):
    return getattr(losses, f"{name}_loss")(**{"logit_scale": 5.0} | GOOD[name] | changes)


def fail_on_one_rank(rows):
    errors = []
    for name, changes, *_ in rows:
        errors.append(error_of(call, name, changes if dist.get_rank() == 1 else {}))
        assert call(name, {}).isfinite()  # the group still works
    return errors


def test_a_bad_argument_on_one_rank_raises_on_all(ranks):
    by_row = zip(*ranks.run(fail_on_one_rank, BAD), strict=True)
    for (name, changes, kind, words), errors in zip(BAD, by_row, strict=True):
        assert words in the_same_error([error_of(call, name, changes)], kind)
        assert words in the_same_error(errors, kind)


def test_ranks_that_differ(ranks):
    by_row = zip(*ranks.run(fail_on_one_rank, DIFFERENT), strict=True)
    for (*_, words), errors in zip(DIFFERENT, by_row, strict=True):
        assert words in the_same_error(errors, GatherMismatchError)


def with_a_queue_of_its_own():
    return error_of(call, "info_nce", {"shared_negatives": ONES + dist.get_rank() // 2})


def test_shared_negatives_that_differ(ranks):
    message = the_same_error(ranks.run(with_a_queue_of_its_own), GatherMismatchError)
    assert "the same on every rank, but their sum is 6 on ranks 0-1 but 12 on rank 2" in message


def with_probabilities_of_its_own():
    logs = {"log_q": IDS, "negative_log_q": IDS, "shared_log_q": IDS * dist.get_rank()}
    return error_of(call, "info_nce", {"shared_negatives": ONES, **logs})


def test_shared_probabilities_that_differ(ranks):
    message = the_same_error(ranks.run(with_probabilities_of_its_own), GatherMismatchError)
    assert "shared_log_q must be the same on every rank" in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"in_batch": False, "negatives": None}, "in_batch=False needs negatives"),
        ({"log_q": IDS}, "log_q needs negative_log_q too"),
        ({"negative_log_q": IDS}, "negative_log_q needs log_q too"),
        ({"log_q": IDS, "directions": ("query_to_doc", "doc_to_query")}, "'doc_to_query', whose"),
        ({"negative_ids": ["x", "y"]}, "ids must be of one kind"),
    ],
)
def test_refused_combinations(ranks, changes, words):
    errors = ranks.run(error_of, call, "info_nce", changes)
    assert words in the_same_error(errors, (ValueError, GatherMismatchError))


def with_negatives_apart():
    pairs, negatives = (NONE, WIDE) if dist.get_rank() == 1 else (ONES, None)
    return error_of(losses.info_nce_loss, pairs, pairs, 5.0, negatives=negatives)


def test_negatives_of_a_rank_with_no_documents_must_fit_too(ranks):
    message = the_same_error(ranks.run(with_negatives_apart), GatherMismatchError)
    assert "queries have width 3" in message
    assert "negatives have width 4" in message


def with_negative_ids_alone(apart):
    has_negatives = not apart or dist.get_rank() == 1
    pairs = NONE if apart and has_negatives else ONES
    extras = {"negatives": ONES, "negative_ids": IDS} if has_negatives else {}
    return error_of(losses.info_nce_loss, pairs, pairs, 5.0, **extras)


def test_negative_ids_need_ids_whichever_rank_holds_them(ranks):
    errors = [with_negative_ids_alone(False), *ranks.run(with_negative_ids_alone, True)]
    assert "negative_ids needs ids" in the_same_error(errors, ValueError)


@pytest.mark.parametrize("negatives", [None, NONE, torch.empty(2, 0, 3)])
@pytest.mark.parametrize("negative_ids", [[], torch.empty(0, 4)])
def test_no_negatives_may_have_no_ids_in_any_shape(negatives, negative_ids):
    loss = call("info_nce", {"negatives": negatives, "negative_ids": negative_ids})
    assert loss.item() == pytest.approx(math.log(2))


def test_a_second_derivative_is_refused_and_never_left_out():
    encoder, x = torch.nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    loss = call("clip", {"a": encoder(x), "b": x.detach()})
    expected = torch.autograd.grad(loss, x, retain_graph=True)[0]
    gradient = torch.autograd.grad(loss, x, create_graph=True)[0]
    assert torch.equal(gradient, expected)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), encoder.weight)
