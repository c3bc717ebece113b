import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gather import GatherMismatchError
from lightning_gather.losses import _tiles, clip_loss
from tests.checks import (
    algorithms_of,
    assert_close,
    error_of,
    own_rows,
    recorded_calls,
    the_same_error,
)
from tests.losses.dense import dense_clip_loss, value_and_gradients

SMALL_TILES = _tiles.Tiling(side=3, kept_bytes=200)  # some tiles are kept, some computed again


def pairs(count, width=5, dtype=torch.float64, noise=1.0):
    a = torch.randn(count, width, dtype=torch.float64)
    return a.to(dtype), (a + noise * torch.randn_like(a)).to(dtype)


def on_own_rows(a, b, scale, split, ids=None, backend="gloo", **options):
    own_ids = None if ids is None else own_rows(ids, split)
    with algorithms_of(backend), mock.patch.object(_tiles, "CPU_TILING", SMALL_TILES):
        return value_and_gradients(
            clip_loss, own_rows(a, split), own_rows(b, split), scale, ids=own_ids, **options
        )


def check_against_one_process(ranks, a, b, scale, split, backend="gloo", **options):
    expected = value_and_gradients(dense_clip_loss, a, b, scale, **options)
    by_rank = ranks.run(on_own_rows, a, b, scale, split, backend=backend, **options)
    values, *by_input = zip(*by_rank, strict=True)
    assert len({value.item() for value in values}) == 1
    assert_close(values[0], expected[0])
    for gradients, wanted in zip(by_input, expected[1:], strict=True):
        if wanted is None:
            assert gradients == (None,) * 3
        elif wanted.ndim:
            assert_close(torch.cat(gradients) / 3, wanted)  # DDP's average
        else:
            assert_close(gradients, (wanted,) * 3)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("split", [(6, 4, 1), (8, 0, 3), (0, 0, 7), (4, 4, 4), (0, 1, 0)], ids=str)
def test_any_split_gives_one_process(ranks, split, backend):
    check_against_one_process(ranks, *pairs(sum(split)), 14.0, split, backend)


@pytest.mark.parametrize("frozen", ["a", "b", "scale", "a b", "a scale", "b scale"])
def test_frozen_inputs(ranks, frozen):
    check_against_one_process(ranks, *pairs(11), 14.0, (8, 0, 3), frozen=frozen.split())


@pytest.mark.parametrize("seed", range(60))
def test_random_batches_and_options(ranks, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    split = draw.sample([draw.randint(1, 9), draw.randint(0, 9), draw.randint(0, 2)], 3)
    size = sum(split)
    check_against_one_process(
        ranks,
        *pairs(size, draw.choice([2, 7]), noise=draw.choice([0.1, 5])),
        draw.choice(
            [0.01, 20.0, 450.0, 800.0, 1e4]
        ),  # with no shift, one shift, and none that fits
        split,
        draw.choice(["gloo", "nccl"]),
        ids=draw.choice([None, torch.randint(-2, draw.randint(-1, 6), (size,)) * 2**40]),
        label_smoothing=draw.choice([0.0, 0.1, 1.0]),
        normalize=draw.random() < 0.7,
    )


def test_a_batch_of_many_full_tiles():
    a, b = pairs(1100, 16)
    expected = value_and_gradients(dense_clip_loss, a, b, 14.0)
    assert_close(value_and_gradients(clip_loss, a, b, 14.0), expected)


def test_agrees_with_open_clip():
    open_clip = pytest.importorskip("open_clip")
    a, b = pairs(40)
    expected = value_and_gradients(open_clip.ClipLoss(), a, b, 3.0)
    assert_close(value_and_gradients(clip_loss, a, b, 3.0, normalize=False), expected)


def relative_errors(actual, exact):
    return [((x - y).norm() / y.norm()).item() for x, y in zip(actual, exact, strict=True)]


@pytest.mark.parametrize("scale", [1.0, 50.0, 100.0, 200.0, 1e4])
@pytest.mark.parametrize("noise", [1.0, 30.0])
def test_float32_is_as_accurate_as_dense_float32(scale, noise):
    a, b = pairs(300, 16, torch.float32, noise)
    exact = value_and_gradients(dense_clip_loss, a.double(), b.double(), scale)
    dense = relative_errors(value_and_gradients(dense_clip_loss, a, b, scale), exact)
    ours = relative_errors(value_and_gradients(clip_loss, a, b, scale), exact)
    assert all(error < 1e-5 + 5 * bar for error, bar in zip(ours, dense, strict=True)), ours


def test_a_loss_near_zero_keeps_its_digits():
    loss = clip_loss(torch.eye(4), torch.eye(4), 40.0)
    assert loss.item() == pytest.approx(3 * math.exp(-40), rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_under_autocast_is_float32_on_the_same_inputs(dtype):
    a, b = pairs(20, dtype=dtype)
    a[3] = 0
    expected = value_and_gradients(clip_loss, a.float(), b.float(), 100.0)
    with torch.autocast("cpu", dtype):
        actual = value_and_gradients(clip_loss, a, b, 100.0)
    for ours, wanted in zip(actual, expected, strict=True):
        assert ours.isfinite().all()
        assert torch.equal(ours, wanted.to(ours.dtype))


def test_the_weight_of_the_loss_scales_its_gradients():
    a, b = (x.requires_grad_() for x in pairs(4))
    scale = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda *inputs: 3 * clip_loss(*inputs) ** 2, (a, b, scale))
    assert torch.autograd.gradcheck(lambda x: clip_loss(x, x, 2.0), a)


def beside_blank_ranks(a, b):
    blank = [None, torch.empty(0), torch.empty(0, 9)][dist.get_rank()]
    a, b = (a.requires_grad_(), b) if blank is None else (blank, blank)
    loss = clip_loss(a, b, 5.0, ids=torch.arange(len(a)) if blank is None else None)
    loss.backward()
    return loss.detach()


def test_an_empty_rank_need_not_know_the_width_or_dtype(ranks):
    a, b = pairs(5)
    assert_close(ranks.run(beside_blank_ranks, a, b), [dense_clip_loss(a, b, 5.0)] * 3)


def test_all_ranks_empty_give_zero_with_the_graph(ranks):
    for value, a_gradient, _, scale_gradient in ranks.run(on_own_rows, *pairs(0), 5.0, (0, 0, 0)):
        assert (value, a_gradient.shape, scale_gradient) == (0, (0, 5), 0)


def without_gradients(a, b, backend):
    with torch.inference_mode(), algorithms_of(backend), recorded_calls() as calls:
        return clip_loss(own_rows(a, (3, 0, 2)), own_rows(b, (3, 0, 2)), 5.0), len(calls)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_evaluation_of_a_small_batch_costs_two_collectives(ranks, backend):
    a, b = pairs(5)
    assert_close(ranks.run(without_gradients, a, b, backend), [(dense_clip_loss(a, b, 5.0), 2)] * 3)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_nan_shows_on_every_rank(ranks, side, poison):
    inputs = pairs(7)
    inputs[side][6, 0] = poison
    assert all(result[0].isnan() for result in ranks.run(on_own_rows, *inputs, 5.0, (6, 0, 1)))


class Products(TorchDispatchMode):
    """Counts the multiplications in matrix products, and notes the largest tensor made."""

    multiplications = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "mm" in function.__name__:
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    ("kept_bytes", "frozen", "products"), [(2**30, (), 3), (0, (), 4), (2**30, ("a",), 2)]
)
def test_work_and_memory(kept_bytes, frozen, products):
    with mock.patch.object(_tiles, "CPU_TILING", _tiles.Tiling(64, kept_bytes)), Products() as seen:
        value_and_gradients(clip_loss, *pairs(512, 8), 14.0, frozen)
    assert seen.multiplications == products * 512 * 512 * 8
    assert seen.largest == 512 * 8


GOOD = {"a": torch.ones(2, 3), "b": torch.ones(2, 3), "logit_scale": 5.0}
BAD = [
    ({"a": [1.0]}, TypeError, "a must be a Tensor"),
    ({"b": torch.ones(2, 3, dtype=torch.int64)}, TypeError, "b must have a floating-point dtype"),
    ({"a": torch.ones(3)}, ValueError, "a must have shape (rows, width), but got (3,)"),
    ({"b": torch.ones(1, 3)}, ValueError, "one shape, but got (2, 3) and (1, 3)"),
    ({"logit_scale": 0.0}, ValueError, "must be positive, but got 0.0"),
    ({"logit_scale": torch.ones(2)}, ValueError, "logit_scale must hold one number"),
    ({"logit_scale": None}, TypeError, "logit_scale must be a number"),
    ({"ids": torch.arange(3)}, ValueError, "ids must have shape (2,)"),
    ({"ids": torch.ones(2)}, TypeError, "ids must hold integers"),
    ({"ids": ["x", "y"]}, TypeError, "ids must hold integers"),
    ({"label_smoothing": 2}, ValueError, "label_smoothing must be from 0 to 1"),
    ({"impl": "fast"}, ValueError, "impl must be"),
]
DIFFERENT = [
    ({"a": torch.ones(2, 4), "b": torch.ones(2, 4)}, "b has shape (2, 3) on ranks 0, 2 but (2, 4)"),
    ({"b": torch.ones(2, 3).double()}, "has dtype float32 on ranks 0, 2 but float64 on rank 1"),
    ({"logit_scale": 6.0}, "logit_scale is 5 on ranks 0, 2 but 6 on rank 1"),
    ({"ids": torch.arange(2)}, "ids is None on ranks 0, 2 but given on rank 1"),
    ({"normalize": False}, "normalize=False) on rank 1"),
]


def fail_on_one_rank(changes):
    error = error_of(clip_loss, **(GOOD | changes if dist.get_rank() == 1 else GOOD))
    assert clip_loss(**GOOD).item() == pytest.approx(math.log(6))
    return error


@pytest.mark.parametrize(("changes", "kind", "words"), BAD)
def test_a_bad_argument_on_one_rank_raises_on_all(ranks, changes, kind, words):
    assert words in the_same_error([error_of(clip_loss, **GOOD | changes)], kind)
    assert words in the_same_error(ranks.run(fail_on_one_rank, changes), kind)


@pytest.mark.parametrize(("changes", "words"), DIFFERENT)
def test_ranks_that_differ(ranks, changes, words):
    assert words in the_same_error(ranks.run(fail_on_one_rank, changes), GatherMismatchError)
