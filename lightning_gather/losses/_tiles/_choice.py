"""Which kernels an ``impl`` stands for."""

from typing import Any, Literal, get_args

from torch import Tensor

from lightning_gather.losses._tiles._interface import Kernels
from lightning_gather.losses._tiles._torch_kernels import TorchKernels

Impl = Literal["auto", "torch"]


def check_impl(impl: Any) -> None:
    if impl not in get_args(Impl):
        raise ValueError(f"impl must be one of {get_args(Impl)}, but got {impl!r}.")


def choose_kernels(impl: Impl, rows: Tensor) -> type[Kernels]:
    check_impl(impl)
    return TorchKernels
