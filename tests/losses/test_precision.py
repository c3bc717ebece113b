import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gather import losses
from lightning_gather._similarity import _products, _torch_kernels
from tests.checks import assert_close
from tests.losses.cases import (
    LOSSES,
    VECTORS,
    Case,
    WideProducts,
    arguments_for,
    densely,
    in_one_process,
    over_ranks,
    random_case,
    relative_errors,
)

every_loss = pytest.mark.parametrize("loss", LOSSES)
every_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
needs_out_dtype = pytest.mark.skipif(
    "dtype_out" not in torch.ops.aten.mm.overloads(), reason="mm has no out_dtype"
)


@every_loss
def test_float32_is_as_accurate_as_dense_float32(loss):
    for scale, noise, normalize in [
        *((scale, noise, True) for scale in (1.0, 50.0, 100.0, 200.0, 1e4) for noise in (1, 30)),
        (100.0, 1e3, False),
    ]:
        arguments = arguments_for(loss, 64, 16, scale, noise, normalize=normalize)
        case = Case(loss, arguments).to(torch.float32)
        exact = densely(case.to(torch.float64))
        bars = relative_errors(densely(case), exact)
        errors = relative_errors(in_one_process(case), exact)
        floor = 2e-5 + 1e-8 * scale  # a log-sum-exp is rounded as a logit is
        assert all(errors[name] < floor + 5 * bars[name] for name in bars), (scale, errors, bars)


def test_a_loss_near_zero_keeps_its_digits():
    eye = torch.eye(4)
    for value, expected in [
        (losses.clip_loss(eye, eye, 40.0), 3 * math.exp(-40)),
        (losses.info_nce_loss(eye, eye, 40.0), 3 * math.exp(-40)),
        (losses.nt_xent_loss(eye, eye, 40.0), 6 * math.exp(-40)),
        (losses.siglip_loss(eye, eye, 80.0, -40.0), 4 * math.exp(-40)),
    ]:
        assert value.item() == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 2.0**17), (torch.float64, 2.0**46)])
def test_collapsed_rows_are_right_up_to_the_largest_scale(dtype, most):
    for width in (3, 64, 768):
        rows = torch.randn(width, dtype=dtype).repeat(40, 1)
        assert losses.clip_loss(rows, rows, most).item() == pytest.approx(math.log(40), abs=0.1)
    with pytest.raises(ValueError, match="logit_scale must be at most"):
        losses.clip_loss(rows, rows, 1.01 * most)


@every_loss
@every_half
def test_half_precision_on_a_cpu_is_float32_on_the_same_inputs(loss, dtype):
    case = Case(loss, arguments_for(loss, 20, scale=100.0, negatives=3)).to(dtype)
    case.arguments[VECTORS[loss][0]][3] = 0
    expected = in_one_process(case.to(torch.float32))
    for autocast_dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("cpu", autocast_dtype):
            actual = in_one_process(case)
        for name, ours in actual.items():
            assert ours.isfinite().all()
            assert torch.equal(ours, expected[name].to(ours.dtype))


def check_half(actual, exact, dtype):
    """The loss is float32's. A gradient is rounded twice: its weights, and then itself."""
    errors = relative_errors(actual, exact)
    assert errors.pop("loss") < 1e-4
    errors["logit_scale"] /= 4  # a sum whose terms cancel
    assert all(error < torch.finfo(dtype).eps for error in errors.values()), errors


@needs_out_dtype
@every_loss
@every_half
def test_half_precision_products_keep_float32_logits(loss, dtype):
    for length in (1.0, 0.01, 300.0):
        arguments = arguments_for(loss, 64, 16, scale=100.0, negatives=9)
        for name in VECTORS[loss]:
            arguments[name] *= length
        if length == 1:
            arguments[name][3] = 0
        case = Case(loss, arguments).to(dtype)
        with torch.autocast("cpu", dtype), WideProducts() as products:
            actual = in_one_process(case)
        assert products.used > 2
        check_half(actual, in_one_process(case.to(torch.float64)), dtype)


class Tf32Products(TorchDispatchMode):
    """Checks that each float32 product may run in TF32, which would round none of its operands."""

    used = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("mm.out", "addmm_.default"):
            assert torch.backends.cuda.matmul.allow_tf32
            assert all((x.view(torch.int32) & 0x1FFF == 0).all() for x in args[-2:])
            self.used += 1
        return function(*args, **(kwargs or {}))


@every_half
def test_without_out_dtype_tf32_multiplies_half_precision_exactly(monkeypatch, dtype):
    case = Case("clip_loss", arguments_for("clip_loss", 64, 16, scale=100.0)).to(dtype)
    monkeypatch.setattr(_products, "has_tf32", lambda device: True)
    with Tf32Products() as products:
        actual = in_one_process(case)
    assert products.used == 3
    assert torch.get_float32_matmul_precision() == "highest"
    check_half(actual, in_one_process(case.to(torch.float64)), dtype)


@needs_out_dtype
@every_half
def test_half_precision_products_over_ranks(ranks, dtype):
    cases = [
        random_case(loss, seed, [3.0], widths=[7]).to(dtype) for loss in LOSSES for seed in range(3)
    ]
    for case, actual in zip(cases, over_ranks(ranks, cases, half_products=True), strict=True):
        check_half(actual, densely(case.to(torch.float64)), dtype)


def test_a_gradient_scaler_saves_small_float16_gradients():
    a, b = torch.randn(2, 8, 4).half()
    leaves = [a.clone().requires_grad_(), a.float().requires_grad_()]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    for leaf in leaves:
        scaler.scale(losses.clip_loss(leaf, b, 2.0) * 2.0**-30).backward()
    assert leaves[0].grad.abs().max() > 0.01
    assert torch.equal(leaves[0].grad, leaves[1].grad.half())


@pytest.mark.parametrize("scale", [10.0, 1e3])
def test_the_sigmoid_as_other_devices_take_it(monkeypatch, scale):
    start = _torch_kernels.TorchKernels.__init__

    def off_the_cpu(self, *arguments):
        start(self, *arguments)
        self._on_cpu = False

    monkeypatch.setattr(_torch_kernels.TorchKernels, "__init__", off_the_cpu)
    case = Case("siglip_loss", arguments_for("siglip_loss", 9, 2, scale, ids=torch.arange(9) // 2))
    assert_close(in_one_process(case), densely(case))
