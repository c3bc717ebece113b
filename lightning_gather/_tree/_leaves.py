"""One leaf of the user's data as a description and a block, the tensor that travels."""

import ast
import math
import types
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_gather._tree._bytes import wrap_bytes
from lightning_gather._tree._values import decode_values, encode_values

NUMBER_DTYPES = ("bool", "int64", "float64", "complex128")  # each holds the ones before it


class Leaf(NamedTuple):
    """What the ranks must know of a leaf before its bytes arrive."""

    kind: str  # "tensor", "array", "column", "number", "string" or "object"
    dtype: str  # for a column, "list" or "tuple"
    shape: tuple[int, ...]
    device: str = "cpu"  # the device's type
    requires_grad: bool = False
    text_bytes: int = 0  # above 0 where the block holds encoded values, not raw elements

    @property
    def has_elements(self) -> bool:
        """The block of a leaf with no elements never travels."""
        return 0 not in self.shape


def encode_leaf(value: Any, allow_pickle: bool) -> tuple[Leaf, Tensor]:
    """Raise ``TypeError`` or ``ValueError`` for a value that cannot travel."""
    if isinstance(value, Tensor):
        check_dense(value)
        if type(value) is not Tensor:  # its overrides, such as MetaTensor's, do not fit raw bytes
            value = value.as_subclass(Tensor)
        dtype = str(value.dtype).removeprefix("torch.")
        return Leaf("tensor", dtype, tuple(value.shape), value.device.type), value
    is_array = is_plain_array(value)
    if is_array and not value.dtype.hasobject:
        return Leaf("array", _name_array_dtype(value.dtype), value.shape), array_bytes(value)
    if is_array and value.dtype.names is None:
        leaf, values = Leaf("array", value.dtype.kind, value.shape), value.ravel().tolist()
    elif isinstance(value, list | tuple):
        container = "list" if isinstance(value, list) else "tuple"
        leaf, values = Leaf("column", container, (len(value),)), value
    else:
        leaf, values = describe_single(value), [value]
    text = bytearray(encode_values(values, allow_pickle=allow_pickle), "ascii")
    return leaf._replace(text_bytes=len(text)), wrap_bytes(text)


def decode_text(leaf: Leaf, block: Tensor, allow_pickle: bool) -> Any:
    """The value of a leaf that travelled as text."""
    text = block.numpy().tobytes() if leaf.has_elements else b"[]"
    values = decode_values(text, allow_pickle=allow_pickle)
    if leaf.kind == "array":
        objects = np.fromiter(values, dtype=object, count=len(values))
        return objects.astype(leaf.dtype, copy=False).reshape(leaf.shape)
    if leaf.kind == "column":
        return values if leaf.dtype == "list" else tuple(values)
    return values[0]


def block_bytes(leaf: Leaf) -> int:
    """How many bytes of the leaf travel."""
    if leaf.text_bytes:
        return leaf.text_bytes if leaf.has_elements else 0
    dtype = array_dtype(leaf.dtype) if leaf.kind == "array" else getattr(torch, leaf.dtype)
    return math.prod(leaf.shape) * dtype.itemsize


def is_plain_array(value: Any) -> bool:
    """A masked array would lose its mask."""
    return isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray)


def array_dtype(name: str) -> np.dtype[Any]:
    if name.startswith("["):
        return np.lib.format.descr_to_dtype(ast.literal_eval(name))
    return np.dtype(name)


def array_bytes(array: NDArray[Any]) -> Tensor:
    """A view of any array as bytes, with one more dimension for those of an element."""
    if array.nbytes == 0:
        return torch.empty((*array.shape, array.itemsize), dtype=torch.uint8, device="cpu")
    if min(array.strides, default=0) < 0:
        array = array.copy()  # torch has no negative strides
    raw = np.asarray(array)[..., None].view(np.uint8)
    if not raw.flags.writeable:
        # torch warns that it could write, which a gather never does. A copy would load a memmap.
        interface = raw.__array_interface__ | {"data": (raw.ctypes.data, False)}
        raw = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=raw))
    return torch.from_numpy(raw)


def _name_array_dtype(dtype: np.dtype[Any]) -> str:
    return repr(np.lib.format.dtype_to_descr(dtype)) if dtype.names else str(dtype)


def describe_single(value: Any) -> Leaf:
    # Tuples of types, since the compiler of torch 2.6 cannot trace their unions.
    if isinstance(value, (str, bytes)):
        return Leaf("string", "", ())
    if isinstance(value, (bool, np.bool_)):
        return Leaf("number", "bool", ())
    if isinstance(value, (int, np.integer)) and not isinstance(value, np.timedelta64):
        if not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"{value} does not fit in int64; put it in a list")
        return Leaf("number", "int64", ())
    if isinstance(value, (float, np.floating)):
        return Leaf("number", "float64", ())
    if isinstance(value, (complex, np.complexfloating)):
        return Leaf("number", "complex128", ())
    return Leaf("object", "", ())


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def check_dense(tensor: Tensor) -> None:
    if not is_dense(tensor):
        raise ValueError("it is sparse, nested or quantized; make it a dense tensor first")
    if tensor.is_meta:
        raise ValueError("it is on the meta device and holds no data")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ValueError(f"it is a {type(tensor).__name__}; make it a plain tensor first")
