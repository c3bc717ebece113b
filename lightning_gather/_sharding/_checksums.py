"""Checksums by which the ranks compare their batches and their datasets."""

import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_gather._comm import CommContext
from lightning_gather._errors import contrast
from lightning_gather._tree import as_bytes

_MOST_DEPTH = 8
_PROBED_ENTRIES = 64
_PLAIN = str, bytes, int, float, complex, range, slice, type(None), np.generic, type
_OWN_DATA = "If each rank holds data of its own, pass Trainer(use_distributed_sampler=False)."


def checksum(value: Any) -> int | None:
    """Of all that ``value`` holds, alike in every process. None if some part cannot be read."""
    total = 0
    try:
        for piece in _pieces(value, _MOST_DEPTH):
            total = zlib.crc32(piece, total)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError, RuntimeError):
        return None
    return total


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, _PLAIN):
        yield repr(value).encode(errors="replace")
    elif isinstance(value, Tensor):
        for part in value.unbind() if value.is_nested else [value]:
            dense = part if part.layout == torch.strided else part.to_dense()
            yield repr(dense.shape).encode()
            yield as_bytes(dense.detach().as_subclass(Tensor)).cpu().numpy().data
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif not depth:
        yield pickle.dumps(value)
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()), depth)
    elif isinstance(value, list | tuple | np.ndarray):
        for each in value:
            yield from _pieces(each, depth - 1)
    elif hasattr(value, "__dict__") and not hasattr(value, "__array_interface__"):
        public = {name: each for name, each in vars(value).items() if name != "_parent"}
        yield from _pieces(public, depth - 1)
    else:
        yield pickle.dumps(value)


def check_lengths(comm: CommContext, lengths: Sequence[int | None]) -> None:
    if len(set(lengths)) > 1:
        raise ValueError(
            "The ranks share out one dataset, but its length is "
            f"{contrast(zip(comm.ranks, lengths, strict=True))}. {_OWN_DATA}"
        )


def check_same_dataset(comm: CommContext, dataset: Any) -> None:
    """Raise on what is certain without loading a sample. Every rank must call this."""
    call, columns = "the check of a dataset", dict(_columns(dataset, "dataset", set()))
    probes = {name: checksum(_probe(column)) for name, column in columns.items()}
    by_rank = comm.handshake(call, probes)
    differing = [
        name
        for name in by_rank[0]
        if all(name in each for each in by_rank) and len({each[name] for each in by_rank}) > 1
    ]
    if not differing:
        return
    contents = comm.handshake(call, [_unordered_checksum(columns[name]) for name in differing])
    for name, content in zip(differing, zip(*contents, strict=True), strict=True):
        if name.endswith("<indices>"):
            fault = "they hold different Subsets of it, as after a random_split with no seed"
        elif len(set(content)) == 1:
            fault = f"they hold the entries of {name} in different orders"
        else:
            continue
        raise ValueError(
            f"The ranks share out one dataset, but {fault}. Some samples would be used twice and "
            "others never. Call seed_everything before you split or shuffle it, and sort what "
            f"comes from a set or a folder. {_OWN_DATA}"
        )


def _columns(dataset: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The lists and arrays that have an entry for each sample."""
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    kinds = list, tuple, np.ndarray, Tensor  # a subclass may load what it is asked for
    if type(dataset) in kinds:
        yield name, dataset
        return
    if isinstance(dataset, ConcatDataset):
        for at, each in enumerate(dataset.datasets):
            yield from _columns(each, f"{name}.datasets[{at}]", seen)
        return
    if isinstance(dataset, Subset):
        yield f"{name}<indices>", np.asarray(dataset.indices)
        yield from _columns(dataset.dataset, f"{name}.dataset", seen)
        return
    samples = len(dataset) if hasattr(dataset, "__len__") else None
    for key, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, Dataset):
            yield from _columns(value, f"{name}.{key}", seen)
        is_group = isinstance(value, tuple) and len(value) != samples  # as in a TensorDataset
        held = {f"{key}[{at}]": x for at, x in enumerate(value)} if is_group else {key: value}
        for path, each in held.items():
            if type(each) in kinds and getattr(each, "shape", None) != () and len(each) == samples:
                yield f"{name}.{path}", each


def _probe(column: Any) -> Any:
    """A column of numbers is cheap to read whole."""
    if getattr(column, "ndim", None) == 1 and column.dtype != object:
        return column
    return [column[at] for at in range(0, len(column), 1 + len(column) // _PROBED_ENTRIES)]


def _unordered_checksum(column: Any) -> int:
    return sum(checksum(entry) or 0 for entry in column)
