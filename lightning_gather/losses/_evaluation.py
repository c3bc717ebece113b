"""The frame around every loss: check, gather, run a core, and join the autograd graph."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import current_step, get_context
from lightning_gather._precision import full_precision
from lightning_gather.losses._batch import Batch, gather_batch
from lightning_gather.losses._graph import Outcome, attach_gradients
from lightning_gather.losses._share import Offer, Settings, Share


def evaluate(
    name: str,
    describe: Callable[[], Share],
    core: Callable[[Batch], Outcome],
    settings: Settings,
    group: ProcessGroup | None,
    **agreed: object,
) -> Tensor:
    """The global loss. Every rank must call this, with equal options in ``agreed``.

    An exception in ``describe`` is raised on every rank. ``core`` gets a batch that has rows and
    is finite.
    """
    agreed["normalize"] = bool(settings.normalize)
    call = f"{name}({', '.join(f'{key}={value}' for key, value in agreed.items())})"
    with full_precision("cpu"):  # its autocast cannot join tensors of the other half dtype
        batch = gather_batch(get_context(group), call, lambda: Offer(_own(describe()), settings))
    facts, inputs, columns = batch.anywhere, batch.offer.inputs, batch.logits.columns
    is_finite = batch.is_finite
    if is_finite and batch.size:
        with full_precision(columns.values.device.type):
            outcome = core(batch)
    else:  # NaN gradients too, so that a gradient scaler skips the step on every rank
        value = columns.values.new_full((), 0.0 if is_finite else math.nan, dtype=columns.dtype)
        outcome = Outcome(value.clone(), [value] * len(inputs))
    # An empty rank cannot show that it is training, so it takes its peers' word, if it has any.
    wanted = facts.wants_rows, facts.wants_columns, facts.wants_negatives
    is_training = any(wanted) or facts.wants_scale or facts.wants_bias or not batch.size
    return attach_gradients(outcome, inputs) if is_training else outcome.loss


def _own(share: Share) -> Share:
    if not current_step().is_stand_in:
        return share
    return Share(*(each[:0] if isinstance(each, Tensor) else each for each in share))
