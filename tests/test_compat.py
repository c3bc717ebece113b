import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherMismatchError, compat
from tests.checks import algorithms_of, assert_same, error_of, recorded_calls, the_same_error

ARRAYS = [np.arange(30_000).reshape(10, 3000) + 2**60, np.empty((0, 2), "int64"), np.arange(4)]
TENSORS = [torch.arange(6.0).view(3, 2), torch.empty(0, 2), torch.ones(1, 2)]


def check_gathers():
    rank, size = compat.get_rank(), compat.get_world_size()
    arrays, tensors = ARRAYS[:size], TENSORS[:size]
    assert_same(compat.gather_tensors(arrays[rank]), arrays)
    assert_same(compat.gather_tensors_batch(arrays[rank], part_size=3), arrays)
    on_last = compat.gather_tensors_batch(input_array=arrays[rank], ret_rank=size - 1)
    assert_same(on_last, arrays if rank == size - 1 else None)

    own = tensors[rank].clone().requires_grad_()
    for detached in (compat.dist_gather_nograd, compat.varsize_gather_nograd, compat.all_gather_op):
        assert_same(detached(own), torch.cat(tensors))
        assert not detached(own).requires_grad
    compat.dist_gather(own).sum().backward()
    assert_same(own.grad, torch.full_like(own, size))

    inputs = [torch.tensor([rank, device]) for device in range(2)]
    outputs = [[torch.zeros(2, dtype=torch.int64) for _ in range(2 * size)] for _ in inputs]
    assert compat.all_gather_multigpu(outputs[:1], inputs) is None
    assert compat.all_gather_multigpu(outputs[1:], inputs, async_op=True).wait()
    expected = [torch.tensor([peer, device]) for peer in range(size) for device in range(2)]
    assert_same(outputs, [expected] * 2)
    compat.barrier()
    return rank, size, compat.is_main(), compat.get_dist_device()


def test_on_three_ranks(ranks):
    cpu = torch.device("cpu")
    assert ranks.run(check_gathers) == [(rank, 3, rank == 0, cpu) for rank in range(3)]


def test_with_no_process_group(capsys):
    assert check_gathers() == (0, 1, True, None)
    assert compat.evenly_divisible_all_gather(TENSORS[0], concat=False) is TENSORS[0]
    assert capsys.readouterr().out == ""
    compat.all_gather_op(TENSORS[0], verbose=True)
    assert "no process group" in capsys.readouterr().out


def check_evenly_divisible():
    scalars = [torch.tensor(float(rank)) for rank in range(3)]
    for parts, joined in ((TENSORS, torch.cat(TENSORS)), (scalars, torch.stack(scalars))):
        own = parts[dist.get_rank()]
        assert_same(compat.evenly_divisible_all_gather(own), joined)
        assert_same(compat.evenly_divisible_all_gather(own, concat=False), parts)


def test_evenly_divisible_all_gather(ranks):
    ranks.run(check_evenly_divisible)


def exchanges_in_parts():
    with algorithms_of("nccl"), recorded_calls() as calls:
        compat.gather_tensors_batch(np.zeros((10 - dist.get_rank(), 3000)), part_size=3)
    return len(calls)


def test_part_size_counts_rows(ranks):
    assert ranks.run(exchanges_in_parts) == [2 + 4] * 3


def fail_on_last(case):
    is_last = dist.get_rank() == 2
    one = torch.ones(1)
    calls = {
        "part_size": lambda: compat.gather_tensors_batch(ARRAYS[2], part_size=2 - 2 * is_last),
        "ret_rank": lambda: compat.gather_tensors_batch(ARRAYS[2], ret_rank=3 * is_last),
        "data": lambda: compat.evenly_divisible_all_gather([1] if is_last else one),
        "input_tensor_list": lambda: compat.all_gather_multigpu([], one if is_last else [one]),
        "output_tensor_lists": lambda: compat.all_gather_multigpu(None if is_last else [], [one]),
        "output_tensor_lists[0]": lambda: compat.all_gather_multigpu(
            [[one] * (3 - is_last)], [one]
        ),
    }
    return error_of(calls[case])


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        *(
            (case, ValueError)
            for case in ("part_size", "ret_rank", "data", "output_tensor_lists[0]")
        ),
        *((case, TypeError) for case in ("input_tensor_list", "output_tensor_lists")),
    ],
)
def test_a_bad_argument_on_one_rank_raises_on_all(ranks, case, kind):
    assert f"rank 2: {case} must be" in the_same_error(ranks.run(fail_on_last, case), kind)


def check_compiled():
    @torch.compile(backend="eager")
    def step(x):
        compat.barrier()
        x = compat.all_gather_op(x.to(compat.get_dist_device()), verbose=True)
        return (
            torch.cat(compat.GatherLayer.apply(x[compat.get_rank()][None]))
            * compat.get_world_size()
        )

    return step(torch.tensor([dist.get_rank()])).tolist()


def test_inside_compiled_code(ranks):
    assert ranks.run(check_compiled) == [[0, 3, 6]] * 3


def barrier_beside_a_gather():
    return error_of(compat.barrier if dist.get_rank() else lambda: compat.dist_gather(TENSORS[0]))


def test_a_barrier_beside_a_gather_names_both(ranks):
    message = the_same_error(ranks.run(barrier_beside_a_gather), GatherMismatchError)
    assert "all_gather on rank 0 but barrier on ranks 1-2" in message
