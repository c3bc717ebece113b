"""``watch_collectives`` rests on torch's dispatcher, and on private names of it."""

import threading

import torch
import torch.distributed as dist

from lightning_gather import all_gather
from lightning_gather._comm import get_context, watch_collectives
from tests.checks import error_of


def make_collectives():
    rank, total, parts = dist.get_rank(), torch.ones(2), [torch.empty(5) for _ in range(3)]
    dist.all_reduce(total, async_op=True).wait()
    dist.all_gather(parts, torch.full([5], float(rank)))
    dist.broadcast(sent := torch.tensor([rank + 7]), 1)
    dist.barrier()
    return total.tolist(), [int(each[0]) for each in parts], int(sent), all_gather(rank).tolist()


def watch():
    seen = []

    def note(call):
        get_context().handshake("the watcher's own call")
        assert call is None or call.group is dist.group.WORLD
        seen.append(call and (call.name, call.sizes))

    with torch.inference_mode(), watch_collectives(note):
        results = make_collectives()
        other_thread = threading.Thread(target=dist.barrier)
        other_thread.start()
        other_thread.join()
    assert results == make_collectives()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::barrier", "BackendSelect")
    return seen, results


def test_each_collective_of_the_thread_is_reported_once_and_runs_unchanged(ranks):
    seen = [("allreduce", [2]), ("allgather", [5] * 3), ("broadcast", [1]), ("barrier", None), None]
    assert ranks.run(watch) == [(seen, ([3, 3], [0, 1, 2], 8, [0, 1, 2]))] * 3


def refuse_on_one_rank():
    def refuse(call):
        raise KeyError(call.name)

    outer = []
    with watch_collectives(outer.append):
        if dist.get_rank() == 0:
            with watch_collectives(refuse):
                assert isinstance(error_of(dist.all_reduce, torch.ones(9)), KeyError)
        dist.all_reduce(total := torch.ones(1))
    return len(outer), int(total)


def test_watches_nest_and_an_error_keeps_the_collective_from_starting(ranks):
    assert ranks.run(refuse_on_one_rank) == [(1, 3)] * 3
