import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from lightning_gather import all_gather, losses
from lightning_gather._similarity import _torch_kernels
from lightning_gather.compat import get_rank, get_world_size
from tests.accelerator.checks import assert_near, own_part, splits, waits_in
from tests.accelerator.pool import own_device
from tests.losses import dense
from tests.losses.cases import as_large

ARGUMENTS = {
    "clip_loss": lambda a, b, ids, s: ((a, b, s), {"ids": ids, "label_smoothing": 0.1}),
    "siglip_loss": lambda a, b, ids, s: ((a, b, s, -5.0), {"ids": ids}),
    "info_nce_loss": lambda a, b, ids, s: (
        (a, b, s),
        {"negatives": -b, "ids": ids, "negative_ids": ids + 3},
    ),
    "nt_xent_loss": lambda a, b, ids, s: ((a, b, s), {}),
    "supcon_loss": lambda a, b, ids, s: ((a, ids, s), {}),
}
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def call(name, *inputs, module=losses, prefix="", **options):
    args, kwargs = ARGUMENTS[name](*inputs)
    return getattr(module, prefix + name)(*args, **kwargs, **options)


def kernels():
    """The default is Triton on CUDA, unless its own check has failed. So all three are named."""
    return ["auto", "torch", "triton"] if own_device().type == "cuda" else ["auto"]


def check_losses(dtype, tolerance, scale=10.0, autocast=None):
    """Ids are on the CPU. So is the learned scale, in the split that has an empty rank."""
    device = own_device()
    a, b = (torch.randn(26, 15).to(dtype).double().requires_grad_() for _ in "ab")
    ids, scale = torch.randint(15, (26,)), a.new_tensor(scale).requires_grad_()
    for name in ARGUMENTS:
        expected = call(name, a, b, ids, scale, module=dense, prefix="dense_")
        for_a, for_scale = torch.autograd.grad(expected, (a, scale))
        for impl, split in ((i, split) for i in kernels() for split in splits(26)[-2:]):
            x, y = (own_part(v.data, split).to(dtype).to(device).requires_grad_() for v in (a, b))
            s = scale.data.float().to(device if all(split) else "cpu").requires_grad_()
            with (
                torch.autocast(device.type, autocast, enabled=autocast is not None),
                as_large(dtype == torch.float16),
            ):
                loss = call(name, x, y, own_part(ids, split), s, impl=impl)
            loss.backward()
            assert (loss.device, loss.dtype) == (device, torch.float32)
            assert_near((loss, s.grad), (expected, for_scale), tolerance, f"{name} {impl} {split}")
            error = x.grad.cpu() / get_world_size() - own_part(for_a, split)
            assert error.norm() <= tolerance * for_a.norm(), (name, impl, split)


@pytest.mark.parametrize(
    ("setup", "dtype"),
    [
        *(("side", dtype) for dtype in TOLERANCES),
        ("alone", torch.bfloat16),
        ("bound", torch.float32),
        ("gloo", torch.bfloat16),
        ("single", torch.float16),
    ],
    ids=str,
)
def test_losses_equal_the_dense_ones(devices, setup, dtype):
    devices.run(check_losses, dtype, TOLERANCES[dtype], setup=setup)


def test_logits_beyond_the_range_of_an_exponential(devices):
    devices.run(check_losses, torch.float32, 1e-3, scale=1000.0)


def test_under_autocast_float32_inputs_keep_three_digits(devices):
    devices.run(check_losses, torch.float32, 2e-3, autocast=torch.bfloat16)


def error_under_autocast():
    """Of the gradient, for a half-trained model at CLIP's highest scale."""
    a = torch.randn(512, 128)
    b, errors = a + 4 * torch.randn_like(a), []
    exact = a.double().requires_grad_()
    (expected,) = torch.autograd.grad(whole_clip_loss(exact, b.double(), 100.0), exact)
    x, y = a.to(own_device()).requires_grad_(), b.to(own_device())
    for impl in kernels():
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = losses.clip_loss(x, y, 100.0, impl=impl)
        errors.append((torch.autograd.grad(loss, x)[0].cpu() - expected).norm() / expected.norm())
    return max(errors).item()


def test_under_autocast_products_are_in_half_precision_and_err_by_under_a_thousandth(devices):
    (error,) = devices.run(error_under_autocast, setup="single")
    assert 2e-5 < error < 1e-3


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 100.0), (torch.bfloat16, 10.0)])
def test_one_process_on_mps(simulated, dtype, scale):
    simulated.run(check_losses, dtype, TOLERANCES[dtype], scale, setup="mps")


def small_tiles():
    tiling = _torch_kernels.GPU_TILING._replace(side=80, kept_bytes=2**16)
    return mock.patch.object(_torch_kernels, "GPU_TILING", tiling)


def whole_clip_loss(a, b, scale):
    """The oracle goes row by row, which is too slow for a GPU's batch."""
    logits = scale * F.normalize(a) @ F.normalize(b).T
    return (logits.logsumexp(0) + logits.logsumexp(1) - 2 * logits.diagonal()).mean() / 2


def check_several_tiles(dtype):
    """Odd numbers of rows and an odd width, against dense float32 code on the same device."""
    device, rows = own_device(), 16_411 if own_device().type == "cuda" else 211
    a = torch.randn(rows, 255).to(device, dtype)
    b, split = a + 4 * torch.randn(rows, 255).to(device, dtype), splits(rows)[-2:][0]
    for name, oracle, numbers in (
        ("clip_loss", whole_clip_loss, [20.0]),
        ("siglip_loss", dense.dense_siglip_loss, [20.0, -8.0]),
    ):
        wide = [x.float().detach().requires_grad_() for x in (a, b)]
        with device:
            expected = oracle(*wide, *numbers)
        gradients = [own_part(x, split) for x in torch.autograd.grad(expected, wide)]
        for impl in kernels():
            own = [own_part(x, split).detach().requires_grad_() for x in (a, b)]
            with as_large(), small_tiles() if device.type == "sim" else contextlib.nullcontext():
                loss = getattr(losses, name)(*own, *numbers, impl=impl)
            assert_near(loss, expected, 1e-4, f"{name} {impl}")
            gain = 2.0**10  # as a gradient scaler's, which keeps float16 from underflowing
            for x, gradient in zip(torch.autograd.grad(gain * loss, own), gradients, strict=True):
                x = x.float() / (gain * get_world_size())
                assert_near(x, gradient, TOLERANCES[dtype], f"{name} {impl}")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_several_tiles_of_odd_sizes(devices, dtype):
    devices.run(check_several_tiles, dtype)


def check_a_cpu_placeholder():
    """A rank with no rows passes ``torch.empty(0)``, which is on the CPU."""
    for name, dtype in zip(ARGUMENTS, [torch.bfloat16, torch.float32] * 3, strict=False):
        x = torch.randn(6, 8).to(own_device(), dtype) if get_rank() else torch.empty(0)
        scale = torch.tensor(10.0, device=own_device(), requires_grad=True)
        loss = call(name, x.requires_grad_(), x.flip(0), torch.arange(len(x)) // 2, scale)
        loss.backward()
        assert loss.device == own_device()
        assert_near(*all_gather(torch.stack([loss.detach(), scale.grad])[None]), 0)


@pytest.mark.parametrize("setup", ["side", "alone"])
def test_a_rank_with_a_cpu_placeholder(devices, setup):
    if devices.fall_back:
        pytest.skip(devices.fall_back)
    devices.run(check_a_cpu_placeholder, setup=setup)


def check_compiled():
    torch.compiler.reset()
    module = losses.CLIPLoss(return_stats=True).to(own_device())
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    a, b = (torch.randn(5 + get_rank(), 8).to(own_device()).requires_grad_() for _ in "ab")

    def step(loss):
        with torch.autocast(a.device.type, torch.bfloat16):
            value, stats = loss(a, b)
        return value, stats, torch.autograd.grad(value, (a, b, module.log_scale))

    assert_near(step(compiled), step(module), 1e-6)
    assert not waits_in(lambda: step(compiled))


def test_a_compiled_loss_follows_autocast_and_does_not_wait(devices):
    devices.run(check_compiled)


def check_a_nan():
    for name in ARGUMENTS:
        a, b = torch.randn(2, 4, 8).to(own_device(), torch.bfloat16)
        if get_rank() == 0:
            a[0, 0] = torch.nan
        ids = torch.arange(4) // 2
        loss = call(name, a.requires_grad_(), b, ids, 10.0)
        assert loss.isnan(), name
        assert torch.autograd.grad(loss, a)[0].isnan().any(), name


def test_a_nan_on_one_rank_shows_on_all(devices):
    devices.run(check_a_nan)


def count_waits():
    """Of each loss's step, with the ids on the device and on the CPU; and of two modules."""
    a, b = (torch.randn(5 + get_rank(), 8).to(own_device()).requires_grad_() for _ in "ab")
    scale, counts = torch.tensor(10.0, device=own_device(), requires_grad=True), {}
    for ids in (torch.arange(len(a)) // 2, torch.arange(len(a), device=a.device) // 2):
        for name in ARGUMENTS:
            with (
                torch.autocast(a.device.type, torch.bfloat16, enabled=ids.is_cpu),
                as_large(ids.is_cpu),
            ):
                waits = waits_in(lambda n=name, ids=ids: call(n, a, b, ids, scale).backward())
            counts[name, ids.device.type] = waits
    for module in (losses.CLIPLoss().to(a.device), losses.SigLIPLoss().to(a.device)):
        counts[type(module).__name__] = waits_in(lambda loss=module: loss(a, b).backward())
    return counts


@pytest.mark.parametrize(
    ("setup", "world", "most"), [("single", 1, 0), ("side", 2, 0), ("alone", 3, 2)]
)
def test_a_step_waits_only_for_headers_that_nccl_carries(devices, setup, world, most):
    for counts in devices.run(count_waits, setup=setup, world=world):
        assert not {key: waits for key, waits in counts.items() if len(waits) > most}
