"""Keeps a repeated training batch out of the statistics of normalisation layers.

``self.log``, the gathers, the losses and the callbacks ask ``current_step()`` themselves.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_gather._lightning import overridden


@contextlib.contextmanager
def statistics_kept(model: nn.Module, is_step_void: Callable[[], bool]) -> Iterator[None]:
    """``is_step_void()`` says afterwards whether no rank at all had rows."""
    earlier: list[tuple[Tensor, Tensor]] = []
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.SyncBatchNorm):
                # In a smaller group, every rank might stand in and leave it with no rows.
                if layer.training and layer.process_group is None:
                    forward = functools.partial(_sync_without_rows, layer, layer.forward)
                    stack.enter_context(overridden(layer, "forward", forward))
                    earlier += [(each, each.clone()) for each in layer.buffers()]
            elif getattr(layer, "track_running_stats", False) and layer.training:
                # To put the buffers back afterwards would also undo DDP's broadcast of them.
                stack.enter_context(overridden(layer, "track_running_stats", False))
                if hasattr(layer, "momentum"):  # InstanceNorm updates them whatever it tracks
                    stack.enter_context(overridden(layer, "momentum", 0.0))
        yield
    for buffer, value in earlier if is_step_void() else ():
        buffer.copy_(value)


def buffers_taken_from(model: nn.Module, rank: int) -> contextlib.AbstractContextManager[None]:
    """DDP gives all ranks the buffers of rank 0, which stand still once that rank has run out."""
    if not rank or not isinstance(model, nn.parallel.DistributedDataParallel):
        return contextlib.nullcontext()
    broadcast = model._sync_module_buffers
    return overridden(model, "_sync_module_buffers", lambda _: broadcast(rank))


def has_sync_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(each, nn.SyncBatchNorm) and each.training for each in model.modules())


def _sync_without_rows(
    layer: nn.SyncBatchNorm, forward: Callable[[Tensor], Tensor], rows: Tensor
) -> Tensor:
    """Join the layer's collectives with no rows, and give the next layer finite ones."""
    # With no rows torch sends its statistics in the input's dtype, and else in float32 at least.
    nothing = forward(rows[:0].to(torch.promote_types(rows.dtype, torch.float32)))
    normalized = F.group_norm(rows.to(nothing.dtype), 1)
    for parameter in layer.parameters():  # DDP waits for their gradients
        normalized = normalized + parameter[:0].sum()
    return torch.cat([nothing, normalized]).to(rows.dtype)
