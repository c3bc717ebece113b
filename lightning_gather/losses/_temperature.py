"""What the loss modules share: a temperature, and the options of every loss."""

import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lightning_gather._precision import accumulation_dtype
from lightning_gather._similarity import Impl, check_impl
from lightning_gather.losses._inputs import check_positive


class TemperatureLoss(nn.Module):
    """Holds ``log_scale``, the log of 1 / temperature, under that key whether learned or not."""

    _never_sharded = True  # see strategies/_sharded_models.py
    log_scale: Tensor

    def __init__(
        self,
        temperature: float,
        learn: bool,
        max_logit_scale: float | None,
        normalize: bool,
        group: ProcessGroup | None,
        impl: Impl,
    ) -> None:
        super().__init__()
        check_impl(impl)
        check_positive("temperature", temperature)
        if max_logit_scale is not None:
            check_positive("max_logit_scale", max_logit_scale)
        self.max_logit_scale = max_logit_scale
        self.learn_temperature = learn
        self.normalize = normalize
        self.group = group
        self.impl = impl
        self._starting_values: dict[str, float] = {}
        self._store("log_scale", -math.log(temperature))
        if learn and max_logit_scale is not None and temperature < 1 / max_logit_scale:
            warnings.warn(
                f"temperature={temperature} is below 1 / max_logit_scale, so it starts at "
                f"{1 / max_logit_scale:g}. Raise max_logit_scale to allow it.",
                stacklevel=3,
            )

    @property
    def temperature(self) -> Tensor:
        """The temperature in effect, as a detached scalar for logging."""
        log_scale = self.log_scale.detach().to(accumulation_dtype(self.log_scale.dtype))
        return (-log_scale.clamp(max=self._largest_log_scale())).exp()

    def reset_parameters(self) -> None:
        """Return to the starting values, as a module made on the meta device must."""
        for name, value in self._starting_values.items():
            nn.init.constant_(getattr(self, name), value)

    def _store(self, name: str, value: float) -> None:
        self._starting_values[name] = value
        stored = torch.tensor(value)
        if _is_too_narrow(stored.dtype):
            stored = torch.tensor(value, dtype=torch.float32)
        if self.learn_temperature:
            self.register_parameter(name, nn.Parameter(stored))
        else:
            self.register_buffer(name, stored)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Every cast of a module comes here. One to half precision leaves our numbers float32."""
        own = [getattr(self, name) for name in self._starting_values]
        own += [each.grad for each in own]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            is_cast = converted.dtype != tensor.dtype and _is_too_narrow(converted.dtype)
            if is_cast and any(tensor is each for each in own):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)

    def _options(self) -> dict[str, Any]:
        return {"normalize": self.normalize, "group": self.group, "impl": self.impl}

    def _logit_scale(self) -> Tensor:
        # As in CLIP, the parameter itself is clamped. A clamp in the graph would leave it without
        # a gradient for good once a step had crossed the bound.
        log_scale = self.log_scale
        if (bound := self._largest_log_scale()) < math.inf:
            _clamp_master_weight(log_scale, bound)
            if torch.compiler.is_compiling():
                log_scale = _clamp_unseen(log_scale, bound)
            else:
                log_scale.data.clamp_(max=bound)
        return log_scale.to(accumulation_dtype(log_scale.dtype)).exp()

    def _largest_log_scale(self) -> float:
        if self.max_logit_scale is None or not self.learn_temperature:
            return math.inf
        return math.log(self.max_logit_scale)


@torch.library.custom_op(
    "lightning_gather::clamp_unseen", mutates_args=(), schema="(Tensor x, float bound) -> Tensor"
)
def _clamp_unseen(parameter: Tensor, bound: float) -> Tensor:
    """Clamp it in place, and return a copy. To repeat this write changes nothing.

    The compiler would count a write to ``.data`` as a new version of the parameter, which fails a
    backward pass that has saved it.
    """
    return parameter.data.clamp_(max=bound).clone()


_clamp_unseen.register_fake(lambda parameter, bound: torch.empty_like(parameter))
_clamp_unseen.register_autograd(lambda ctx, gradient: (gradient, None))


def _is_too_narrow(dtype: torch.dtype) -> bool:
    """bfloat16 would move a temperature by up to 2%, and round its small updates away.

    DeepSpeed needs one dtype for all parameters, and steps a float32 copy of its own.
    """
    deepspeed = sys.modules.get("deepspeed.comm")
    return dtype.itemsize < 4 and not (deepspeed and deepspeed.is_initialized())


def _clamp_master_weight(parameter: Any, bound: float) -> None:
    """DeepSpeed's optimiser steps a float32 copy, and then overwrites the parameter with it.

    Each rank clamps its own shard of that copy, which needs no communication.
    """
    if hasattr(parameter, "_z3_optimizer") and parameter.requires_grad:  # ZeRO-3
        from deepspeed import utils  # type: ignore

        shard = utils.safe_get_local_fp32_param(parameter).detach()
        utils.safe_set_local_fp32_param(parameter, shard.clamp(max=bound))
    elif (mapping := getattr(parameter, "_hp_mapping", None)) is not None:  # ZeRO-1 and ZeRO-2
        mapping.get_hp_fragment().data.clamp_(max=bound)
