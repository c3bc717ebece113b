"""Records what one rank of a large job asks of its GPU, in one process and with no GPU.

The code under trace runs on the tests' simulated accelerator, where large operators compute
nothing. Its collectives go to a backend that answers as if every rank had sent the same.
"""

import contextlib
import functools
import os
import pathlib
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))  # the checkout, for its tests

from lightning_gather._similarity import _products
from tests import simulator
from tests.simulator.counts import note
from tests.simulator.memory import host_view, is_computed

COMPUTED_BYTES = 2**21


@contextlib.contextmanager
def simulated_rank(ranks, side_group):
    """Be rank 0 of ``ranks``, and yield its device. ``side_group`` gives the host a backend too."""
    if not simulator.IS_SUPPORTED:
        raise SystemExit(f"Nothing can be traced: {simulator.NEEDS}.")
    device = _install()
    with simulator.with_traits(most_bytes=COMPUTED_BYTES), contextlib.ExitStack() as stack:
        if ranks > 1:
            backend = "cpu:hostecho,sim:echo" if side_group else "sim:echo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
        yield device


@contextlib.contextmanager
def triton_launches():
    """Record each Triton program as one launch that passes once over each of its tensors."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        from triton.runtime.interpreter import InterpretedFunction

        with mock.patch.object(InterpretedFunction, "run", _note_program):
            yield


@contextlib.contextmanager
def without_out_dtype():
    """As on torch 2.6 and 2.7, whose ``mm`` cannot multiply half precision into float32."""
    with (
        mock.patch.object(_products, "has_wide_products", return_value=False),
        mock.patch.object(_products, "has_wide_sums", return_value=False),
        mock.patch.object(_products, "has_tf32", return_value=True),
    ):
        yield


def trace(step):
    """The records of the second call, since the first may probe the device."""
    step()
    with simulator.counting() as seen:
        step()
    return seen


def _note_program(program, *args, **kwargs):
    nbytes = sum(each.nbytes for each in (*args, *kwargs.values()) if torch.is_tensor(each))
    note("launch", f"triton {program.fn.__name__}", nbytes)


@functools.cache
def _install():
    device = simulator.install()
    dist.Backend.register_backend("echo", _Echo, devices=[device.type])
    dist.Backend.register_backend("hostecho", _Echo, devices=["cpu"])
    return device


class _Join(c10d.Work):
    """Marks the point from which the kernels need a collective's result."""

    def wait(self, timeout=None):
        note("join", "collective")
        return True


class _Echo(c10d.Backend):
    """Notes the bytes that a ring moves through each rank, in units of (ranks - 1) / ranks."""

    supports_coalescing = supports_splitting = False

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._join = _Join()

    def getBackendName(self):
        return "echo"

    def all_gather_single(self, output, given, opts):
        if is_computed(output):
            host_view(output).view(self.size(), -1).copy_(host_view(given).view(-1))
        return self._note("all_gather", output)

    def reduce_scatter_single(self, output, given, opts):
        if is_computed(output):
            host_view(output).view(-1).copy_(host_view(given).view(self.size(), -1)[0])
        return self._note("reduce_scatter", given)

    def allreduce(self, tensors, opts):
        return self._note("all_reduce", tensors[0], passes=2)

    def _note(self, call, tensor, passes=1):
        note("host collective" if tensor.is_cpu else "collective", call, passes * tensor.nbytes)
        return self._join
