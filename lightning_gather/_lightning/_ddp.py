"""What stand-in steps need of torch's ``DistributedDataParallel`` and of Lightning's strategy."""

import contextlib
from datetime import timedelta

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning_gather._lightning._names import overridden, require, wrapped


def group_timeout(strategy: object) -> timedelta | None:
    return getattr(strategy, "_timeout", None)


def returns_state_to_parent(strategy: object) -> bool:
    """Under spawn and fork, the launcher takes rank 0's ``state_dict`` back after a fit."""
    return hasattr(getattr(strategy, "launcher", None), "update_main_process_results")


def layers_left_unconverted(strategy: object) -> contextlib.AbstractContextManager[None]:
    """``Trainer(sync_batchnorm=True)`` would replace subclasses too, and refuses CPU ranks."""
    return overridden(strategy, "_layer_sync", None)


def sync_buffers(model: Module | None) -> None:
    """Do now the broadcast that DDP would make in its next forward pass, if any."""
    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        require(model, "_sync_buffers")
        model._sync_buffers()
        model.require_forward_param_sync = False


def buffers_taken_from(model: Module | None, rank: int) -> contextlib.AbstractContextManager[None]:
    """DDP gives all ranks the buffers of rank 0, which stand still once that rank has run out."""
    if not rank or not isinstance(model, DistributedDataParallel):
        return contextlib.nullcontext()
    return wrapped(model, "_sync_module_buffers", lambda broadcast, _: broadcast(rank))
