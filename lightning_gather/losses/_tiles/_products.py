"""Matrix products that accumulate in at least float32."""

import functools
from typing import Any

import torch
from torch import Tensor


def multiply_into(out: Tensor, left: Tensor, right: Tensor, *, alpha: float, beta: float) -> None:
    """``out = beta * out + alpha * left @ right``, where ``out`` may be wider than the two."""
    widen: dict[str, Any] = {} if left.dtype == out.dtype else {"out_dtype": out.dtype}
    torch.addmm(out, left, right, beta=beta, alpha=alpha, out=out, **widen)


@functools.cache
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies half-precision matrices into float32 ones.

    That depends on the release of torch, the backend and the card, so this tries it once.
    """
    ones = torch.ones(8, 8, dtype=dtype, device=device)
    out = torch.full((8, 8), 2.0**-16, dtype=torch.float32, device=device)
    try:
        multiply_into(out, ones, ones, alpha=0.5, beta=1)
    except (TypeError, RuntimeError):
        return False
    return bool((out == 4 + 2.0**-16).all())
