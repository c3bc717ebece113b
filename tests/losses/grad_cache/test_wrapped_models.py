"""Encoders that DDP wraps, in a plain loop, under Fabric and under accelerate."""

import contextlib
import copy
import os
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from lightning_gather.losses import chunked_forward, clip_loss
from tests.checks import assert_close, error_of, own_rows, the_same_error
from tests.losses.dense import dense_clip_loss
from tests.losses.grad_cache.test_finding_modules import hidden
from tests.trainers import LiveRanks

SPLITS = [(7, 4, 1), (9, 0, 3), (4, 4, 4), (0, 11, 1), (1, 1, 10), (2, 5, 5)]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4)) for _ in range(2)
        )
        self.register_buffer("gain", torch.ones(()))  # which DDP broadcasts in a forward pass

    def forward(self, rows, side):
        return self.encode(rows, side)

    def encode(self, rows, side):
        return {"embedding": self.towers[side](rows * self.gain)}


def train(model, batches, embed, loss, no_sync=contextlib.nullcontext, backward=None, every=2):
    """Each batch makes two calls, and each step adds up the gradients of ``every`` batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index, batch in enumerate(batches, 1):
        with no_sync() if index % every else contextlib.nullcontext():
            value = loss(*(embed(batch[:, side], side) for side in (0, 1)), 5.0)
            (backward or torch.Tensor.backward)(value)
        if not index % every:
            optimizer.step()
            optimizer.zero_grad()
    return [parameter.detach() for parameter in model.parameters()]


def train_on_ranks(wrapper, batches, encoder, every=2, no_sync=None, backward=None, **options):
    averaged = []

    def count(group, bucket):
        averaged.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    def embed(rows, side):
        return chunked_forward(
            encoder, rows, side, chunk_size=3 - side, chunk_output="embedding", **options
        )

    wrapper.register_comm_hook(None, count)
    own = map(own_rows, batches, SPLITS)
    return train(
        wrapper, own, embed, clip_loss, no_sync or wrapper.no_sync, backward, every
    ), averaged


def in_a_plain_loop(model, batches, way):
    wrapper = DDP(model)
    encoder, options = {
        "wrapper": lambda: (wrapper, {}),
        "function": lambda: (lambda *args: wrapper(*args), {}),
        "hidden": lambda: (hidden(wrapper), {}),
        "named": lambda: (model.encode, {"chunk_modules": wrapper}),
        "compiled": lambda: (torch.compile(wrapper, backend="eager"), {}),
    }[way]()
    return train_on_ranks(wrapper, batches, encoder, **options)


def with_options(model, batches, options):
    if "find_unused_parameters" in options:
        model.pooler = nn.Linear(1, 1).double()
    wrapper, every = DDP(model, **options), 1 if "static_graph" in options else 2
    parameters, averaged = train_on_ranks(wrapper, batches, wrapper, every)
    unused = 2 * hasattr(model, "pooler")
    return parameters[: len(parameters) - unused], [size - unused for size in averaged]


def under_fabric(model, batches, method):
    options = {"strategy": "ddp", "devices": 3, "plugins": LiveRanks(), "precision": "64-true"}
    fabric = L.Fabric(accelerator="cpu", **options)
    fabric.launch()
    model = fabric.setup(model)
    model.mark_forward_method("encode")
    wrapper = next(module for module in model.modules() if isinstance(module, DDP))
    encoder = model.encode if method else model
    return train_on_ranks(
        wrapper, batches, encoder, 2, lambda: fabric.no_backward_sync(model), fabric.backward
    )


@contextlib.contextmanager
def as_launched_by_accelerate():
    """It adopts the pool's process group, and keeps its state in classes."""
    from accelerate.state import AcceleratorState, GradientState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with (
        mock.patch.dict(os.environ, variables, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"),
        mock.patch("accelerate.utils.other.is_deepspeed_available", bool),  # which loads slowly
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def under_accelerate(model, batches, _):
    import accelerate

    with as_launched_by_accelerate():
        accelerator = accelerate.Accelerator(cpu=True)
        model = accelerator.prepare(model)
        return train_on_ranks(
            model, batches, model, 2, lambda: accelerator.no_sync(model), accelerator.backward
        )


@pytest.mark.parametrize(
    ("run", "setting"),
    [
        *((in_a_plain_loop, x) for x in ("wrapper", "function", "hidden", "named", "compiled")),
        (with_options, {"find_unused_parameters": True}),
        (with_options, {"static_graph": True, "gradient_as_bucket_view": True}),
        (under_fabric, False),
        (under_fabric, True),
        (under_accelerate, None),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_it_averages_once_a_step_and_gives_one_process(ranks, run, setting):
    model, batches = Towers().double(), torch.randn(6, 12, 2, 6, dtype=torch.float64)
    every = 1 if "static_graph" in str(setting) else 2  # DDP refuses no_sync in its first pass
    dense = copy.deepcopy(model)
    expected = train(
        dense, batches, lambda *x: dense(*x)["embedding"], dense_clip_loss, every=every
    )
    tolerance = 1e-6 if run is under_fabric else 1e-9  # its outputs are float32
    averaged = [sum(map(torch.numel, expected))] * (len(batches) // every)
    assert_close(ranks.run(run, model, batches, setting), [(expected, averaged)] * 3, tolerance)


def use_the_inner_module():
    wrapper, batch = DDP(nn.Linear(2, 2)), torch.randn(2 + dist.get_rank(), 2)
    inner = wrapper.module

    def loss():
        return chunked_forward(inner, batch, chunk_size=2).sum()

    errors = [error_of(loss().backward)]
    with wrapper.no_sync():
        loss().backward()
    if dist.get_rank() == 0:  # neither needs the other ranks
        torch.autograd.grad(loss(), inner.weight)
        with torch.no_grad():
            chunked_forward(inner, batch, chunk_size=2, chunk_modules=wrapper)
    inner.zero_grad()
    (loss() + wrapper(batch).sum()).backward()
    gradient = inner.bias.grad.tolist()
    errors.append(error_of(loss().backward))
    vars(wrapper)["cycle"], wrapper = wrapper, None  # garbage, as after a Trainer's fit
    loss().backward()
    return errors, gradient


def test_gradients_that_miss_the_wrapper_are_an_error(ranks):
    errors, gradients = zip(*ranks.run(use_the_inner_module), strict=True)
    message = the_same_error([error for own in errors for error in own], RuntimeError)
    assert "were not averaged" in message
    assert gradients == ([6, 6],) * 3


def differ_on_one_rank():
    wrapper, batch = DDP(nn.Linear(2, 2)), torch.ones(3, 2)
    is_faulty = dist.get_rank() == 1
    loss = chunked_forward(lambda x: wrapper(x.mul_(1 + is_faulty)), batch, chunk_size=2).sum()
    with (
        pytest.raises(RuntimeError, match="another out") if is_faulty else contextlib.nullcontext()
    ):
        loss.backward()
    is_nan = bool(wrapper.module.weight.grad.isnan().all())
    with torch.no_grad():
        assert_close(
            chunked_forward(wrapper, batch, chunk_size=1 + is_faulty), wrapper(batch), 1e-6
        )
    return is_nan


def test_a_replay_that_differs_on_one_rank_leaves_none_waiting(ranks):
    assert ranks.run(differ_on_one_rank) == [True] * 3
