import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gather.losses import chunked_forward
from tests.accelerator.checks import assert_near
from tests.accelerator.pool import own_device


def a_module():
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4)
    model = nn.Sequential(*layers).to(own_device())
    return model, torch.randn(12, 8).to(own_device()), model[0].weight


def cpu_inputs_to_a_module():
    model, x, weight = a_module()
    return lambda rows: model(rows.to(own_device())), x.cpu(), weight


def cpu_inputs_to_a_function():
    """Nothing but the encoder's own work shows which device's generator it draws from."""
    weight = torch.randn(8, 4).to(own_device()).requires_grad_()
    return lambda rows: F.dropout(rows.to(own_device()) @ weight), torch.randn(12, 8), weight


def check_replay(make):
    encoder, x, weight = make()
    forwards = (
        lambda: torch.cat([encoder(part) for part in x.split(4)]),
        lambda: chunked_forward(encoder, x, chunk_size=4),
    )
    for is_mixed in (False, True):
        results = []
        for forward in forwards:
            torch.manual_seed(1)
            with torch.autocast(own_device().type, torch.bfloat16, is_mixed, cache_enabled=False):
                output = forward()
            (gradient,) = torch.autograd.grad(output.float().square().sum(), weight)
            results.append((output, gradient, torch.rand_like(weight)))
        assert_near(*results)


@pytest.mark.parametrize("make", [a_module, cpu_inputs_to_a_module, cpu_inputs_to_a_function])
def test_the_replay_repeats_dropout_and_autocast(devices, make):
    devices.run(check_replay, make, setup="single")
