"""InfoNCE's options and distillation on a device, and the checks of numbers that stay there."""

import math
from unittest import mock

import pytest
import torch

from lightning_gather import GatherMismatchError, global_mean, losses
from lightning_gather.compat import get_rank, get_world_size
from tests.accelerator.checks import host_waits, on_device, own_part, splits, waits_in
from tests.accelerator.pool import own_device
from tests.accelerator.test_losses import kernels
from tests.losses.cases import as_large, densely, random_distillation, random_recipe


def own_arguments(case, split):
    """Rank 0 takes all of the hard negatives that belong to no pair."""

    def share(name, value):
        if name == "guide":
            return tuple(map(share, ("queries", "documents", "negatives"), value))
        if name.startswith("shared") or not torch.is_tensor(value):
            return value
        is_loose = name.startswith("negative") and case.arguments["negatives"].ndim == 2
        return own_part(value, (len(value), 0) if is_loose else split)

    return on_device({name: share(name, value) for name, value in case.arguments.items()})


def check_recipes(seeds, most_waits):
    for seed in seeds:
        make = random_recipe if seed % 4 else random_distillation
        case = make(seed, [3.0, 30.0], widths=[7]).to(torch.float32)
        expected = densely(case.to(torch.float64)._replace(frozen=()))
        rows, first = sum(case.split), next(iter(case.arguments))
        split = (rows - 1, 1) if get_world_size() > seed % 3 + 1 else splits(rows)[-1]
        own = own_arguments(case, split)
        scale = torch.tensor(own.pop("logit_scale"), device=own_device(), requires_grad=True)
        leaves = own[first].requires_grad_(), scale

        def step(impl, case=case, own=own, leaves=leaves):
            with as_large(sum(case.split) % 2):
                value = getattr(losses, case.loss)(**own, logit_scale=leaves[1], impl=impl)
            value, stats = value if isinstance(value, tuple) else (value, {})
            return value, stats, *torch.autograd.grad(value, leaves)

        for impl in kernels():
            value, stats, for_rows, for_scale = step(impl)
            actual = {"loss": value, "logit_scale": for_scale, first: for_rows / get_world_size()}
            wanted = expected | {first: own_part(expected[first], split)}
            for name, each in (actual | stats).items():
                error = (each.detach().cpu() - wanted[name]).norm()
                assert error <= 1e-3 * expected[name].norm() + 1e-5, (seed, impl, name)
        if seed % 2:
            assert len(waits_in(lambda step=step: step("auto"))) <= most_waits, seed


@pytest.mark.parametrize(
    ("setup", "seeds", "most_waits"), [("side", range(16), 0), ("alone", range(16, 22), 2)]
)
def test_random_recipes_equal_the_dense_ones_and_do_not_wait(devices, setup, seeds, most_waits):
    devices.run(check_recipes, seeds, most_waits, setup=setup)


def test_random_recipes_on_mps(simulated):
    simulated.run(check_recipes, [3, 6, 9, 12], 0, setup="mps")


def accuracies_of_a_collapsed_model():
    rows = on_device(torch.randn(1, 4096).repeat(40, 1))
    with torch.autocast(rows.device.type, torch.bfloat16):
        results = [losses.clip_loss(rows, rows, 9.0, impl=x, return_stats=True) for x in kernels()]
    return {each.item() for _, stats in results for each in stats.values()}


def test_a_tie_is_a_miss_in_wide_half_precision_products(devices):
    assert devices.run(accuracies_of_a_collapsed_model, setup="single") == [{0}]


def clip_step(scale):
    a, b = on_device(torch.randn(2, 4, 8))
    loss = losses.clip_loss(a.requires_grad_(), b, on_device(torch.tensor(scale)))
    loss.backward()
    return loss


def check_late_errors():
    assert clip_step(-1.0).isnan()
    with pytest.raises(ValueError, match=r"an earlier clip_loss.*must be positive, but got -1"):
        clip_step(5.0)
    clip_step(1e8)
    with pytest.raises(ValueError, match=r"an earlier clip_loss.*must be at most 131072"):
        clip_step(5.0)
    assert clip_step(5.0).isfinite()
    if get_world_size() > 1:
        clip_step(5.0 + get_rank())
        with pytest.raises(GatherMismatchError, match="is 5 on rank 0 but 6 on rank 1"):
            clip_step(5.0)
        assert clip_step(5.0).isfinite()


def test_a_bad_scale_on_the_device_raises_in_the_next_call(devices):
    devices.run(check_late_errors)


def check_bad_numbers_by_row(rows):
    a = on_device(torch.randn(rows, 2)).requires_grad_()
    for name, bad in (("weights", -1), ("weights", math.inf), ("log_q", -math.inf)):
        numbers = on_device(torch.tensor([1.0] * (rows - 1) + [1 if get_rank() else bad]))
        loss = losses.info_nce_loss(a, a, 5.0, **{name: numbers})
        assert loss.isnan()
        assert torch.autograd.grad(loss, a)[0].isnan().all()
        assert global_mean(a, weights=numbers).isnan()
    assert not waits_in(lambda: global_mean(a, weights=numbers.exp()).backward())
    assert not waits_in(lambda: losses.clip_loss(a, a, 5.0, ids=["x"] * rows, weights=[1] * rows))


@pytest.mark.parametrize("rows", [3, 1400])
def test_bad_weights_on_the_device_give_nan_on_every_rank(devices, rows):
    devices.run(check_bad_numbers_by_row, rows)


def check_a_device_that_lags():
    a, scale = on_device((torch.randn(4, 8), torch.tensor(-1.0)))
    losses.clip_loss(a, a, 5.0)
    first = losses.clip_loss(a.requires_grad_(), a, scale)
    with mock.patch.object(torch.sim.Event, "query", return_value=False):
        with host_waits() as waits:
            (first + losses.clip_loss(a, a, 5.0)).backward()
        assert not waits
        with pytest.raises(ValueError, match="an earlier clip_loss"):
            losses.clip_loss(a, a, 5.0)


def test_losses_of_one_step_do_not_wait_for_each_other_but_the_next_step_does(simulated):
    simulated.run(check_a_device_that_lags, setup="single")
