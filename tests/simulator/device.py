"""Makes ``sim`` this process's accelerator."""

import contextlib
import functools
import types

import torch
import torch.distributed as dist

from tests.simulator import operators, transfers
from tests.simulator.backend import BACKEND, SimCCL
from tests.simulator.memory import NAME, new_storage, resize_storage, storage_bytes

IS_SUPPORTED = torch.__version__ >= "2.14"
NEEDS = "the simulator needs torch 2.14, for a device and a backend that are written in Python"


@functools.cache
def install():
    """Make ``torch.device("sim")`` and the backend ``"simccl"`` exist. There is one device."""
    module = _device_module()
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    operators.register()
    dist.Backend.register_backend(BACKEND, SimCCL, devices=[NAME])
    dist.Backend.backend_capability["gloo"].append(NAME)  # as it lists CUDA
    # What follows has no hook that Python could implement.
    torch.UntypedStorage.__new__ = new_storage
    torch.UntypedStorage.resize_ = resize_storage
    torch.UntypedStorage.size = torch.UntypedStorage.nbytes = storage_bytes
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = transfers.pin_memory, transfers.is_pinned
    for factory in ("empty", "empty_like", "zeros", "tensor"):
        setattr(torch, factory, transfers.pinning(getattr(torch, factory)))
    torch.Event = transfers.Event
    torch.accelerator.synchronize = module.synchronize
    torch.accelerator.current_stream = module.current_stream
    return torch.device(NAME, 0)


def _device_module():
    """``torch.sim``, the counterpart of ``torch.cuda``."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        _initialized=True,  # or a checkpoint would not save the generator
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        Event=transfers.Event,
        Stream=transfers.Stream,
        stream=lambda stream: contextlib.nullcontext(),
        current_stream=transfers.Stream,
        synchronize=lambda device=None: transfers.wait(),
        manual_seed_all=operators.generator.manual_seed,
        get_rng_state=lambda device=None: operators.generator.get_state(),
        set_rng_state=lambda state, device=None: operators.generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module
