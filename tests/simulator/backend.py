"""A process group backend with NCCL's rules, over a private gloo group."""

import ast
import functools
import threading

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tests.simulator.counts import note
from tests.simulator.memory import NAME, host_view, is_sim
from tests.simulator.transfers import wait

BACKEND = "simccl"
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_CALL_BYTES = 1024


def finished(result):
    """The work of a collective that is over."""
    future = torch.futures.Future()
    future.set_result(result)
    return c10d._create_work_from_future(future)


def _one_at_a_time(method):
    """A collective is two gloo calls here, which another thread must not come between."""

    @functools.wraps(method)
    def locked(self, *args):
        with self._lock:
            return method(self, *args)

    return locked


class SimCCL(c10d.Backend):
    """Where NCCL would hang in a collective, every rank raises."""

    supports_coalescing = supports_splitting = False

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._lock = threading.Lock()
        self._others = tuple(other for other in range(size) if other != rank)

    def getBackendName(self):
        return BACKEND

    @_one_at_a_time
    def allreduce(self, tensors, opts):
        (host,) = self._begin("all_reduce", tensors, alike=[tensors[0].numel()])
        self._reduce(host, opts)
        return finished(tensors)

    @_one_at_a_time
    def broadcast(self, tensors, opts):
        (host,) = self._begin("broadcast", tensors, alike=[tensors[0].numel(), opts.rootRank])
        self._gloo.broadcast([host], opts).wait()
        return finished(tensors)

    @_one_at_a_time
    def allgather(self, outputs, inputs, opts):
        own, *parts = self._begin("all_gather", inputs, outputs[0], [inputs[0].numel()])
        self._gloo.allgather([parts], [own]).wait()
        return finished(outputs[0])

    @_one_at_a_time
    def all_gather_single(self, output, given, opts):
        if output.numel() != given.numel() * self.size():
            raise ValueError("output tensor size must be equal to world_size times input size")
        own, whole = self._begin("all_gather", [given], [output], [given.numel()])
        self._gloo.allgather([list(whole.view(self.size(), len(own)))], [own]).wait()
        return finished([output])

    @_one_at_a_time
    def gather(self, outputs, inputs, opts):
        received, root = outputs[0] if outputs else [], opts.rootRank
        peers = self._others if self.rank() == root else (root,)
        own, *parts = self._begin("gather", inputs, received, [inputs[0].numel(), root], peers)
        self._gloo.gather([parts] if parts else [], [own], opts).wait()
        return finished(received)

    @_one_at_a_time
    def reduce_scatter_single(self, output, given, opts):
        if given.numel() != output.numel() * self.size():
            raise ValueError("input tensor must be the same size as output size times world size")
        whole, own = self._begin("reduce_scatter", [given], [output], [given.numel()])
        self._reduce(whole := whole.clone(), opts)
        own.copy_(whole.view(self.size(), len(own))[self.rank()])
        return finished([output])

    @_one_at_a_time
    def all_to_all_single(self, output, given, output_rows, input_rows, opts):
        """NCCL connects every pair of ranks for this, even for empty messages."""

        def in_elements(tensor, rows):
            rows = rows or [len(tensor) // self.size()] * self.size()
            return tuple(count * tensor.shape[1:].numel() for count in rows)

        sizes = sent, expected = in_elements(given, input_rows), in_elements(output, output_rows)
        own, whole = self._begin("all_to_all", [given], [output], (), self._others, sizes)
        self._gloo.alltoall_base(whole, own, expected, sent, opts).wait()
        return finished([output])

    @_one_at_a_time
    def barrier(self, opts):
        self._begin("barrier", [])
        wait("barrier")
        return finished([])

    def send(self, tensors, dst, tag):
        """NCCL has no tags: the messages between two ranks match in their order."""
        hosts = _checked_views("send", tensors)
        note("collective", "send", tensors[0].nbytes, peers=(dst,))
        return self._gloo.send(hosts, dst, 0)

    def recv(self, tensors, src, tag):
        hosts = _checked_views("recv", tensors)
        note("collective", "recv", peers=(src,))
        return self._gloo.recv(hosts, src, 0)

    def _begin(self, call, inputs, outputs=(), alike=(), peers=(), sizes=None):
        """Check the tensors, and that all ranks make this call with the same ``alike``.

        ``sizes`` are the elements that an all-to-all sends to each rank, and expects from each.
        """
        hosts = _checked_views(call, [*inputs, *outputs])
        own = call, [str(each.dtype) for each in hosts[:1]], list(alike)
        calls, all_sizes = zip(*self._compare_notes((own, sizes)), strict=True)
        is_alike = all(each == own for each in calls)
        if is_alike and sizes:
            sent, expected = zip(*all_sizes, strict=True)
            is_alike = tuple(zip(*sent, strict=True)) == expected
        if not is_alike:
            raise RuntimeError(f"NCCL would hang or corrupt memory: {calls}, sizes {all_sizes}")
        note("collective", call, sum(tensor.nbytes for tensor in inputs), peers=peers)
        return hosts

    def _compare_notes(self, own):
        padded = bytearray(repr(own).ljust(_CALL_BYTES), "ascii")
        text = torch.frombuffer(padded, dtype=torch.uint8)
        texts = [torch.empty_like(text) for _ in range(self.size())]
        self._gloo.allgather([texts], [text]).wait()
        return [ast.literal_eval(each.numpy().tobytes().decode().strip()) for each in texts]

    def _reduce(self, host, opts):
        is_mean = opts.reduceOp == dist.ReduceOp.AVG  # which gloo lacks
        how = c10d.AllreduceOptions()
        how.reduceOp = dist.ReduceOp.SUM if is_mean else opts.reduceOp
        self._gloo.allreduce([host], how).wait()
        if is_mean:
            host.div_(self.size(), rounding_mode=None if host.is_floating_point() else "trunc")


def _checked_views(call, tensors):
    for tensor in tensors:
        if not is_sim(tensor):
            raise ValueError(f"{call}: tensors must be {NAME} and dense, not {tensor.device}")
        if not tensor.is_contiguous():
            raise ValueError(f"{call}: tensors must be contiguous")
        if tensor.dtype not in _DTYPES or tensor.dtype != tensors[0].dtype:
            raise TypeError(f"{call}: the data type {tensor.dtype} is not supported here")
    return [host_view(tensor).view(-1) for tensor in tensors]
