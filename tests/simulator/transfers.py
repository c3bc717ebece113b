"""Copies between the host and the device, and the ways in which the host waits for them.

Kernels run at once. Only a non-blocking copy into pinned memory is late: as on CUDA, its target
holds garbage until the host has waited for the device, or has been told that it is done.
"""

import functools

import torch

from tests.simulator.counts import note
from tests.simulator.memory import UNWRITTEN, host_view, is_computed, is_sim

_late_copies = []  # pairs of a target and its values


def wait(what="synchronize", nbytes=0):
    note("wait", what, nbytes)
    _finish_copies()


def copy(target, source, non_blocking=False):
    source = torch.as_tensor(source, device=getattr(source, "device", "cpu"))
    if not target.numel():
        return target
    if is_sim(target) == is_sim(source):
        note("launch", "copy_", target.nbytes + source.nbytes)
    elif non_blocking and is_sim(target):
        note("launch", "to device", target.nbytes)
    elif non_blocking and is_pinned(target):
        note("launch", "to host", target.nbytes)
        _late_copies.append((target.detach(), host_view(source).clone()))
        garbage = torch.full((target.itemsize,), UNWRITTEN, dtype=torch.uint8, device="cpu")
        return target.copy_(garbage.view(target.dtype)[0])
    else:  # on CUDA a blocking copy synchronises the stream in either direction
        wait("to device" if is_sim(target) else "to host", target.nbytes)
    if is_computed(target):
        host_view(target).copy_(host_view(source))
    return target


def to_copy(tensor, *, device=None, non_blocking=False, **kwargs):
    """``Tensor.to``, whose result on the host is pinned if the copy does not block."""
    options = {key: kwargs[key] for key in ("dtype", "memory_format") if kwargs.get(key)}
    result = torch.empty_like(tensor, device=device, **options)
    return (_pin(result) if non_blocking and result.is_cpu else result).copy_(tensor, non_blocking)


def is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "pinned")


def pin_memory(tensor, device=None):
    return tensor if is_pinned(tensor) else _pin(tensor.clone())


def pinning(factory):
    """Python cannot register an allocator of pinned memory, so a factory marks its result."""

    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        result = factory(*args, **kwargs)
        return _pin(result) if pin_memory else result

    return make


class Event:
    """The device is always done by the time that the host asks."""

    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        _finish_copies()
        return True

    def synchronize(self):
        wait()


class Stream(Event, torch.Stream):
    """All streams are the one in which kernels run at once."""

    def __new__(cls, *args, **kwargs):
        device_type = int(torch._C._autograd.DeviceType.PrivateUse1)
        return torch.Stream.__new__(cls, stream_id=0, device_index=0, device_type=device_type)

    def record_event(self, event=None):
        return event or Event()

    wait_event = wait_stream = Event.wait


def _pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _finish_copies():
    while _late_copies:
        target, values = _late_copies.pop(0)
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(values)
