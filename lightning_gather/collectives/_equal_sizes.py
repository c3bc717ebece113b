"""The gather for ranks that promise equal shapes: no header, and traceable by ``torch.compile``."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import (
    count_ranks,
    gather_stacks,
    name_group,
)
from lightning_gather._tree import (
    Rows,
    array_bytes,
    check_count,
    check_dense,
    describe_single,
    is_plain_array,
    map_columns,
)

_NUMBERS = (int, float, complex, np.bool_, np.number)


def gather_equal_sizes(
    data: Any, dim: int, concat: bool, group: ProcessGroup | None, chunk_bytes: int | None
) -> Any:
    """Every rank must call this, with the same structure, shapes, dtypes and options."""
    found: dict[str, Tensor] = {}

    def collect(path: str, leaf: Any) -> None:
        if path in found:
            raise ValueError(f"Two keys of the data both print as {path}; rename one of them.")
        found[path] = _as_tensor(path, leaf)
        check_count(len(found), data, "data")

    map_columns(collect, data, "data")
    paths = sorted(found)  # dicts match by key, in any order
    group_name = name_group(group)
    size = count_ranks(group)
    tensors = [found[path] for path in paths]
    if paths and torch.compiler.is_compiling():
        # The compiler runs an operator while it traces if all inputs are constants, as numbers are.
        tensors.append(torch.empty(0, device=tensors[0].device))
    stacks = gather_stacks(tensors, group_name, size, int(chunk_bytes or 0)) if paths else []
    by_path = {
        path: stack if found[path].requires_grad else stack.detach()
        for path, stack in zip(paths, stacks[: len(paths)], strict=True)
    }
    if concat:
        return map_columns(lambda path, leaf: _joined(path, leaf, by_path[path], dim), data, "data")
    return [_one_rank(data, by_path, rank) for rank in range(size)]


def _as_tensor(path: str, leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        if not torch.compiler.is_compiling():
            try:
                check_dense(leaf)
            except ValueError as error:
                raise ValueError(f"{path} cannot be gathered: {error}.") from None
        return leaf
    if isinstance(leaf, _NUMBERS):
        return torch.tensor(leaf, dtype=getattr(torch, describe_single(leaf).dtype), device="cpu")
    if is_plain_array(leaf) and not leaf.dtype.hasobject:
        return array_bytes(leaf)
    kind = "Rows" if isinstance(leaf, Rows) else type(leaf).__name__
    raise TypeError(
        f"{path} is a {kind}, whose size the ranks must exchange. With equal_sizes=True, pass only "
        "tensors, numpy arrays and numbers."
    )


def _joined(path: str, leaf: Any, stack: Tensor, dim: int) -> Any:
    ndim = leaf.ndim if isinstance(leaf, (Tensor, np.ndarray)) else 0
    if ndim:
        if not -ndim <= dim < ndim:
            raise ValueError(
                f"all_gather: dim={dim} is out of range for {path}, of shape {tuple(leaf.shape)}."
            )
        dim %= ndim
        stack = stack.movedim(0, dim).flatten(dim, dim + 1).contiguous()
    return _as_array(stack, leaf) if isinstance(leaf, np.ndarray) else stack


def _one_rank(data: Any, stacks: dict[str, Tensor], rank: int) -> Any:
    def pick(path: str, leaf: Any) -> Any:
        entry = stacks[path][rank]
        if isinstance(leaf, Tensor):
            return entry
        return _as_array(entry, leaf) if isinstance(leaf, np.ndarray) else entry.item()

    return map_columns(pick, data, "data")


def _as_array(block: Tensor, like: Any) -> Any:
    return np.ndarray(block.shape[:-1], like.dtype, block.numpy())
