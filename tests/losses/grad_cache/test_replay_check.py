"""A replay that differs from the first pass is an error, whatever the cause."""

import itertools
import random

import pytest
import torch
from torch import nn

from lightning_gather.losses import chunked_forward
from tests.checks import assert_close


def own_generator(layer):
    generator = torch.Generator().manual_seed(0)
    return lambda x: layer(x * (torch.rand(x.shape, generator=generator) > 0.1))


def input_changed_in_place(layer):
    return lambda x: layer(x.mul_(2))


def write_through_data(layer):
    layer.register_buffer("gain", torch.ones(()))
    return lambda x: layer(x * layer.gain.data.add_(1).clone())


def other_shapes(layer):
    draw = random.Random(0)
    return lambda x: layer(x[:, None].repeat(1, draw.randint(1, 99), 1)).mean(1)


def change_after_the_last_saved_tensor(layer):
    calls = itertools.count()
    return lambda x: layer(x) + next(calls)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        own_generator,
        input_changed_in_place,
        write_through_data,
        other_shapes,
        change_after_the_last_saved_tensor,
    ],
)
def test_it_raises_and_leaves_no_usable_gradient(make, is_mixed):
    layer = nn.Linear(16, 1024)
    with torch.autocast("cpu", torch.bfloat16, is_mixed):
        output = chunked_forward(make(layer), torch.randn(100, 16), chunk_size=64)
    with pytest.raises(RuntimeError, match="another output when a chunk ran again in this"):
        output.float().sum().backward()
    assert layer.weight.grad is None or layer.weight.grad.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_kernels_that_add_up_in_any_order_pass(dtype):
    """The encoder turns on autocast itself and returns float32, as under Fabric and accelerate."""
    is_mixed, draw = dtype.itemsize == 2, torch.Generator().manual_seed(0)
    layers = nn.Sequential(*(x for _ in range(8) for x in (nn.Linear(32, 32), nn.LayerNorm(32))))
    layers, batch = layers.to(torch.float32 if is_mixed else dtype), torch.randn(16, 32, 200)

    def encode(x):
        with torch.autocast("cpu", dtype if is_mixed else torch.bfloat16, is_mixed):
            terms = x[..., torch.randperm(200, generator=draw)].to(dtype).split(50, -1)
            return layers(sum(term.sum(-1) for term in terms).to(layers[0].weight)).float()

    assert not torch.equal(encode(batch), encode(batch)) or dtype is torch.float64
    chunked_forward(encode, batch, chunk_size=8).sum().backward()
    assert layers[0].weight.grad.isfinite().all()


def test_what_repeats_passes_with_infinities_changed_outputs_and_second_derivatives():
    weight, results = torch.randn(3, dtype=torch.float64, requires_grad=True), []

    def encode(x):
        return (x.clamp(max=1) * weight).sin() + x.new_tensor([0, torch.inf, torch.nan])

    batch = torch.randn(5, 3, dtype=torch.float64)
    for output in (chunked_forward(encode, batch, chunk_size=2), encode(batch)):
        (first,) = torch.autograd.grad(output.mul_(2).sum(), weight, create_graph=True)
        results.append((first, torch.autograd.grad(first.square().sum(), weight)))
    assert_close(*results)
