"""Matrix products that accumulate in at least float32."""

import functools

import torch
from torch import Tensor


def write_product(out: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    """Half-precision operands leave out the ``scale``, since that would cost a pass of its own."""
    if left.dtype == out.dtype:
        torch.addmm(out, left, right, beta=0, alpha=scale, out=out)
    else:
        torch.mm(left, right, out_dtype=out.dtype, out=out)


def add_product(out: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if left.dtype == out.dtype:
        out.addmm_(left, right, alpha=scale)
    else:  # `addmm` has an `out_dtype` too, but at first refused a float32 sum to add to
        out.add_(torch.mm(left, right, out_dtype=out.dtype), alpha=scale)


@functools.cache
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies half-precision matrices into float32 ones.

    That depends on the release of torch, the backend and the card, so this tries it once.
    """
    ones = torch.ones(8, 8, dtype=dtype, device=device)
    try:
        write_product(torch.empty_like(ones, dtype=torch.float32), ones, ones, 1)
    except torch.OutOfMemoryError:  # no answer to remember: peers would multiply another dtype
        raise
    except (TypeError, RuntimeError):
        return False
    return True
