"""Values on 64 real ranks in threads, and costs on 1,024 fake ones."""

import concurrent.futures
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg, multi_threaded_pg

from lightning_gather import all_gather, gather
from lightning_gather._comm import _groups, _handshake, _headers, _pairwise
from lightning_gather.losses import clip_loss, info_nce_loss
from tests.checks import TensorMemory, assert_close, assert_same, own_rows, recorded_calls
from tests.ranks import GROUP_TIMEOUT

THREADS, FAKES = 64, 1024
SPLIT = [rank % 4 for rank in range(THREADS)]


def in_threads(backend, task, *args):
    """Run ``task`` on each of 64 ranks inside this process, which must have no group of its own."""
    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store = dist.HashStore()

    def serve(rank):
        dist.init_process_group(backend, None, GROUP_TIMEOUT, THREADS, rank, store)
        with torch.autograd.set_multithreading_enabled(False):
            result = task(*args)
        dist.barrier()
        dist.destroy_process_group()
        return result

    try:
        with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(serve, range(THREADS)))
    finally:
        torch._C._distributed_c10d._set_thread_isolation_mode(False)
        multi_threaded_pg._uninstall_threaded_pg()


def gather_and_score(a, b):
    own_a, own_b = (own_rows(side, SPLIT).clone().requires_grad_() for side in (a, b))
    names = [str(row) for row in range(len(a))]
    data = {"b": own_b, "names": own_rows(names, SPLIT)}
    every = all_gather(data)
    assert_same(every, {"b": b, "names": names})
    assert_same(gather(data, dst=5), every if dist.get_rank() == 5 else None)
    assert_close(torch.autograd.grad(every["b"].square().sum(), own_b)[0], 2 * THREADS * own_b)
    loss = clip_loss(own_a, own_b, 10.0)
    return loss.detach(), *torch.autograd.grad(loss, (own_a, own_b))


@pytest.mark.parametrize("backend", ["gloo", "threaded"])  # "threaded" gets NCCL's algorithms
def test_64_ranks_give_the_answer_of_one_process(ranks, backend):
    a, b = (torch.randn(sum(SPLIT), 24, dtype=torch.float64, requires_grad=True) for _ in "ab")
    logits = 10 * torch.nn.functional.normalize(a) @ torch.nn.functional.normalize(b).T
    expected = -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2
    (by_rank,) = ranks.run(
        in_threads, backend, gather_and_score, a.data, b.data, world=1, world_backend=None
    )
    losses, *gradients = zip(*by_rank, strict=True)
    assert_close(torch.stack(losses), expected.detach().expand(THREADS))
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, (a, b)), strict=True):
        assert_close(torch.cat(actual) / THREADS, wanted)


@pytest.fixture
def fake_world():
    """Rank 3 of 1,024. A fake gather hands back this rank's bytes, as if all ranks were alike."""
    dist.init_process_group("fake", rank=3, world_size=FAKES, store=fake_pg.FakeStore())
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"

    def echo(output, own, group):
        output.view(FAKES, -1).copy_(own)

    with mock.patch.object(dist, name, echo):
        yield
    dist.destroy_process_group()


def test_a_gather_on_1024_ranks(fake_world):
    own = torch.ones(16, 256, requires_grad=True)
    with recorded_calls() as calls, TensorMemory() as memory:
        result = all_gather(own)
    assert result.shape == (16 * FAKES, 256)
    assert [call.nbytes for call in calls] == [2**20, result.nbytes]
    assert memory.peak <= result.nbytes + 2**21
    with recorded_calls() as calls:
        result.sum().backward()
    assert [(call.split("_")[1], call.nbytes) for call in calls] == [
        ("gather", 2**20),
        ("scatter", result.nbytes),
    ]


def test_a_loss_on_1024_ranks(fake_world):
    a, b = (torch.randn(16, 256, requires_grad=True) for _ in "ab")
    side = FAKES * b.nbytes
    with recorded_calls() as calls, TensorMemory() as memory:
        clip_loss(a, b, torch.tensor(10.0, requires_grad=True)).backward()
    assert len(calls) <= 5
    assert sum(call.nbytes for call in calls) <= 2.1 * side
    assert memory.peak <= 3.2 * side


def test_a_loss_with_every_option_still_fits_its_header_on_1024_ranks(fake_world):
    a, ids = torch.randn(2, 8).bfloat16(), torch.arange(2)
    with mock.patch.object(_handshake, "exchange_blocks") as fetch_long_notes:
        info_nce_loss(a, a, 10.0, negatives=a, ids=ids, negative_ids=ids)
    fetch_long_notes.assert_not_called()


def test_the_gloo_header_takes_ten_steps_on_1024_ranks(fake_world):
    channel = _groups.get_context().header_channel
    with recorded_calls() as calls:
        _pairwise.gather_headers(channel, bytearray(_headers.header_bytes(FAKES)))
    assert calls == ["isend"] * int(math.log2(FAKES))
    assert sum(call.nbytes for call in calls) < 2**20
