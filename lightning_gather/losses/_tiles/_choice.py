"""Which kernels an ``impl`` stands for."""

import importlib.util
from typing import Any, Literal, get_args

from torch import Tensor

from lightning_gather.losses._tiles._interface import Kernels
from lightning_gather.losses._tiles._torch_kernels import TorchKernels

Impl = Literal["auto", "torch", "triton"]


def check_impl(impl: Any) -> None:
    if impl not in get_args(Impl):
        raise ValueError(f"impl must be one of {get_args(Impl)}, but got {impl!r}.")


def choose_kernels(impl: Impl, rows: Tensor) -> type[Kernels]:
    """``"auto"`` means torch on every device, until Triton has proved faster on a real GPU."""
    check_impl(impl)
    if impl != "triton" or not len(rows):
        return TorchKernels
    if importlib.util.find_spec("triton") is None:
        raise ValueError('impl="triton" needs the triton package, which is not installed.')
    from lightning_gather.losses._tiles._triton_kernels import TritonKernels, check_rows

    check_rows(rows)
    return TritonKernels
