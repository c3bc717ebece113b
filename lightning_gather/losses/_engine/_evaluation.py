"""The frame around every loss: check, gather, score, and join the autograd graph."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import current_step, get_context
from lightning_gather._precision import full_precision
from lightning_gather._similarity import Impl
from lightning_gather.losses._engine._description import LossInputs
from lightning_gather.losses._engine._global_batch import GlobalBatch
from lightning_gather.losses._engine._graph import Outcome, attach_gradients
from lightning_gather.losses._engine._local_batch import LocalBatch
from lightning_gather.losses._engine._numbers import run_late_checks


def evaluate(
    name: str,
    describe: Callable[[], LossInputs],
    score: Callable[[GlobalBatch], Outcome],
    impl: Impl,
    group: ProcessGroup | None,
    stats: Iterable[str] = (),
    **agreed: object,
) -> Any:
    """The global loss, or with ``stats`` the loss and those. Every rank must call this.

    An exception in ``describe`` is raised on every rank, and so is a difference in ``agreed``.
    ``score`` gets a batch that has rows.
    """
    call = f"{name}({', '.join(map('{}={}'.format, agreed, agreed.values()))})"
    comm, step = get_context(group), current_step()
    with full_precision("cpu"):  # its autocast cannot join tensors of the other half dtype
        with comm.preparing(call):
            run_late_checks()
            inputs = describe().without_rows() if step.leaves_out_rows() else describe()
            local = LocalBatch(inputs, impl)
        batch = GlobalBatch(comm, call, local)
        if batch.size and (isinstance(batch.poison, Tensor) or not math.isnan(batch.poison)):
            with full_precision(batch.like.device.type):
                loss, gradients, values = score(batch)
        else:  # NaN gradients too, so that a gradient scaler skips the step on every rank
            value = batch.like.sum() + batch.poison
            loss, gradients = value.clone(), dict.fromkeys(local.meta.needs_gradient, value)
            values = dict.fromkeys(stats, value)
    # A rank with no rows has no `requires_grad` to go by, so it follows the other ranks.
    if not batch.size or any(map(any, batch.meta.needs_gradient.values())):
        vectors = {
            name: source.vectors
            for name, source in inputs.sources.items()
            if name in local.meta.needs_gradient
        }
        loss = attach_gradients(loss, gradients, vectors, inputs.numbers, step)
    if local.prepared and loss.requires_grad:
        step.has_loss_rows = True
    if batch.late_check:
        batch.late_check.follow(loss)
    return (loss, values) if stats else loss
