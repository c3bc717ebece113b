"""Whether two runs of an encoder gave the same output, but for rounding."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_gather._precision import accumulation_dtype, full_precision


class Rounding:
    """The coarsest arithmetic that an encoder was seen to use."""

    def __init__(self) -> None:
        # Even in float64, many models compute their norms and positions in float32.
        self._dtypes = {torch.float32}

    def note(self, values: Iterable[Any]) -> None:
        """Call this where the encoder uses ``values``, since it may turn on autocast itself."""
        for value in values:
            if isinstance(value, Tensor) and value.is_floating_point():
                kind = "cpu" if value.is_cpu else value.device.type
                self._dtypes.add(value.dtype)
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    self._dtypes.add(torch.get_autocast_dtype(kind))
                if kind != "cpu":
                    self._dtypes.add(torch.float16)  # TF32 has as many digits

    def assume(self, dtype: torch.dtype) -> None:
        self._dtypes.add(dtype)

    def differ(self, first: Tensor, second: Tensor, slack: float = 1.0) -> Tensor:
        """A 0-dim bool. The relative distance may be 1e-4, or 0.01 and 0.03 in half precision."""
        eps = max(torch.finfo(dtype).eps for dtype in self._dtypes if dtype.itemsize > 1)
        dtype = accumulation_dtype(first.dtype)
        with full_precision(first.device.type):
            first, second = (x.detach().to(dtype).nan_to_num(0, 0, 0) for x in (first, second))
            distance, length = map(torch.linalg.vector_norm, (first - second, first))
            return distance > length * (slack * eps**0.5 / 3)
