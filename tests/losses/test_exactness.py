"""Any split over ranks gives the value and the gradients of dense float64 code."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

from lightning_gather import losses
from lightning_gather._comm import _sums
from tests.checks import assert_close
from tests.losses.cases import (
    LOSSES,
    NUMBERS,
    VECTORS,
    Case,
    arguments_for,
    as_large,
    densely,
    in_one_process,
    over_ranks,
    own_part,
    random_case,
)

every_loss = pytest.mark.parametrize("loss", LOSSES)


def check_against_dense(ranks, cases):
    for case, actual in zip(cases, over_ranks(ranks, cases), strict=True):
        try:
            assert_close(actual, densely(case))
        except AssertionError as error:
            raise AssertionError(case) from error


@every_loss
def test_any_split(ranks, loss):
    splits = [(6, 4, 1), (8, 0, 3), (0, 0, 7), (4, 4, 4), (0, 1, 0)]
    cases = [
        Case(loss, arguments_for(loss, sum(split), negatives=7), split, (0, 5, 2), backend=backend)
        for split in splits
        for backend in ("gloo", "nccl")
    ]
    check_against_dense(ranks, cases)


def test_equal_ranks_whose_rows_do_not_fit_in_a_header(ranks):
    """Their bytes need padding, and the last two cases count as large."""
    rows = arguments_for("info_nce_loss", 9, 201, negatives=6, ids=torch.arange(9) // 2)
    cases = [Case("info_nce_loss", rows, (3, 3, 3), (2, 2, 2), backend="nccl")]
    cases += [Case("clip_loss", arguments_for("clip_loss", 9, 201), (3, 3, 3), backend="nccl")]
    check_against_dense(ranks, cases * 2)


@every_loss
def test_random_batches_and_options(ranks, loss):
    scales = [0.01, 20.0, 450.0, 800.0, 1e4]  # with no shift, one shift, and none that fits
    check_against_dense(ranks, [random_case(loss, seed, scales) for seed in range(40)])


@every_loss
def test_any_inputs_may_be_frozen(ranks, loss):
    case = Case(loss, arguments_for(loss, 11, negatives=4), (8, 0, 3), (1, 3, 0))
    names = [name for name in case.arguments if name != "labels"]
    subsets = [each for k in range(1, len(names)) for each in itertools.combinations(names, k)]
    check_against_dense(ranks, [case._replace(frozen=frozen) for frozen in subsets])


@every_loss
def test_a_batch_of_many_full_tiles(loss):
    case = Case(loss, arguments_for(loss, 300 if loss == "nt_xent_loss" else 600, 8, negatives=70))
    assert_close(in_one_process(case), densely(case))


def with_some_ranks_frozen(cases, frozen_by_rank, is_large):
    frozen = frozen_by_rank[dist.get_rank()]
    with as_large(is_large):
        return [in_one_process(own_part(case)._replace(frozen=frozen)) for case in cases]


@pytest.mark.parametrize("is_large", [False, True])
def test_ranks_may_freeze_different_inputs(ranks, is_large):
    cases = [Case(x, arguments_for(x, 9, negatives=4), (4, 2, 3), (1, 1, 2)) for x in LOSSES]
    first, last = ([names[side] for names in VECTORS.values()] for side in (0, -1))
    frozen_by_rank = first, last, (*first, *last, "negatives", *NUMBERS)
    for rank, results in enumerate(
        ranks.run(with_some_ranks_frozen, cases, frozen_by_rank, is_large)
    ):
        for case, actual in zip(cases, results, strict=True):
            for name, whole in densely(case).items():
                split = case.negative_split if name == "negatives" else case.split
                expected = 3 * whole.split(split)[rank] if whole.ndim else whole
                assert_close(actual[name], None if name in frozen_by_rank[rank] else expected)


def with_totals_sent_apart(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sums, "_FUSED_BYTES", 0)
        result = in_one_process(own_part(case))
    return {name: result[name] for name in ("loss", *NUMBERS)}


def test_totals_that_travel_apart_from_a_large_gradient(ranks):
    case = Case("siglip_loss", arguments_for("siglip_loss", 7), (4, 0, 3))
    expected = {name: densely(case)[name] for name in ("loss", *NUMBERS)}
    assert_close(ranks.run(with_totals_sent_apart, case), [expected] * 3)


def beside_blank_ranks(case):
    """Rank 0 has the batch. The others know neither its width nor its dtype, and have no ids."""
    if dist.get_rank() == 0:
        return in_one_process(case)["loss"]
    blank = torch.empty(0) if dist.get_rank() == 1 else torch.empty(0, 9)
    arguments = {name: value for name, value in case.arguments.items() if name in NUMBERS}
    arguments |= dict.fromkeys(VECTORS[case.loss], blank)
    if "labels" in case.arguments:
        arguments["labels"] = torch.empty(0)
    value = getattr(losses, case.loss)(**arguments)
    value.backward()
    return value.detach()


@every_loss
def test_an_empty_rank_need_not_know_the_width_or_dtype(ranks, loss):
    options = {"ids": torch.arange(6) % 4} if loss in LOSSES[:3] else {}
    case = Case(loss, arguments_for(loss, 6, negatives=2, **options))
    assert_close(ranks.run(beside_blank_ranks, case), [densely(case)["loss"]] * 3)


def test_nothing_to_learn_gives_zero_with_the_graph(ranks):
    cases = [Case(x, arguments_for(x, 0, negatives=3), (0, 0, 0), (2, 1, 0)) for x in LOSSES]
    no_positives = arguments_for("supcon_loss", 5) | {"labels": torch.arange(5)}
    for result in over_ranks(ranks, [*cases, Case("supcon_loss", no_positives, (3, 0, 2))]):
        assert all((value == 0).all() for value in result.values()), result


def test_a_nan_shows_on_every_rank_and_in_every_gradient(ranks):
    cases = []
    for loss, poison, normalize in itertools.product(LOSSES, [math.nan, math.inf], [True, False]):
        for name in (*VECTORS[loss], *["negatives"] * (loss == "info_nce_loss")):
            arguments = arguments_for(loss, 7, negatives=3, normalize=normalize)
            arguments[name][-1, 0] = poison
            cases.append(Case(loss, arguments, (6, 0, 1), (0, 3, 0)))
        cases.append(Case(loss, arguments_for(loss, 7, scale=poison), (6, 0, 1)))
    too_large = arguments_for("clip_loss", 7, scale=3e38, normalize=False)
    cases.append(Case("clip_loss", too_large, (6, 0, 1)).to(torch.float32))
    for result in over_ranks(ranks, cases):
        assert all(value.isnan().all() for value in result.values()), result


@every_loss
def test_the_weight_of_the_loss_scales_its_gradients(loss):
    arguments = arguments_for(loss, 4, 2, scale=2.0, negatives=2)
    arguments |= {k: torch.tensor([v]).double() for k, v in arguments.items() if k in NUMBERS}
    labels = {"labels": arguments.pop("labels")} if "labels" in arguments else {}

    def weighted(*inputs):
        return 3 * getattr(losses, loss)(**dict(zip(arguments, inputs, strict=True)), **labels) ** 2

    assert torch.autograd.gradcheck(weighted, [x.requires_grad_() for x in arguments.values()])


def test_one_tensor_on_both_sides_and_strided():
    a = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: losses.clip_loss(x.T, x.T, 2.0), a)


def test_grouped_negatives_and_views_are_rows():
    queries, documents = torch.randn(2, 4, 3)
    grouped = torch.randn(4, 2, 3, requires_grad=True)
    ids, negative_ids = torch.arange(4), torch.randint(6, (4, 2))
    for call in (
        lambda x, shape: losses.info_nce_loss(
            queries, documents, 5.0, negatives=x, ids=ids, negative_ids=negative_ids.view(shape)
        ),
        lambda x, shape: losses.supcon_loss(x, ids.repeat_interleave(len(x) // 4) % 3, 5.0),
    ):
        values = [call(grouped, (4, 2)), call(grouped.flatten(0, 1), (8,))]
        assert_close(*[(value, torch.autograd.grad(value, grouped)) for value in values])


def in_a_subgroup(case):
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        return None
    value = in_one_process(own_part(case), group=group)["loss"]
    dist.destroy_process_group(group)
    return value


def test_a_subgroup(ranks):
    case = Case("clip_loss", arguments_for("clip_loss", 7), (4, 0, 3))
    expected = densely(case)["loss"]
    assert_close(ranks.run(in_a_subgroup, case), [expected, None, expected])
