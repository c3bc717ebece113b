"""chunked_forward on the simulated accelerator, which has a random generator of its own."""

import functools

import torch
import torch.nn.functional as F

from lightning_gather.losses import chunked_forward
from tests.accelerator.pool import own_device
from tests.checks import assert_close
from tests.simulator import counting


def drop_out_on_the_device():
    """Neither the inputs nor any module show that the encoder uses the device."""
    device, batch = own_device(), torch.randn(12, 8)
    weight, results = torch.randn(8, 4).to(device).requires_grad_(), []

    def encode(chunk):
        return F.dropout(chunk.to(device) @ weight)

    for forward in (functools.partial(chunked_forward, encode, chunk_size=12), encode):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16):
            output = forward(batch)
        (gradient,) = torch.autograd.grad(output.float().sin().sum(), weight)
        results.append([x.detach().cpu() for x in (output, gradient, torch.rand(2, device=device))])
    return results


def test_the_devices_dropout_and_autocast_are_replayed(simulated):
    assert_close(*simulated.run(drop_out_on_the_device)[0])


def count_waits():
    device, weight = own_device(), torch.ones(1, device=own_device(), requires_grad=True)
    mask = torch.ones(9, 9).tril().to(device)
    with counting() as seen:
        output = chunked_forward(
            lambda mask: mask.sum(1) * weight, mask, chunk_size=2, chunk_mask="mask"
        )
        output.sum().backward()
    return output.tolist(), len(seen.waits)


def test_a_mask_on_the_device_costs_one_wait(simulated):
    assert simulated.run(count_waits)[0] == (list(range(1, 10)), 1)
