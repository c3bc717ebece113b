"""The arithmetic that keeps sums and cosines exact under half precision and autocast."""

import contextlib

import torch
from torch import Tensor

_UNCHANGED = contextlib.nullcontext()


def accumulation_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype of at least single precision that holds all of ``dtypes``."""
    is_double = torch.float64 in dtypes or torch.complex128 in dtypes
    for dtype in dtypes:
        if dtype.is_complex:
            return torch.complex128 if is_double else torch.complex64
    return torch.float64 if is_double else torch.float32


def full_precision(device_type: str) -> contextlib.AbstractContextManager[object]:
    """Turn off autocast."""
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return _UNCHANGED


def unit_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at length 1, and what each was divided by. A zero row stays as it is."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    # An epsilon here would give a zero row a gradient that overflows float16.
    lengths.masked_fill_(lengths == 0, 1)
    return rows / lengths, lengths
