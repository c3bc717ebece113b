"""The device's memory: the same bytes, seen as a CPU tensor or as a ``sim`` tensor."""

import contextlib
import dataclasses
import mmap
import tempfile
from unittest import mock

import torch
from torch import Tensor

NAME = "sim"
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
UNWRITTEN = 0xFF  # NaN or -1, so that a read of unwritten memory shows

_over_pointer = torch._C._construct_storage_from_data_pointer


@dataclasses.dataclass
class Traits:
    """What kind of device it is. The defaults are those of a CUDA card."""

    float64: bool = True
    half_products: bool = True  # mm(out_dtype=) and its kin
    stable_logaddexp: bool = True  # or else it takes the plain exponentials, which overflow
    # Operators on more bytes than this give tensors of the right shapes, and compute nothing.
    most_bytes: float = float("inf")


traits = Traits()


@contextlib.contextmanager
def with_traits(**changes):
    with mock.patch.dict(vars(traits), changes):
        yield


def is_computed(*tensors):
    """Plain bytes always are, since the host may read its own data out of a fused buffer."""
    return sum(each.nbytes for each in tensors if each.dtype != torch.uint8) <= traits.most_bytes


def is_sim(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def host_view(tensor):
    """The CPU tensor over a ``sim`` tensor's memory."""
    if not is_sim(tensor):
        return tensor
    storage = tensor.untyped_storage()
    if not hasattr(storage, "host"):  # torch made it with `from_blob`, as unpickling does
        storage.host = _over_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def adopt(host):
    """The ``sim`` tensor over a CPU tensor's memory."""
    if host.dtype in (torch.float64, torch.complex128) and not traits.float64:
        raise TypeError(f"Cannot convert a {NAME} Tensor to float64: the device does not have it.")
    return point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def point_at(tensor, host):
    """Give a ``sim`` tensor the memory and the layout of a CPU tensor."""
    memory, storage = host.untyped_storage(), tensor.untyped_storage()
    if getattr(storage, "host", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = _storage_over(memory)
    layout = host.storage_offset(), host.shape, host.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, storage, *layout)
    return tensor


def allocate(op, *args, device=None, pin_memory=None, **kwargs):
    shape = op(*args, device="meta", **kwargs)
    return adopt(with_memory(shape, UNWRITTEN))


def with_memory(tensor, filling=0):
    """A CPU tensor in place of a meta one. One beyond ``most_bytes`` is zeros, and takes no RAM."""
    if not tensor.is_meta:
        return tensor
    nbytes = tensor.untyped_storage().nbytes()
    if nbytes <= traits.most_bytes:
        memory = torch.UntypedStorage(nbytes).fill_(filling)
    else:
        with tempfile.TemporaryFile() as sparse:
            sparse.truncate(nbytes)
            mapped = mmap.mmap(sparse.fileno(), nbytes)
        memory = torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(memory, 0, tensor.shape, tensor.stride())


def new_storage(cls, *args, **kwargs):
    """Python cannot register an allocator, for lack of which deepcopy and torch.load segfault."""
    if torch.device(kwargs.get("device") or "cpu").type == NAME:
        return _storage_over(torch.UntypedStorage(*args))
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def resize_storage(storage, nbytes):
    """FSDP frees a storage and later restores it. The memory stays, and loses its values."""
    if storage.device.type != NAME:
        return torch._C.StorageBase.resize_(storage, nbytes)
    assert nbytes in (0, storage.host.nbytes())
    storage.is_freed = not nbytes
    storage.host.fill_(UNWRITTEN)
    return storage


def storage_bytes(storage):
    return 0 if getattr(storage, "is_freed", False) else torch._C.StorageBase.nbytes(storage)


def _storage_over(memory):
    storage = _over_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.host = memory  # torch keeps a storage's Python object for as long as the storage
    return storage
