import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherMismatchError, Rows, TensorBucket, all_gather, compat, gather
from tests.accelerator.checks import assert_near, on_device, own_part, splits, waits_in
from tests.accelerator.pool import own_device
from tests.checks import error_of
from tests.simulator import counting


def test_there_are_two_ranks(devices):
    if devices.fall_back:
        pytest.xfail(devices.fall_back)
    assert devices.run(compat.get_world_size) == [2, 2]


def check_nested_data():
    size, trained = compat.get_world_size(), ("wide", "half", "complex", "host")
    for rows, width in ((12, 3), (1200, 700)):  # in the header; padded, or skewed for broadcasts
        of_device = {
            "wide": torch.randn(rows, width),
            "half": torch.randn(rows, 3).bfloat16(),
            "short": torch.arange(rows, dtype=torch.int16),
            "mask": torch.rand(rows) > 0.5,
            "complex": torch.randn(rows, dtype=torch.complex64),
        }
        of_host = {"host": torch.randn(rows, 2), "array": np.arange(rows)}
        whole = on_device(of_device) | of_host | {"names": np.arange(rows).astype(str)}
        for split in splits(rows):
            data = {key: own_part(column, split) for key, column in whole.items()}
            data |= {key: data[key].detach().requires_grad_() for key in trained}
            everywhere = all_gather(data), all_gather(data, chunk_bytes=2**21)
            on_one = gather(data), gather(data, dst=size - 1, chunk_bytes=2**21)
            for result in filter(None, everywhere + on_one):
                assert (result["wide"].device, result["host"].is_cpu) == (own_device(), True)
                assert_near(result, whole, 0)
            for result in everywhere:
                sum(result[key].real.sum().to(own_device()) for key in trained).backward()
            assert all((data[key].grad == 2 * size).all() for key in trained)
            assert_near(all_gather(data["wide"].T, dim=1), whole["wide"].T, 0)
            assert_near(torch.cat(all_gather(data["wide"], concat=False)), whole["wide"], 0)


def check_other_gathers():
    rank, size = compat.get_rank(), compat.get_world_size()
    x = torch.ones(4, device=own_device(), requires_grad=True)
    result = all_gather({"x": x, "host": torch.ones(2), "rank": rank}, equal_sizes=True)
    result["x"].sum().backward()
    assert (x.grad.tolist(), result["rank"].tolist()) == ([size] * 4, list(range(size)))
    (first,) = torch.autograd.grad(all_gather(x).pow(3).sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [6 * size] * 4
    bucket, targets = TensorBucket(8), [x.new_zeros(size, 4), torch.zeros(size, 4)]
    for target in targets:
        bucket.add_to_bucket(x, write_back_tensor=target)
    bucket.all_gather()
    assert all(target.all() for target in targets)
    ragged = all_gather(Rows([x.new_ones(rank + 1, rank + 2)]))
    assert [each.device for each in ragged] == [own_device()] * size
    compat.barrier()
    if size > 1:
        for nothing in (None, torch.empty(0), torch.empty(0, requires_grad=True), []):
            result = all_gather(x if rank else nothing)
            assert result.device == own_device(), nothing
            result.sum().backward()
        for unlike in (x.new_ones(1, 1 + rank), x if rank else x.cpu()):
            assert isinstance(error_of(all_gather, unlike), GatherMismatchError)


@pytest.mark.parametrize("setup", ["side", "alone", "bound", "both", "gloo", "single"])
def test_every_rank_gets_all_rows_on_its_own_device(devices, setup):
    devices.run(check_nested_data, setup=setup)
    devices.run(check_other_gathers, setup=setup)


def check_compiled_gather():
    x = torch.ones(4, device=own_device(), requires_grad=True)
    step = torch.compile(all_gather, fullgraph=True, backend="aot_eager")
    step(x, equal_sizes=True).sum().backward()
    assert x.grad.tolist() == [compat.get_world_size()] * 4


def test_a_compiled_gather(devices):
    devices.run(check_compiled_gather, setup="alone")


def check_backward_on_two_devices():
    """Autograd runs a CPU's nodes on the caller's thread, and a device's on another thread."""
    size = compat.get_world_size()
    for equal_sizes in (False, True) * 15:
        host, device = (torch.ones(4, device=d, requires_grad=True) for d in ("cpu", own_device()))
        gathered = [all_gather(x, equal_sizes=equal_sizes) for x in (host, device)]
        (gathered[0].sum() + 100 * gathered[1].sum()).backward()
        assert (host.grad[0].item(), device.grad[0].item()) == (size, 100 * size), equal_sizes


@pytest.mark.parametrize("setup", ["side", "alone", "gloo"])
def test_one_backward_pass_through_a_cpu_gather_and_a_device_gather(devices, setup):
    devices.run(check_backward_on_two_devices, setup=setup)


def count_waits(leaves):
    """Of gathers that fit the header and that do not, of device data alone and of mixed data."""
    counts = {}
    for rows in (1 + dist.get_rank(), 3000 + dist.get_rank()):
        of_device = [torch.ones(rows, device=own_device()).requires_grad_() for _ in range(leaves)]
        mixed = [*of_device, *(torch.ones(rows) for _ in range(leaves))]
        steps = {
            "device": lambda data=of_device: all_gather(data),
            "backward": lambda data=of_device: torch.cat(all_gather(data)).sum().backward(),
            "mixed": lambda data=mixed: all_gather(data),
            "to one": lambda data=mixed: gather(data),
        }
        counts |= {(name, rows > 100): waits_in(step) for name, step in steps.items()}
    return counts


def test_beside_a_gloo_group_a_gather_never_waits(devices):
    for counts in devices.run(count_waits, 3):
        assert not any(counts.values()), counts


def test_with_nccl_alone_the_waits_grow_with_neither_ranks_nor_leaves(devices):
    few = devices.run(count_waits, 2, setup="alone")[0]
    for many in devices.run(count_waits, 6, setup="alone", world=3):
        assert all(len(many[key]) <= len(few[key]) <= 4 for key in few), (few, many)


def launches_of_an_equal_gather():
    x = torch.ones(1024, 64, device=own_device())
    with counting() as seen:
        all_gather(x, equal_sizes=True)
    return seen.launches


@pytest.mark.parametrize("setup", ["side", "alone", "bound", "both"])
def test_one_tensor_of_equal_sizes_lands_in_place(simulated, setup):
    assert simulated.run(launches_of_an_equal_gather, setup=setup) == [[], []]


def peers_of_a_gather_to_rank_1():
    x = torch.ones(3000 + dist.get_rank(), device=own_device())
    with counting() as seen:
        gather(x, dst=1)
    return {peer for record in seen.collectives for peer in record.peers}


def test_a_gather_connects_ranks_to_dst_only(simulated):
    assert simulated.run(peers_of_a_gather_to_rank_1, setup="alone", world=3) == [{1}, {0, 2}, {1}]
