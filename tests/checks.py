"""Assertions and probes for code that runs on a rank."""

import contextlib
import dataclasses
from collections.abc import Mapping
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_gather._comm import get_context, use_context

_COMMUNICATION = [
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "gather",
    "isend",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
]


def assert_same(actual, expected):
    """Equal in type, structure, dtype, shape and bits."""
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert _bits(actual) == _bits(expected), (actual, expected)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(actual, expected)
    elif isinstance(expected, Mapping):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected))
    else:
        assert actual == expected or (actual != actual and expected != expected)


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def error_of(function, *args, **kwargs):
    """The exception that the call must raise."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("no error was raised")


def the_same_error(errors, kind):
    """The message of the one error that all ranks raised."""
    assert all(isinstance(error, kind) for error in errors), errors
    assert len({str(error) for error in errors}) == 1, errors
    return str(errors[0])


def own_rows(rows, split):
    """This rank's share when ``split`` gives each rank's number of rows."""
    start = sum(split[: dist.get_rank()])
    return rows[start : start + split[dist.get_rank()]]


class _Call(str):
    """A function's name, with the size of its largest tensor as ``nbytes``."""

    @classmethod
    def of(cls, name, args):
        call = cls(name)
        call.nbytes = max((each.nbytes for each in args if torch.is_tensor(each)), default=0)
        return call


@contextlib.contextmanager
def recorded_calls():
    """Record the names of torch's communication functions as they really run."""
    calls = []

    def spy(name, function):
        return lambda *args, **kwargs: (
            calls.append(_Call.of(name, args)) or function(*args, **kwargs)
        )

    with contextlib.ExitStack() as stack:
        for name in _COMMUNICATION:
            if hasattr(dist, name):
                stack.enter_context(mock.patch.object(dist, name, spy(name, getattr(dist, name))))
        yield calls


@contextlib.contextmanager
def algorithms_of(backend):
    """Run the algorithms that ``backend`` would get, on the real gloo ranks.

    Under "nccl" the context has no host channel, as in a job with NCCL alone.
    """
    comm = get_context()
    host = dataclasses.replace(comm.header_channel, pairwise=True)
    accelerator = dataclasses.replace(host, pairwise=False)
    host, accelerator = {"gloo": (host, None), "nccl": (None, accelerator)}[backend]
    with use_context(dataclasses.replace(comm, host=host, accelerator=accelerator)):
        yield


class TensorMemory(TorchDispatchMode):
    """``peak`` is the most bytes that tensors made under it held at once, a backend's own aside."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and (made := _storages(result)):
            for storage in made.keys() - _storages((args, kwargs)).keys():
                self._sizes[storage] = made[storage]
            self._sizes = {each: n for each, n in self._sizes.items() if not each.expired()}
            self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def _storages(values):
    storages = [each.untyped_storage() for each in tree_leaves(values) if torch.is_tensor(each)]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def _bits(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.view(-1).view(torch.uint8).numpy().tobytes() if plain.numel() else b""
