"""The private names of torch that the losses use."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """``torch.compiler.disable``, without loading the compiler and Triton on import."""
    return torch._disable_dynamo(function)


def count_writes(tensor: Tensor) -> int:
    """Unlike a comparison of values, this finds a change without a wait for the device."""
    return tensor._version
