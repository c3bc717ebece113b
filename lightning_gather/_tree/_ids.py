"""Ids and labels, in the forms that loaders give them: their check, and their order."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_gather._tree._nodes import PLAIN_TYPES
from lightning_gather._tree._rows import Indices

Ids: TypeAlias = Tensor | list[str]

_SEQUENCES = (list, tuple, range)
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


@overload
def read_ids(ids: Any, name: str, shape: Sequence[int], device: torch.device) -> Tensor: ...
@overload
def read_ids(
    ids: Any, name: str, shape: Sequence[int], device: torch.device, *, strings: Literal[True]
) -> Ids: ...
def read_ids(
    ids: Any, name: str, shape: Sequence[int], device: torch.device, *, strings: bool = False
) -> Ids:
    """An id for each of ``shape``'s entries, flat: int64 on ``device``, or a list of strings.

    ``ids`` has that shape, or is flat already. This never waits for the device.
    """
    return _read(ids, name, shape, device, strings, wraps=not strings)


def read_keys(
    ids: Any, name: str, shape: Sequence[int], device: torch.device
) -> tuple[Tensor, bool]:
    """As ``read_ids``, for ids that are only compared: int64 keys, and whether they were strings.

    A string's key is a hash of 64 bits, the same in every process.
    """
    read = _read(ids, name, shape, device, strings=True, wraps=True)
    if isinstance(read, Tensor):
        return read, False
    encoded = (each.encode(errors="surrogatepass") for each in read)
    digests = bytearray().join(hashlib.blake2b(x, digest_size=8).digest() for x in encoded)
    return torch.from_numpy(np.frombuffer(digests, np.int64)).to(device, non_blocking=True), True


def _read(
    ids: Any, name: str, shape: Sequence[int], device: torch.device, strings: bool, wraps: bool
) -> Ids:
    wanted = "integers or strings" if strings else "integers"
    values = _as_array(ids, name, wanted)
    count, found = math.prod(shape), tuple(values.shape)
    if found not in (tuple(shape), (count,)) and (count or math.prod(found)):
        counted = f"{name} has {found[0]} entries for {count} rows. " if len(found) == 1 else ""
        raise ValueError(
            f"{counted}{name} must have shape {tuple(shape)}, one for each row, "
            f"but got shape {found}."
        )
    if not count:
        return [] if strings else torch.empty(0, dtype=torch.int64, device=device)
    values = values.reshape(-1)
    if isinstance(values, np.ndarray):
        read = _read_array(values, name, wanted, strings, wraps)
        if isinstance(read, list):
            return read
        values = read
    if values.is_floating_point() or values.is_complex():
        raise TypeError(f"{name} must hold {wanted}, but got {values.dtype}.")
    return values.to(device, torch.int64, non_blocking=values.is_cpu)


def copy_ids(ids: Any, name: str) -> NDArray[Any]:
    """Ids of any sortable type as an array of their own, once they are known to be fit."""
    if isinstance(ids, _SEQUENCES) and not all(isinstance(each, PLAIN_TYPES) for each in ids):
        raise TypeError(f"{name} must be a tensor, an array, or a list of numbers or strings.")
    array = _sortable(ids, name).copy()
    if array.dtype.hasobject:
        first_of_each_id(array, name)
    return array


def first_of_each_id(ids: Any, name: str) -> Indices:
    """The row at which each id first stands, sorted by id."""
    array = _sortable(ids, name)
    try:
        return np.unique(array, return_index=True)[1]
    except TypeError as error:
        raise TypeError(f"{name} must hold ids of one sortable type: {error}.") from None


def _sortable(ids: Any, name: str) -> NDArray[Any]:
    if isinstance(ids, Tensor):
        is_known = ids.dtype in _NUMPY_FLOATS or not ids.is_floating_point()
        ids = (ids if is_known else ids.float()).numpy(force=True)
    elif isinstance(ids, _SEQUENCES):
        ids = _objects(ids)
    if not isinstance(ids, np.ndarray) or ids.ndim != 1:
        found = f"shape {ids.shape}" if isinstance(ids, np.ndarray) else f"a {type(ids).__name__}"
        raise ValueError(f"{name} must hold one number or string for each row, but got {found}.")
    if (ids != ids).any() or (ids.dtype.hasobject and any(each is None for each in ids)):
        raise ValueError(f"{name} holds NaN or None, which cannot tell samples apart.")
    return ids


def _objects(values: Sequence[Any]) -> NDArray[np.object_]:
    """As objects, since numpy would round large integers and cut the end off strings."""
    return np.fromiter(values, dtype=object, count=len(values))


def _as_array(ids: Any, name: str, wanted: str) -> Tensor | NDArray[Any]:
    if isinstance(ids, Tensor | np.ndarray):
        return ids
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes):
        raise TypeError(f"{name} must hold {wanted}, but got a {type(ids).__name__}.")
    kinds = set(map(type, ids))
    if kinds == {Tensor} and len({(each.shape, each.device) for each in ids}) == 1:
        stacked = torch.stack(list(ids))
        return stacked.squeeze(1) if stacked.ndim == 2 else stacked
    if kinds and kinds <= {*_SEQUENCES, np.ndarray} and len(set(map(np.shape, ids))) == 1:
        return np.array(ids, dtype=object)
    return _objects(ids)


def _read_array(array: NDArray[Any], name: str, wanted: str, strings: bool, wraps: bool) -> Ids:
    # Where ids are only compared, those beyond int64 may wrap around.
    if array.dtype.kind in "bi" or (array.dtype.kind == "u" and wraps):
        return torch.from_numpy(array.astype(np.int64))
    values = array.tolist()
    if strings and all(isinstance(each, str) for each in values):
        return list(map(str.__str__, values))  # `str` would give the name of an enum's member
    values = [each.tolist() if isinstance(each, Tensor | np.generic) else each for each in values]
    if not all(isinstance(each, int) for each in values):
        found = " and ".join(sorted({type(each).__name__ for each in values}))
        raise TypeError(f"{name} must hold {wanted}, all of one kind, but got {found}.")
    if not -(2**63) <= min(values) <= max(values) < 2**63:
        advice = "; pass larger ids as strings" if strings else ""
        raise ValueError(f"{name} must fit in int64{advice}.")
    return torch.tensor(values, dtype=torch.int64, device="cpu")
