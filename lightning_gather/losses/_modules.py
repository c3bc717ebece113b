"""The losses as modules that own their temperature."""

import math
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._similarity import Impl
from lightning_gather.losses._directions import DEFAULT_DIRECTIONS, PartitionMode, Recipe
from lightning_gather.losses._functional import (
    clip_loss,
    nt_xent_loss,
    siglip_loss,
    supcon_loss,
)
from lightning_gather.losses._info_nce import info_nce_loss
from lightning_gather.losses._inputs import check_smoothing
from lightning_gather.losses._temperature import TemperatureLoss


class CLIPLoss(TemperatureLoss):
    """``clip_loss`` with a temperature of its own.

    Make it an attribute of your LightningModule, so that the optimiser and checkpoints find the
    temperature.

    Args:
        temperature: The starting value.
        learn_temperature: Whether ``log_scale`` is a parameter or a buffer.
        max_logit_scale: The bound on a learned 1 / temperature, or None for no bound.
        label_smoothing, normalize, group, impl, return_stats: As for ``clip_loss``.

    Examples:
        >>> import torch
        >>> loss = CLIPLoss(temperature=0.5)
        >>> loss(torch.eye(4), torch.eye(4)).item()  # doctest: +ELLIPSIS
        0.3407...
        >>> loss.temperature
        tensor(0.5000)
    """

    return_stats = False  # for modules that were pickled without it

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
        return_stats: bool = False,
    ) -> None:
        super().__init__(temperature, learn_temperature, max_logit_scale, normalize, group, impl)
        check_smoothing(label_smoothing)
        self.label_smoothing = label_smoothing
        self.return_stats = return_stats

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        ids: Tensor | Sequence[str] | None = None,
        *,
        weights: Tensor | None = None,
    ) -> Any:
        """The global loss for this rank's ``(n, d)`` pairs. Every rank must call this."""
        return clip_loss(
            a,
            b,
            self._logit_scale(),
            ids=ids,
            weights=weights,
            label_smoothing=self.label_smoothing,
            return_stats=self.return_stats,
            **self._options(),
        )


class SigLIPLoss(TemperatureLoss):
    """``siglip_loss`` with a temperature and a bias of its own.

    ``bias`` is the starting value of ``logit_bias``, which is learned if the temperature is. The
    other arguments are those of ``CLIPLoss``.
    """

    logit_bias: Tensor

    def __init__(
        self,
        temperature: float = 0.1,
        *,
        bias: float = -10.0,
        learn_temperature: bool = True,
        max_logit_scale: float | None = 100.0,
        normalize: bool = True,
        group: ProcessGroup | None = None,
        impl: Impl = "auto",
    ) -> None:
        super().__init__(temperature, learn_temperature, max_logit_scale, normalize, group, impl)
        if not (isinstance(bias, Real) and math.isfinite(bias)):
            raise ValueError(f"bias must be a finite number, but got {bias!r}.")
        self._store("logit_bias", float(bias))

    def forward(self, a: Tensor, b: Tensor, ids: Tensor | Sequence[str] | None = None) -> Tensor:
        """The global loss for this rank's ``(n, d)`` pairs. Every rank must call this."""
        return siglip_loss(a, b, self._logit_scale(), self.logit_bias, ids=ids, **self._options())


class InfoNCELoss(TemperatureLoss):
    """``info_nce_loss`` with a temperature of its own, and ``CLIPLoss``'s arguments.

    The function's settings go to the constructor, and its tensors to the call.
    """

    # For modules that were pickled without them.
    in_batch = True
    directions: Collection[str] = DEFAULT_DIRECTIONS
    partition_mode: PartitionMode = "joint"
    false_negative_margin: float | None = None
    return_stats = False

    def __init__(
        self,
        temperature: float = 0.05,
        *,
        learn_temperature: bool = False,
        max_logit_scale: float | None = 100.0,
        label_smoothing: float = 0.0,
        normalize: bool = True,
        group: ProcessGroup | None = None,
        impl: Impl = "auto",
        in_batch: bool = True,
        directions: Collection[str] = DEFAULT_DIRECTIONS,
        partition_mode: PartitionMode = "joint",
        false_negative_margin: float | None = None,
        return_stats: bool = False,
    ) -> None:
        super().__init__(temperature, learn_temperature, max_logit_scale, normalize, group, impl)
        check_smoothing(label_smoothing)
        Recipe(directions, partition_mode, in_batch, false_negative_margin).check()
        self.label_smoothing = label_smoothing
        self.in_batch = in_batch
        self.directions = tuple(directions)
        self.partition_mode = partition_mode
        self.false_negative_margin = false_negative_margin
        self.return_stats = return_stats

    def forward(
        self,
        queries: Tensor,
        documents: Tensor,
        negatives: Tensor | None = None,
        ids: Tensor | Sequence[str] | None = None,
        negative_ids: Tensor | Sequence[Any] | None = None,
        *,
        query_ids: Tensor | Sequence[str] | None = None,
        shared_negatives: Tensor | None = None,
        guide: Sequence[Tensor] | None = None,
        weights: Tensor | None = None,
        log_q: Tensor | None = None,
        negative_log_q: Tensor | None = None,
        shared_log_q: Tensor | None = None,
    ) -> Any:
        """The global loss for this rank's pairs and hard negatives. Every rank must call this."""
        return info_nce_loss(
            queries,
            documents,
            self._logit_scale(),
            negatives=negatives,
            ids=ids,
            negative_ids=negative_ids,
            query_ids=query_ids,
            shared_negatives=shared_negatives,
            guide=guide,
            weights=weights,
            log_q=log_q,
            negative_log_q=negative_log_q,
            shared_log_q=shared_log_q,
            label_smoothing=self.label_smoothing,
            in_batch=self.in_batch,
            directions=self.directions,
            partition_mode=self.partition_mode,
            false_negative_margin=self.false_negative_margin,
            return_stats=self.return_stats,
            **self._options(),
        )


class NTXentLoss(TemperatureLoss):
    """``nt_xent_loss`` with a temperature of its own, and ``CLIPLoss``'s arguments."""

    def __init__(
        self,
        temperature: float = 0.1,
        *,
        learn_temperature: bool = False,
        max_logit_scale: float | None = 100.0,
        normalize: bool = True,
        group: ProcessGroup | None = None,
        impl: Impl = "auto",
    ) -> None:
        super().__init__(temperature, learn_temperature, max_logit_scale, normalize, group, impl)

    def forward(self, view1: Tensor, view2: Tensor) -> Tensor:
        """The global loss for this rank's ``(n, d)`` views. Every rank must call this."""
        return nt_xent_loss(view1, view2, self._logit_scale(), **self._options())


class SupConLoss(TemperatureLoss):
    """``supcon_loss`` with a temperature of its own, and ``CLIPLoss``'s arguments."""

    def __init__(
        self,
        temperature: float = 0.1,
        *,
        learn_temperature: bool = False,
        max_logit_scale: float | None = 100.0,
        normalize: bool = True,
        group: ProcessGroup | None = None,
        impl: Impl = "auto",
    ) -> None:
        super().__init__(temperature, learn_temperature, max_logit_scale, normalize, group, impl)

    def forward(self, features: Tensor, labels: Tensor | Sequence[str]) -> Tensor:
        """The global loss for this rank's labelled features. Every rank must call this."""
        return supcon_loss(features, labels, self._logit_scale(), **self._options())
