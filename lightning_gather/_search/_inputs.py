"""Checks of embeddings and of the sets of ids that go with them, on one rank."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_gather._precision import full_precision
from lightning_gather._similarity import Tokens, checked_mask
from lightning_gather._tree import Ids, read_ids

Score = Literal["dot", "maxsim"]

_MASK_NAMES = {"queries": "query_mask", "documents": "document_mask"}


def check_score(score: Any) -> None:
    if not isinstance(score, str) or score not in get_args(Score):
        raise ValueError(f'score must be "dot" or "maxsim", but got {score!r}.')


def check_embeddings(embeddings: Any, name: str, dims: tuple[str, ...] = ("rows", "width")) -> None:
    if not isinstance(embeddings, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got a {type(embeddings).__name__}.")
    if embeddings.is_nested or embeddings.layout != torch.strided:
        kind, cure = (
            ("nested", "unbind") if embeddings.is_nested else (embeddings.layout, "to_dense")
        )
        raise TypeError(f"{name} must be a dense Tensor, but got a {kind} one. Call .{cure}().")
    if embeddings.is_complex():
        raise TypeError(f"{name} must be real, but got {embeddings.dtype}.")
    if embeddings.shape != (0,) and (embeddings.ndim != len(dims) or not embeddings.shape[-1]):
        is_text = embeddings.ndim == 3 and name in _MASK_NAMES
        raise ValueError(
            f"{name} must have the shape ({', '.join(dims)}), but got {tuple(embeddings.shape)}."
            + ' For a vector for each token, pass score="maxsim".' * (is_text and len(dims) == 2)
        )


def read_side(name: str, given: Any, mask: Any, score: Score) -> Tensor | Tokens:
    """The queries or the documents. Only a list is copied."""
    mask_name = _MASK_NAMES[name]
    if score == "dot":
        if mask is not None:
            raise ValueError(f'{mask_name} needs score="maxsim".')
        check_embeddings(given, name)
        return given
    if isinstance(given, list | tuple):
        if mask is not None:
            raise ValueError(f"{mask_name} is for a padded Tensor, but {name} is a list.")
        return _join_texts(name, given)
    check_embeddings(given, name, ("rows", "tokens", "width"))
    given = given if given.ndim == 3 else given[:, None, None]
    return Tokens.of_padded(given, checked_mask(mask_name, mask, given))


def _join_texts(name: str, texts: list[Any] | tuple[Any, ...]) -> Tokens:
    for text in texts:
        check_embeddings(text, f"Each of {name}", ("tokens", "width"))
    filled = [text.detach() for text in texts if text.ndim == 2]
    if len(formats := {(text.shape[1], str(text.device)) for text in filled}) > 1:
        raise ValueError(f"{name} must have one width and one device, but got {sorted(formats)}.")
    if texts and not filled:
        raise ValueError(f"Each of {name} must have the shape (tokens, width), but got (0,).")
    with full_precision("cpu"):  # its autocast cannot join tensors of the other half dtype
        values = torch.cat(filled) if filled else torch.empty(0, 1, device="cpu")
    return Tokens(values, torch.tensor(list(map(len, texts)), dtype=torch.int64, device="cpu"))


def is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


def read_id_sets(ids: Any, name: str, rows: int, device: torch.device) -> tuple[Ids, Tensor]:
    """Any number of ids for each row, as all of them in order and the number for each row.

    This never waits for ids that are on ``device``.
    """
    is_array = isinstance(ids, Tensor | np.ndarray)
    if isinstance(ids, list | tuple | range) or (is_array and ids.dtype == object and ids.ndim):
        counts, flat = _flatten(ids)
    elif is_array and ids.ndim in (1, 2):
        counts, flat = [ids.shape[1] if ids.ndim == 2 else 1] * len(ids), ids.reshape(-1)
    else:
        kind = ValueError if is_array else TypeError
        found = f"shape {tuple(ids.shape)}" if is_array else f"a {type(ids).__name__}"
        raise kind(f"{name} must hold one id, or several, for each row, but got {found}.")
    if len(counts) != rows:
        raise ValueError(f"{name} has {len(counts)} entries for {rows} rows.")
    sizes = read_ids(np.array(counts), name, (rows,), device)
    return read_ids(flat, name, (sum(counts),), device, strings=True), sizes


def as_numbers(call: str, **columns: Ids) -> tuple[list[Tensor], list[str]]:
    """The columns as int64 on the CPU, and the strings that the numbers stand for, sorted."""
    kinds = {
        name: "integers" if isinstance(ids, Tensor) else "strings"
        for name, ids in columns.items()
        if len(ids)
    }
    if len(set(kinds.values())) > 1:
        held = " but ".join(f"{name} are {kind}" for name, kind in kinds.items())
        raise TypeError(f"{call}: {held}. Use one type for all.")
    strings = sorted(set().union(*(ids for ids in columns.values() if isinstance(ids, list))))
    numbers = {string: number for number, string in enumerate(strings)}
    return [
        ids.cpu()
        if isinstance(ids, Tensor)
        else torch.from_numpy(np.fromiter(map(numbers.__getitem__, ids), np.int64, len(ids)))
        for ids in columns.values()
    ], strings


def _flatten(sets: Any) -> tuple[list[int], Any]:
    if all(isinstance(each, Tensor) and each.ndim < 2 for each in sets):
        filled = [each.reshape(-1) for each in sets if each.numel()]
        if len({(each.dtype, each.device) for each in filled}) == 1:
            return [each.numel() for each in sets], torch.cat(filled)
    members = [list(_members(each)) for each in sets]
    return list(map(len, members)), list(itertools.chain.from_iterable(members))


def _members(ids: Any) -> Iterator[Any]:
    ids = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
    if isinstance(ids, Collection) and not isinstance(ids, str | bytes):
        yield from ids
    elif ids is not None:
        yield ids
