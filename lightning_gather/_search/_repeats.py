"""A stand-in's batch must not be found, but the other ranks need its part of a fixed corpus."""

import weakref
from collections.abc import Sequence

from torch import Tensor

from lightning_gather._comm import current_step

# What the latest search outside a stand-in step took. A stand-in's batch is a copy, so not this.
_latest: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


def are_repeats(queries: int, documents: Tensor | Sequence[Tensor], fixed: bool | None) -> bool:
    if not isinstance(fixed, bool | None):
        raise TypeError(f"fixed_corpus must be True, False or None, but got {fixed!r}.")
    if not current_step().leaves_out_rows():
        if isinstance(documents, Tensor):
            _latest["documents"] = documents
        return False
    if fixed is None and queries and len(documents) and documents is not _latest.get("documents"):
        raise ValueError(
            "this rank has run out of batches and repeats one, and search cannot tell whether its "
            "documents are repeats too. Pass fixed_corpus=False if they come from the batch, or "
            "fixed_corpus=True if they do not."
        )
    return fixed is False
