"""The losses as modules that own their temperature."""

import math
import warnings

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lightning_gather.collectives._precision import accumulation_dtype
from lightning_gather.losses._functional import Impl, clip_loss
from lightning_gather.losses._inputs import check_positive, check_settings


class _TemperatureLoss(nn.Module):
    """Holds ``log_scale``, the log of 1 / temperature, under that key whether learned or not."""

    log_scale: Tensor

    def __init__(self, temperature: float, learn: bool, max_logit_scale: float | None) -> None:
        super().__init__()
        check_positive("temperature", temperature)
        if max_logit_scale is not None:
            check_positive("max_logit_scale", max_logit_scale)
        self.max_logit_scale = max_logit_scale
        log_scale = torch.tensor(-math.log(temperature))
        if not learn:
            self.register_buffer("log_scale", log_scale)
            return
        self.log_scale = nn.Parameter(log_scale)
        if max_logit_scale is not None and temperature < 1 / max_logit_scale:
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

    def _logit_scale(self) -> Tensor:
        # As in CLIP, the parameter itself is clamped. A clamp in the graph would leave it without
        # a gradient for good once a step had crossed the bound.
        self.log_scale.data.clamp_(max=self._largest_log_scale())
        return self.log_scale.to(accumulation_dtype(self.log_scale.dtype)).exp()

    def _largest_log_scale(self) -> float:
        if self.max_logit_scale is None or "log_scale" in dict(self.named_buffers()):
            return math.inf
        return math.log(self.max_logit_scale)


class CLIPLoss(_TemperatureLoss):
    """:func:`clip_loss` with a temperature of its own.

    Make it an attribute of your LightningModule, so that the optimiser and checkpoints find the
    temperature.

    Args:
        temperature: The starting value.
        learn_temperature: Whether ``log_scale`` is a parameter or a buffer.
        max_logit_scale: The bound on a learned 1 / temperature, or None for no bound.
        label_smoothing, normalize, group, impl: As for :func:`clip_loss`.

    Example:
        >>> loss = CLIPLoss(temperature=0.5)
        >>> loss(torch.eye(4), torch.eye(4)).item()  # doctest: +ELLIPSIS
        0.3407...
        >>> loss.temperature
        tensor(0.5000)
    """

    def __init__(
        self,
        temperature: float = 0.07,
        *,
        learn_temperature: bool = True,
        max_logit_scale: float | None = 100.0,
        label_smoothing: float = 0.0,
        normalize: bool = True,
        group: ProcessGroup | None = None,
        impl: Impl = "auto",
    ) -> None:
        super().__init__(temperature, learn_temperature, max_logit_scale)
        check_settings(label_smoothing, impl)
        self.label_smoothing = label_smoothing
        self.normalize = normalize
        self.group = group
        self.impl = impl

    def forward(self, a: Tensor, b: Tensor, ids: Tensor | None = None) -> Tensor:
        """The global loss for this rank's ``(n, d)`` pairs. Every rank must call this."""
        return clip_loss(
            a,
            b,
            self._logit_scale(),
            ids=ids,
            label_smoothing=self.label_smoothing,
            normalize=self.normalize,
            group=self.group,
            impl=self.impl,
        )
