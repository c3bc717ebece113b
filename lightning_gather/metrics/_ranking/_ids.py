"""Ids and labels, which are integers or strings, in the forms that loaders give them."""

import itertools
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Ids: TypeAlias = Tensor | list[str]


def read_ids(ids: Any, name: str, embeddings: Tensor) -> Ids:
    """One id for each row of ``embeddings``, as int64 on their device or as a list of strings."""
    flat = _read_flat(ids, name, embeddings.device)
    _check_length(len(flat), name, embeddings)
    return flat


def read_id_sets(
    ids: Any, name: str, embeddings: Tensor, pad_id: int | str | None
) -> tuple[Ids, Tensor]:
    """One or several ids for each row, as all of them in order and the number for each row."""
    device = embeddings.device
    if isinstance(ids, Tensor | np.ndarray) and ids.ndim in (1, 2) and not _holds_objects(ids):
        counts = [ids.shape[1] if ids.ndim == 2 else 1] * len(ids)
        flat = _read_flat(ids.reshape(-1), name, device)
    elif isinstance(ids, list | tuple | range) or _holds_objects(ids):
        sets = [_as_values(each) for each in ids]
        counts = [len(each) for each in sets]
        flat = _read_flat(list(itertools.chain.from_iterable(sets)), name, device)
    else:
        raise _wrong_form(name, "one id, or several, for each row", ids)
    _check_length(len(counts), name, embeddings)
    sizes = torch.tensor(counts, dtype=torch.int64, device=device)
    if pad_id is None or isinstance(pad_id, str) == isinstance(flat, Tensor):
        return flat, sizes
    if isinstance(flat, Tensor):
        is_real: Any = flat != pad_id
        flat = flat[is_real]
    else:
        is_real = torch.tensor([each != pad_id for each in flat], dtype=torch.bool, device=device)
        flat = [each for each in flat if each != pad_id]
    rows = torch.repeat_interleave(sizes)
    return flat, rows[is_real].bincount(minlength=len(sizes))


def as_numbers(call: str, **columns: Ids) -> list[Tensor]:
    """The columns as int64 on the CPU. Equal strings get equal numbers, in sorted order."""
    kinds = {
        name: "integers" if isinstance(ids, Tensor) else "strings"
        for name, ids in columns.items()
        if len(ids)
    }
    if len(set(kinds.values())) > 1:
        held = " but ".join(f"{name} are {kind}" for name, kind in kinds.items())
        raise TypeError(f"{call}: {held}. Use one type for both.")
    strings = set().union(*(ids for ids in columns.values() if isinstance(ids, list)))
    numbers = {string: number for number, string in enumerate(sorted(strings))}
    return [
        ids.cpu()
        if isinstance(ids, Tensor)
        else torch.tensor([numbers[each] for each in ids], dtype=torch.int64, device="cpu")
        for ids in columns.values()
    ]


def _read_flat(ids: Any, name: str, device: torch.device) -> Ids:
    if not isinstance(ids, list | tuple | range | Tensor | np.ndarray) or (
        getattr(ids, "ndim", 1) != 1
    ):
        raise _wrong_form(name, "one integer or string for each row", ids)
    if not len(ids):
        return []
    if isinstance(ids, Tensor):
        if ids.is_floating_point() or ids.is_complex():
            raise TypeError(f"{name} must hold integers or strings, but got {ids.dtype}.")
        return ids.to(device, torch.int64)
    values = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    if all(isinstance(each, str) for each in values):
        return [str(each) for each in values]
    values = [x.tolist() if isinstance(x, Tensor | np.generic) else x for x in values]
    if not all(isinstance(each, int) for each in values):
        found = " and ".join(sorted({type(each).__name__ for each in values}))
        raise TypeError(f"{name} must hold only integers or only strings, but got {found}.")
    if not -(2**63) <= min(values) <= max(values) < 2**63:
        raise ValueError(f"{name} must fit in int64; pass larger ids as strings.")
    return torch.tensor(values, dtype=torch.int64, device=device)


def _as_values(ids: Any) -> list[Any]:
    ids = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
    return list(ids) if isinstance(ids, list | tuple | set | frozenset | range) else [ids]


def _holds_objects(ids: Any) -> bool:
    return isinstance(ids, np.ndarray) and ids.dtype.hasobject and ids.ndim > 0


def _check_length(length: int, name: str, embeddings: Tensor) -> None:
    if length != len(embeddings):
        raise ValueError(f"{name} has {length} entries for {len(embeddings)} rows.")


def _wrong_form(name: str, wanted: str, ids: Any) -> Exception:
    if isinstance(ids, Tensor | np.ndarray):
        return ValueError(f"{name} must hold {wanted}, but got shape {tuple(ids.shape)}.")
    return TypeError(f"{name} must hold {wanted}, but got a {type(ids).__name__}.")
