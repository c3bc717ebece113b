"""Checks of the numbers that must be the same on every rank, such as the scale.

Those that only an accelerator knows are copied to the host without a wait, and checked in a later
call.
"""

import collections
import contextlib
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_gather._errors import GatherMismatchError, contrast

SCALES = "logit_scale", "teacher_logit_scale"
# Replicas of a parameter may differ by rounding, and all ranks then use the first one's. So may the
# checksums of equal vectors, which another device or number of threads adds in another order.
_REPLICA_TOLERANCE = 1e-3
_MOST_PENDING = 64


def largest_scale(dtype: torch.dtype, normalize: bool) -> float:
    """Beyond it, the last bit of a cosine in ``dtype`` moves its logit by more than 1/64."""
    return 2**-6 / torch.finfo(dtype).eps if normalize else math.inf


def check_scales(numbers: Mapping[str, Sequence[float]], most: float = math.inf) -> None:
    """A NaN or an infinity passes, and shows in the loss as any other does."""
    for name in SCALES:
        for value in numbers.get(name, ()):
            if value <= 0:
                raise ValueError(
                    f"{name} is 1 / temperature and must be positive, but got {value}."
                )
            if most < value < math.inf:
                raise ValueError(
                    f"{name} must be at most {most:.0f}, but got {value:g}. Beyond that, the "
                    "rounding of the cosines would decide the loss. Raise the temperature, or "
                    "bound a learned scale. float64 embeddings allow scales up to 7e13."
                )


def check_replicas(call: str, ranks: Sequence[int], numbers: Mapping[str, Sequence[float]]) -> None:
    """``numbers`` has each rank's value by name. The name of a source stands for its checksum."""
    for name, values in numbers.items():
        if values.count(values[0]) == len(values):
            continue
        known = {rank: x for rank, x in zip(ranks, values, strict=True) if math.isfinite(x)}
        low, high = min(known.values(), default=0), max(known.values(), default=0)
        is_checksum = name not in (*SCALES, "logit_bias")
        if high - low > _REPLICA_TOLERANCE * max(abs(low), name not in SCALES):
            held = contrast((rank, f"{value:.6g}") for rank, value in known.items())
            raise GatherMismatchError(
                f"{call}: {name} must be the same on every rank, but their sum is {held}."
                if is_checksum
                else f"{call}: {name} is {held}."
            )


class LateCheck:
    """``(ranks, names)`` numbers on their way to the host. Further columns are not checked."""

    def __init__(
        self,
        call: str,
        ranks: Sequence[int],
        names: Sequence[str],
        numbers: Tensor,
        most_scale: float = math.inf,
    ) -> None:
        self._most_scale = most_scale
        self._call, self._ranks, self._names = f"an earlier {call}", ranks, names
        self._numbers = numbers.to("cpu", non_blocking=True)
        module = torch.get_device_module(numbers.device)
        self._copied = module.Event()
        with getattr(module, "device", contextlib.nullcontext)(numbers.device):  # MPS has only one
            self._copied.record()
        self._is_step_over = True
        _pending.append(self)

    def follow(self, loss: Tensor) -> None:
        """Until the backward pass of ``loss``, other losses of its step do not wait for this."""
        if loss.requires_grad:
            self._is_step_over = False
            loss.register_hook(lambda _: setattr(self, "_is_step_over", True))

    def has_arrived(self) -> bool:
        """A wait for an earlier step leaves the device all the work that was queued since."""
        if self._copied.query():
            return True
        if self._is_step_over or len(_pending) > _MOST_PENDING:
            self._copied.synchronize()
            return True
        return False

    def run(self) -> None:
        numbers = dict(zip(self._names, self._numbers.T.tolist(), strict=False))
        try:
            check_scales(numbers, self._most_scale)
        except ValueError as error:
            raise ValueError(f"{self._call}: {error}") from None
        check_replicas(self._call, self._ranks, numbers)


_pending: collections.deque[LateCheck] = collections.deque()


def run_late_checks() -> None:
    """Raise for a bad number in an earlier call, once."""
    while _pending and _pending[0].has_arrived():
        _pending.popleft().run()
