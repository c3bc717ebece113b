"""What the algorithms cost: the calls that they make and the memory that they stage."""

import contextlib
import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import all_gather, gather
from lightning_gather._comm import _groups
from tests.checks import TensorMemory, algorithms_of, assert_close, recorded_calls

MIB = 2**20


def own_block(mebibytes, layout="plain"):
    rows = int(mebibytes[dist.get_rank()] * 256)
    block = torch.full((rows, 1024), float(dist.get_rank()))
    return block if layout == "plain" else block.T.contiguous().T


def staged_mebibytes(mebibytes, backend, layout="plain", function=all_gather, **options):
    """The peak beyond the result."""
    own = own_block(mebibytes, layout)
    own = own.T if options.get("dim") else own
    with algorithms_of(backend), TensorMemory() as memory:
        result = function(own, **options)
    if result is None:
        return memory.peak / MIB
    assert result.sum() == sum(rank * size for rank, size in enumerate(mebibytes)) * MIB / 4
    return (memory.peak - result.nbytes) / MIB


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("options", [{}, {"dim": 1}, {"function": gather}], ids=["0", "1", "dst"])
def test_chunks_bound_the_staging_memory(ranks, backend, options):
    staged = ranks.run(staged_mebibytes, (16, 0, 3), backend, "strided", chunk_bytes=MIB, **options)
    assert max(staged) <= 8  # of 19: a chunk, and one that each of gloo's threads has yet to free


def staged_in_backward(mebibytes, backend, **options):
    """The peak beyond the input's gradient."""
    own = own_block(mebibytes).requires_grad_()
    with algorithms_of(backend):
        result = all_gather(own, **options)
        gradient = torch.ones_like(result)
        with TensorMemory() as memory:
            result.backward(gradient)
    assert (own.grad == 3).all()
    return (memory.peak - own.nbytes) / MIB


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("equal_sizes", [False, True])
def test_chunks_bound_the_backward_pass_too(ranks, backend, equal_sizes):
    mebibytes = (4, 4, 4) if equal_sizes else (8, 0, 3)
    options = {"chunk_bytes": MIB, "equal_sizes": equal_sizes}
    assert max(ranks.run(staged_in_backward, mebibytes, backend, **options)) <= 3


def test_nccl_sums_a_contiguous_gradient_without_a_copy(ranks):
    assert max(ranks.run(staged_in_backward, (2, 2, 2), "nccl")) < 2.1


@pytest.mark.filterwarnings("error")
def test_a_read_only_array_is_not_copied_first():
    own = np.broadcast_to(np.arange(1024.0), (512, 1024))
    tracemalloc.start()
    try:
        result = all_gather(own)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result == own).all()
    assert peak < 1.5 * own.nbytes


def test_gloo_pads_nothing_and_stages_nothing(ranks):
    assert max(ranks.run(staged_mebibytes, (8, 0.5, 3), "gloo")) < 0.1


def test_nccl_gathers_equal_ranks_straight_into_the_result(ranks):
    assert max(ranks.run(staged_mebibytes, (2, 2, 2), "nccl")) < 0.1


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_gather_takes_no_memory_but_the_result_on_dst(ranks, backend):
    assert max(ranks.run(staged_mebibytes, (4, 1, 2), backend, function=gather)) < 0.1


def is_freed_at_once():
    own = own_block((1, 0, 1)).requires_grad_()
    gc.disable()
    try:
        result = all_gather({"own": [own, 1]})["own"][0]
        references = weakref.ref(own), weakref.ref(result)
        del own, result
        return [reference() is None for reference in references]
    finally:
        gc.enable()


def test_no_reference_cycle_holds_the_input_or_the_result(ranks):
    assert ranks.run(is_freed_at_once) == [[True, True]] * 3


def chunked_on_one_rank():
    with algorithms_of("nccl"), recorded_calls() as calls:
        all_gather(own_block((1, 0, 0.5)), chunk_bytes=[None, 3 * MIB // 4, MIB][dist.get_rank()])
    return len(calls)


def test_the_smallest_chunk_bytes_of_any_rank_applies(ranks):
    assert ranks.run(chunked_on_one_rank) == [1 + 4] * 3


def nccl_calls(mebibytes):
    own = own_block(mebibytes).requires_grad_()
    saved = own.exp()  # its backward pass fails if sending counts as a write
    with algorithms_of("nccl"), recorded_calls() as calls:
        all_gather(saved).sum().backward()
    assert_close(own.grad, 3 * saved.detach(), 1e-6)
    return [
        name.removesuffix("_single").removesuffix("_tensor").removesuffix("_into") for name in calls
    ]


@pytest.mark.parametrize(
    ("mebibytes", "forward", "backward"),
    [
        ((1, 1, 1), ["all_gather"], "reduce_scatter"),
        ((3, 0, 2), ["all_gather"], "reduce_scatter"),
        ((6, 0, 0.25), ["broadcast"] * 2, "all_reduce"),
    ],
    ids=["equal", "uneven", "skewed"],
)
def test_nccl_pads_only_where_that_is_cheap(ranks, mebibytes, forward, backward):
    header = "all_gather"
    assert ranks.run(nccl_calls, mebibytes) == [[header, *forward, header, backward]] * 3


def gather_in_a_later_world():
    never_closed = contextlib.ExitStack()
    for installs in (True, False):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if installs:
            comm = never_closed.enter_context(_groups.make_context(None, torch.device("cpu"), None))
            never_closed.enter_context(_groups.use_context(comm))
        is_own_world = _groups.get_context().host.group is dist.group.WORLD
        dist.destroy_process_group()
    return is_own_world


def test_an_installed_route_ends_with_its_world(ranks):
    assert ranks.run(gather_in_a_later_world, world=1, world_backend=None) == [True]


def channels_of(backends):
    """Each kind of data's channel, as whether it is pairwise and the device of its buffers."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the backend)

    group = dist.new_group(backend=backends)
    comm = _groups.get_context(group)
    channels = comm.header_channel, comm.channel_for("cpu"), comm.channel_for("cuda")
    dist.destroy_process_group(group)
    return [(channel.pairwise, str(channel.device)) for channel in channels]


@pytest.mark.parametrize(
    ("backends", "expected"),
    [
        ("gloo", [(True, "cpu")] * 3),
        ("cpu:gloo,cuda:fake", [(True, "cpu"), (True, "cpu"), (False, "cuda")]),
        ("cuda:fake", [(False, "cuda")] * 3),
    ],
)
def test_routes_follow_the_backend_of_each_device(ranks, backends, expected):
    assert ranks.run(channels_of, backends) == [expected] * 3
