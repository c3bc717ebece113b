"""Reads an encoder's arguments: their rows, their padding mask and their flat inputs."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gather._tree import flatten_node, map_tensors

_Named = list[tuple[Any, Any]]
_OFFSETS = re.compile("offsets$|^cu_seq")  # as EmbeddingBag and flash attention name them


@dataclass
class Batch:
    """The arguments' tensors, with all that the host must know to split them."""

    tensors: list[Tensor]
    rows: int
    mask: Tensor | None = None  # (rows, length)
    # For each row, the columns from its first token to its last. With no token: (length, 0).
    spans: list[tuple[int, int]] = field(default_factory=list)
    # By the id of a flat input, or of its offsets: the number of items in each row.
    flat: dict[int, list[int]] = field(default_factory=dict)
    offsets: dict[int, list[int]] = field(default_factory=dict)


def read_batch(
    encoder: Any, args: Sequence[Any], kwargs: dict[str, Any], mask_name: Any, lengths: Any
) -> Batch:
    tensors = tensors_in((args, kwargs))
    if mask_name is None and lengths is None:
        return Batch(tensors, _count_rows(tensors))
    named = [*_named_values((args, kwargs)), *_positional_names(encoder, args)]
    mask = None if mask_name is None else _find_mask(mask_name, named)
    flat = {} if lengths is None else _find_flat(lengths, named)
    sizes = {len(counts) for counts in flat.values()} | (set() if mask is None else {len(mask)})
    if len(sizes) > 1:
        raise ValueError(
            "chunk_lengths must hold one count for each row, but its entries and the mask have "
            f"{sorted(sizes)} rows. A row with no items has a count of 0."
        )
    rows = sizes.pop() if sizes else _count_rows(tensors)
    spans = [] if mask is None else _read_spans(mask)
    return Batch(tensors, rows, mask, spans, flat, _find_offsets(named, flat))


def optional_keywords(encoder: Any, kwargs: dict[str, Any], batch: Batch) -> list[str]:
    """The flat inputs that a chunk with none of their items leaves out, as a processor would."""
    names = [name for name, value in kwargs.items() if id(value) in batch.flat]
    with contextlib.suppress(TypeError, ValueError):
        known = _signature(encoder).parameters if names else {}
        return [name for name in names if name not in known or known[name].default is None]
    return []


def tensors_in(data: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, data)
    return tensors


def with_tensors(data: Any, tensors: Sequence[Tensor]) -> Any:
    """New containers like those of ``data``, with ``tensors`` in place of its own."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), data)


def _count_rows(tensors: Sequence[Tensor]) -> int:
    for tensor in tensors:
        if tensor.ndim:
            return len(tensor)
    raise ValueError(
        "chunked_forward needs a tensor with rows among the encoder's arguments. Tokenise texts "
        "before the call."
    )


def _find_mask(name: Any, named: _Named) -> Tensor:
    if not isinstance(name, str):
        raise TypeError(
            "chunk_mask must be the name of the padding mask, such as 'attention_mask', but got a "
            f"{type(name).__name__}."
        )
    if name.endswith("key_padding_mask"):
        raise ValueError(
            f"chunk_mask must name a mask that is 0 for padding, but in torch {name} is 0 for "
            "tokens. Wrap the encoder in a function that takes a mask of the tokens under another "
            "name."
        )
    mask = _find(f"chunk_mask={name!r}", name, named)
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise ValueError(
            f"chunk_mask={name!r} must name a tensor of shape (rows, length), but got "
            f"{_describe(mask)}."
        )
    return mask


def _read_spans(mask: Tensor) -> list[tuple[int, int]]:
    rows, length = mask.shape
    if not mask.numel():
        return [(length, 0)] * rows
    columns, is_token = torch.arange(length, device=mask.device), mask != 0
    starts = torch.where(is_token, columns, length).amin(1)
    ends = torch.where(is_token, columns + 1, 0).amax(1)
    return list(zip(*torch.stack([starts, ends]).tolist(), strict=True))  # one wait for the device


def _find_flat(lengths: Any, named: _Named) -> dict[int, list[int]]:
    if not isinstance(lengths, Mapping):
        raise TypeError(
            "chunk_lengths must map the name of a flat input to each row's count, as in "
            f"{{'pixel_values': counts}}, but got a {type(lengths).__name__}."
        )
    flat = {}
    for name, given in lengths.items():
        option = f"chunk_lengths[{name!r}]"
        counts = np.asarray(given.tolist() if isinstance(given, Tensor) else given)
        if counts.ndim != 1 or (
            len(counts) and (counts.dtype.kind not in "iu" or counts.min() < 0)
        ):
            raise ValueError(f"{option} must hold an int of 0 or more for each row.")
        tensor, total = _find(option, name, named), int(counts.sum())
        if not (isinstance(tensor, Tensor) and tensor.shape[:1] == (total,)):
            raise ValueError(
                f"{option} adds up to {total}, so it must name a tensor of that size in dim 0, "
                f"but got {_describe(tensor)}."
            )
        flat[id(tensor)] = counts.tolist()
    return flat


def _find_offsets(named: _Named, flat: dict[int, list[int]]) -> dict[int, list[int]]:
    """The inputs that say where each row starts in a flat one, perhaps with the last row's end."""
    offsets = {}
    for name, value in named if flat else ():
        if isinstance(value, Tensor) and value.ndim == 1 and _OFFSETS.search(str(name)):
            given = value.tolist()
            for counts in flat.values():
                bounds = list(itertools.accumulate(counts, initial=0))
                if given in (bounds, bounds[:-1]):
                    offsets[id(value)] = counts
    return offsets


def _find(option: str, name: Any, named: _Named) -> Any:
    """The one input that is a keyword, a parameter, a key or a field called ``name``."""
    found = list({id(value): value for key, value in named if key == name}.values())
    if not found:
        names = sorted({str(key) for key, value in named if isinstance(value, Tensor)})
        raise ValueError(f"{option} is not among the named input tensors, {names}.")
    if len(found) > 1:
        raise ValueError(f"{option} names {len(found)} inputs. Encode each in a call of its own.")
    return found[0]


def _describe(value: Any) -> str:
    return str(tuple(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _named_values(data: Any) -> Iterator[tuple[Any, Any]]:
    if (node := flatten_node(data)) is not None:
        yield from zip(node.keys or (), node.children, strict=False)
        for child in node.children:
            yield from _named_values(child)


def _positional_names(encoder: Any, args: Sequence[Any]) -> _Named:
    with contextlib.suppress(TypeError, ValueError):  # a built-in function may have no signature
        return list(_signature(encoder).bind_partial(*args).arguments.items())
    return []


def _signature(encoder: Any) -> inspect.Signature:
    """A wrapper that only passes its arguments on takes that of the module inside."""
    signature = inspect.signature(encoder.forward if isinstance(encoder, nn.Module) else encoder)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    inner = getattr(encoder, "module", None)
    is_wrapper = kinds[:1] == [inspect.Parameter.VAR_POSITIONAL] and isinstance(inner, nn.Module)
    return _signature(inner) if is_wrapper else signature
