"""The losses as functions, for models that own their temperature."""

from typing import Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather.collectives._precision import full_precision
from lightning_gather.collectives._routing import find_route
from lightning_gather.losses._batch import LocalPairs, Wanted, gather_batch
from lightning_gather.losses._graph import attach_gradients, needs_gradient
from lightning_gather.losses._inputs import (
    check_settings,
    checked_ids,
    checked_scale,
    paired_embeddings,
)
from lightning_gather.losses._softmax import symmetric_softmax

Impl = Literal["auto", "torch"]


@torch.compiler.disable
def clip_loss(
    a: Tensor,
    b: Tensor,
    logit_scale: float | Tensor,
    *,
    ids: Tensor | None = None,
    label_smoothing: float = 0.0,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """CLIP's loss over the pairs of all ranks: the mean cross-entropy of both directions.

    Every rank of the group must call this, with any number of pairs or none, and gets the global
    loss. Once DDP or FSDP has averaged over ranks, each parameter's gradient is that of one process
    on the joined batch. If you weight the loss, use the same weight on every rank.

    Args:
        a: ``(n, d)``. Row i matches row i of ``b``.
        b: ``(n, d)``. Only this side is gathered.
        logit_scale: 1 / temperature, the same on every rank.
        ids: ``(n,)`` integers that name the item behind each pair. Pairs with equal ids are left
            out of each other's negatives, across ranks too.
        label_smoothing: The share of each target that is spread over its candidates.
        normalize: Scale rows to unit length first.
        group: The ranks that share the batch. By default the strategy's, or else the world.
        impl: The tile kernels. ``"torch"`` pins the plain torch ones, which ``"auto"`` picks.

    Returns:
        A scalar in float32, or in float64 for such inputs.

    Example:
        >>> clip_loss(torch.eye(4), torch.eye(4), logit_scale=2.0)
        tensor(0.3408)
    """

    def check() -> LocalPairs:
        check_settings(label_smoothing, impl)
        own_a, own_b = paired_embeddings(a, b, normalize)
        return LocalPairs(own_a, own_b, checked_scale(logit_scale), checked_ids(ids, own_a.rows))

    inputs = a, b, logit_scale
    wanted = Wanted(*map(needs_gradient, inputs))
    call = f"clip_loss(label_smoothing={label_smoothing or 0}, normalize={bool(normalize)})"
    batch = gather_batch(find_route(group), call, check, wanted)
    with full_precision(batch.columns.device.type):
        loss, *gradients = symmetric_softmax(batch, wanted, label_smoothing)
    assert loss is not None
    # An empty rank cannot show that it is training, so it takes its peers' word, if it has any.
    is_training = any(batch.wanted_anywhere) or not len(batch.columns)
    return attach_gradients(loss, inputs, gradients) if is_training else loss
