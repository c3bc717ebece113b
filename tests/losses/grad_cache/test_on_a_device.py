"""chunked_forward on the simulated accelerator, which has a random generator of its own."""

import functools

import torch
import torch.nn.functional as F

from lightning_gather.losses import chunked_forward
from tests.accelerator.pool import own_device
from tests.checks import assert_close, error_of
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
    mask, waits = torch.ones(9, 9).tril().to(device), []
    for name in ("mask", "mask", "mask", None):
        with counting() as seen:
            output = chunked_forward(
                lambda mask: mask.sum(1) * weight, mask, chunk_size=2, chunk_mask=name
            )
            output.sum().backward()
        waits.append(len(seen.waits))
    return output.tolist(), waits


def test_only_a_mask_and_its_trials_wait_for_the_device(simulated):
    assert simulated.run(count_waits)[0] == (list(range(1, 10)), [2, 2, 1, 0])


def replay_with_a_generator_of_its_own():
    layer, generator = torch.nn.Linear(3, 3).to(own_device()), torch.Generator()
    batch = torch.ones(4, 3, device=own_device())

    def encode(chunk):
        noise = torch.randn(chunk.shape, generator=generator)
        return layer(chunk * noise.to(chunk.device, non_blocking=True))

    with counting() as seen:
        chunked_forward(encode, batch, chunk_size=2).sum().backward()
    error = error_of(chunked_forward, layer, batch, chunk_size=2)
    chunked_forward(layer, batch, chunk_size=2)
    return seen.waits, bool(layer.weight.grad.isnan().all()), str(error)


def test_a_replay_that_differs_gives_nan_at_once_and_an_error_in_the_next_call(simulated):
    waits, is_nan, message = simulated.run(replay_with_a_generator_of_its_own)[0]
    assert (waits, is_nan) == ([], True)
    assert "another output when a chunk ran again in an earlier backward pass" in message
