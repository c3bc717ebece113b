import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherMismatchError, all_gather, gather
from lightning_gather._tree import tree_concat
from tests.checks import algorithms_of, assert_close, assert_same, error_of, the_same_error


def padded_concat(parts, dim, value):
    parts = [part for part in parts if part.shape[dim]]
    largest = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]

    def pad(part):
        gaps = [0 if at == dim else size - part.shape[at] for at, size in enumerate(largest)]
        return torch.nn.functional.pad(
            part, [n for gap in gaps[::-1] for n in (0, gap)], value=value
        )

    return torch.cat([pad(part) for part in parts], dim)


def pad_random_data(backend):
    for seed in range(40):
        draw, _ = random.Random(seed), torch.manual_seed(seed)
        ndim, scale = draw.choice([(2, 1), (3, 1), (2, 60)])
        dim, chunk_bytes = draw.randrange(ndim), draw.choice([None, 200 * scale**2])
        shapes = [[scale * draw.randint(rank == 0, 4) for _ in range(ndim)] for rank in range(3)]
        parts = [torch.randn(shape).double().requires_grad_() for shape in shapes]
        own, expected = parts[dist.get_rank()], padded_concat(parts, dim, -7)
        data = {"x": own, "ids": own.detach().to(torch.int16), "array": own.detach().numpy()}
        options = {"dim": dim, "pad_value": -7, "chunk_bytes": chunk_bytes}
        with algorithms_of(backend):
            result, on_one = all_gather(data, **options), gather(data, dst=1, **options)
            weights = torch.randn_like(expected)
            (gradient,) = torch.autograd.grad(result["x"], own, weights)
        whole = {"x": expected, "ids": expected.to(torch.int16), "array": expected.detach().numpy()}
        assert_same(result, whole)
        assert_same(on_one, whole if dist.get_rank() == 1 else None)
        (wanted,) = torch.autograd.grad(expected, own, weights, materialize_grads=True)
        assert_close(gradient, 3 * wanted)
        if dim == 0:
            assert_same(tree_concat(parts, call="", root="", noun="", pad_value=-7), expected)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_padding_of_random_shapes(ranks, backend):
    ranks.run(pad_random_data, backend)


BAD_CALLS = {
    "range": (lambda r: torch.ones(1, 1 + r, dtype=torch.uint8), -1, "cannot hold pad_value=-1"),
    "fraction": (lambda r: np.ones((1, 1 + r), int), 0.5, "cannot hold pad_value=0.5"),
    "overflow": (lambda r: torch.ones(1, 1 + r).half(), -1e9, "float16 cannot hold"),
    "ndim": (lambda r: torch.ones([1] * (1 + r)), 0, "adds no dimension"),
    "strings": (lambda r: np.full((1, 1 + r), "a"), 0, "pads only numbers"),
    "type": (lambda r: torch.ones(1), "0", "pad_value must be a number"),
    "none": (lambda r: torch.ones(1, 1 + r), None, "pass pad_value"),
}


def bad_call(name):
    make, pad_value, _ = BAD_CALLS[name]
    return error_of(all_gather, make(dist.get_rank()), pad_value=pad_value)


@pytest.mark.parametrize("name", BAD_CALLS)
def test_what_cannot_be_padded(ranks, name):
    kinds = GatherMismatchError, ValueError, TypeError
    assert BAD_CALLS[name][2] in the_same_error(ranks.run(bad_call, name), kinds)
