"""Matrix products that accumulate in at least float32, and the dtype that their operands take."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_gather._precision import accumulation_dtype

HALF_DTYPES = torch.float16, torch.bfloat16


def operand_dtype(matrices: Sequence[Tensor], normalize: bool) -> torch.dtype:
    """Half precision where the inputs or an accelerator's autocast ask for it, and it is safe."""
    dtype, *others = {matrix.dtype for matrix in matrices}
    device, wide = matrices[0].device, accumulation_dtype(dtype, *others)
    if wide == torch.float32 and _is_autocast(device.type):
        # Unit rows need no range, and float16 has three more bits than bfloat16.
        dtype, others = torch.float16 if normalize else torch.get_autocast_dtype(device.type), []
    is_half = not others and dtype in HALF_DTYPES
    return dtype if is_half and (has_wide_products(device, dtype) or has_tf32(device)) else wide


def write_product(out: Tensor, left: Tensor, right: Tensor, scale: float = 1) -> None:
    """Half-precision operands take no ``scale``."""
    if left.dtype == out.dtype:
        torch.addmm(out, left, right, beta=0, alpha=scale, out=out)
    elif has_wide_products(out.device, left.dtype):
        _write_wide_product(out, left, right, scale)
    else:
        with _in_tf32():
            torch.mm(left.float(), right.float(), out=out)


def add_product(out: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if left.dtype == out.dtype:
        out.addmm_(left, right, alpha=scale)
    elif has_wide_sums(out.device, left.dtype):
        _add_wide_product(out, left, right, scale)
    elif has_wide_products(out.device, left.dtype):
        out.add_(torch.mm(left, right, out_dtype=out.dtype), alpha=scale)
    else:
        with _in_tf32():
            out.addmm_(left.float(), right.float(), alpha=scale)


@functools.cache
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies half-precision matrices into float32 ones."""
    return _runs(_write_wide_product, device, dtype)


@functools.cache
def has_wide_sums(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether such a product can add to a float32 matrix, which torch at first refused."""
    return _runs(_add_wide_product, device, dtype)


@functools.cache
def has_tf32(device: torch.device) -> bool:
    """Whether TF32 must and can stand in for wide products, which came in torch 2.8.

    It holds every float16 and bfloat16 exactly, so its products of those are the same.
    """
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    is_old = torch.__version__ < "2.8"
    return is_old and is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


@contextlib.contextmanager
def _in_tf32() -> Iterator[None]:
    """torch has only a global switch. The host reads it as it queues a product."""
    if torch.backends.cuda.matmul.allow_tf32:  # to set it again would forget a precision "medium"
        yield
        return
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def _write_wide_product(out: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    torch.mm(left, right, out_dtype=out.dtype, out=out)


def _add_wide_product(out: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    torch.addmm(out, left, right, out_dtype=out.dtype, alpha=scale, out=out)


def _runs(
    product: Callable[[Tensor, Tensor, Tensor, float], None],
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    """That depends on the release of torch, the backend and the card, so this tries it."""
    ones = torch.ones(8, 8, dtype=dtype, device=device)
    try:
        product(torch.zeros_like(ones, dtype=torch.float32), ones, ones, 1)
    except torch.OutOfMemoryError:  # no answer to remember: peers would multiply another dtype
        raise
    except (TypeError, RuntimeError):
        return False
    return True


def _is_autocast(device_type: str) -> bool:
    is_possible = device_type != "cpu" and torch.amp.is_autocast_available(device_type)
    return is_possible and torch.is_autocast_enabled(device_type)
