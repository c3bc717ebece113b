"""Weighs each rank's loss by its share of a count, which the ranks exchange.

DDP averages the ranks' gradients. With rank r's mean times ``count_r * W / count``, that average is
the gradient of the mean over all. The weights sum to W, so a global loss keeps its gradient.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, StepState
from lightning_gather._sharding._means import Mean, find_means

# Tiny but not zero, because our losses' backward pass divides by the weight.
_NEGLIGIBLE_WEIGHT = 2.0**-60
_CORRECTED = "lightning_gather.weighed"


class Count(NamedTuple):
    """What one rank tells the others of its loss."""

    rows: int | None  # None unless it has a loss on a batch of its own
    is_stated: bool  # by set_batch_size
    means: list[Any]  # of each: its kind, its factor, and its count unless that is on a device


class Weighing:
    """Of one backward pass. Exchange ``own`` among the ranks, and then call ``apply``."""

    def __init__(
        self, comm: CommContext, loss: Tensor | None, rows: int | None, is_stated: bool
    ) -> None:
        self._comm, self._means = comm, []
        if comm.size > 1 and loss is not None and rows is not None and not is_stated:
            self._means = find_means(loss, rows)
        self.own = Count(rows, is_stated, [_describe(each) for each in self._means])
        self.undo = contextlib.ExitStack()  # for a graph that is used again

    def apply(self, counts: Sequence[Count], state: StepState) -> None:
        """Set the step's weight, and have the backward pass correct it for each mean.

        Every rank must call this.
        """
        ranks, rows = self._comm.size, self.own.rows
        real = [each for each in counts if each.rows is not None]
        total = sum(each.rows or 0 for each in real)
        if rows is None:
            state.loss_weight = 0.0
        elif not total:
            state.loss_weight = ranks / len(real)
        else:
            least = _NEGLIGIBLE_WEIGHT if state.has_loss_rows else 0.0
            state.loss_weight = rows * ranks / total or least
        kinds = {tuple(kind for kind, *_ in each.means) for each in real}
        if len(kinds) != 1 or any(each.is_stated for each in real):
            return
        on_device = []
        for at, by_rank in enumerate(zip(*(each.means for each in real), strict=True)):
            _, factors, sizes, are_plain = zip(*by_rank, strict=True)
            if len(set(factors)) > 1 or (are_plain[0] and len(set(sizes)) == 1):
                continue
            if None in sizes:
                on_device.append(at)
            elif rows and sum(sizes):
                self._correct(at, self._means[at].denominator * ranks / sum(sizes), state)
        if on_device:
            self._correct_on_device(on_device, state)

    def _correct_on_device(self, places: list[int], state: StepState) -> None:
        comm = self._comm
        counts: list[Any] = [self._means[at].denominator for at in places] if self._means else []
        if counts:
            own = torch.stack([torch.as_tensor(each).float() for each in counts])
        else:
            channel = comm.accelerator or comm.header_channel
            own = torch.zeros(len(places), dtype=torch.float32, device=channel.device)
        totals = comm.all_reduce(own.clone())
        if self.own.rows:
            weights = (own * comm.size / totals).where(totals > 0, state.loss_weight)
            for at, weight in zip(places, weights.unbind(), strict=True):
                self._correct(at, weight, state)

    def _correct(self, at: int, weight: float | Tensor, state: StepState) -> None:
        factor, node = weight / state.loss_weight, self._means[at].node
        # Two losses of one step may share a term.
        if (isinstance(factor, Tensor) or factor != 1) and _CORRECTED not in node.metadata:

            def scale(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
                return tuple(x if x is None else (x * factor).to(x.dtype) for x in gradients)

            node.metadata[_CORRECTED] = True
            self.undo.callback(node.metadata.pop, _CORRECTED)
            self.undo.callback(node.register_prehook(scale).remove)


def _describe(mean: Mean) -> list[Any]:
    count = None if isinstance(mean.denominator, Tensor) else mean.denominator
    return [type(mean.node).__name__, mean.factor, count, mean.is_plain]
