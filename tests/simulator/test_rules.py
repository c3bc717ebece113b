"""Each of the simulator's rules bites. Otherwise a test that passes on it would show nothing."""

import copy
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.accelerator.pool import own_device
from tests.checks import assert_close
from tests.simulator import counting, with_traits


def check_devices():
    x = torch.arange(6.0).to(own_device())
    with pytest.raises(TypeError):
        x.numpy()
    for mixed in (x.add, lambda host: torch.cat([x, host]), lambda host: host[x.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mixed(torch.ones(6))
    with pytest.raises(NotImplementedError):
        x.long()[None] @ x.long()[:, None]
    assert (x * torch.tensor(2.0)).tolist() == [0, 2, 4, 6, 8, 10]
    assert torch.empty_like(x).isnan().all()
    x.view(2, 3)[1].zero_()
    assert pickle.loads(pickle.dumps(copy.deepcopy(x))).tolist() == [0, 1, 2, 0, 0, 0]


def check_waits():
    x = torch.arange(6.0, device=own_device())
    waiting = [x[0].item, x.tolist, x.cpu, x.unique, x.nonzero, torch.accelerator.synchronize]
    waiting += [lambda: x[x > 2], lambda: x[[0, 1]], lambda: x.new_tensor([1.0])]
    waiting += [lambda: torch.empty(6).copy_(x, non_blocking=True)]  # which is not pinned
    for index, call in enumerate(waiting):
        with counting() as seen:
            call()
        assert len(seen.waits) == 1, (index, seen.waits)
    with counting() as seen:
        x.view(2, 3).T[1:].exp().sum()
        torch.ones(2).to(own_device(), non_blocking=True)
    assert not seen.waits
    assert [(each.what, each.nbytes) for each in seen.launches] == [
        ("exp", 32),
        ("sum", 20),
        ("to device", 8),
    ]


def check_late_copies():
    x = torch.ones(2, device=own_device())
    for finish in (torch.accelerator.synchronize, x[0].item, torch.Event().query):
        pinned = torch.empty(2, pin_memory=True).copy_(x, non_blocking=True)
        hosts = torch.stack([pinned, made := x.to("cpu", non_blocking=True)])
        assert hosts.isnan().all()
        finish()
        assert pinned.tolist() == made.tolist() == [1, 1]


def check_randomness():
    of_cpu, of_device = torch.get_rng_state(), torch.sim.get_rng_state()
    drawn = torch.rand(4, device=own_device())
    assert torch.equal(torch.get_rng_state(), of_cpu)
    assert not torch.equal(torch.rand_like(drawn), drawn)
    torch.sim.set_rng_state(of_device)
    assert torch.equal(torch.rand_like(drawn), drawn)


def check_autograd_thread():
    x, threads = torch.ones(2, device=own_device(), requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads != [threading.get_ident()]


def check_half_precision():
    x = torch.full((2, 2), 257.0, device=own_device())
    with torch.autocast(x.device.type, torch.bfloat16):
        product = x @ x
        assert (product.dtype, F.normalize(product).dtype) == (torch.bfloat16, torch.float32)
    half, total = x.half(), torch.ones_like(x)
    assert torch.mm(half, half, out_dtype=torch.float32)[0, 0] == 2 * 257**2
    torch.addmm(total, half, half, out_dtype=torch.float32, alpha=2, out=total)
    assert total[0, 0] == 1 + 4 * 257**2


def check_skipped_work():
    with with_traits(most_bytes=2**10), counting() as seen:
        x = torch.empty(2**14, 8, device=own_device())
        assert (x @ x.T).exp_().sum(0).shape == (2**14,)
    assert [each.nbytes // 2**30 for each in seen.launches] == [1, 2, 1]


@pytest.mark.parametrize(
    "check",
    [
        check_devices,
        check_waits,
        check_late_copies,
        check_randomness,
        check_autograd_thread,
        check_half_precision,
        check_skipped_work,
    ],
    ids=lambda check: check.__name__.removeprefix("check_"),
)
def test_it_acts_as_cuda_does(simulated, check):
    simulated.run(check, setup="single")


def check_mps():
    x = torch.full((2, 2), 200.0, device=own_device())
    with pytest.raises(TypeError, match="float64"):
        x.double()
    with pytest.raises(NotImplementedError):
        torch.mm(x.half(), x.half(), out_dtype=torch.float32)
    assert torch.logaddexp2(x, x).isinf().all()


def test_it_can_lack_what_mps_lacks(simulated):
    simulated.run(check_mps, setup="mps")


def check_backend():
    rank, x = dist.get_rank(), torch.arange(6.0, device=own_device())
    refused = {
        "backend type": lambda: dist.all_reduce(torch.ones(1)),
        "contiguous": lambda: dist.all_reduce(x[::2]),
        "data type": lambda: dist.all_reduce(x.short()),
        "would hang": lambda: dist.all_reduce(x[: rank + 1]),
        "would hang.*broadcast": lambda: dist.broadcast(x, 0) if rank else dist.all_reduce(x),
        "would hang.*all_to_all": lambda: dist.all_to_all_single(x.clone(), x, [2, 4], [3, 3]),
    }
    for message, call in refused.items():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
    with counting() as seen:
        dist.all_reduce(x)
        dist.all_to_all_single(x.clone(), x)
        dist.gather(x, None if rank else [x.clone(), x.clone()])
        x += rank
        message = dist.P2POp(dist.isend if rank else dist.irecv, x, 1 - rank)
        dist.batch_isend_irecv([message])[0].wait()
    assert_close(x.cpu(), 2 * torch.arange(6.0) + 1)
    assert [each.peers for each in seen.collectives] == [(), *[(1 - rank,)] * 3]
    assert not seen.waits


@pytest.mark.parametrize("setup", ["alone", "bound", "side"])
def test_its_backend_has_nccls_rules(simulated, setup):
    simulated.run(check_backend, setup=setup)
