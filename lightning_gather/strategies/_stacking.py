"""Lightning's ``self.all_gather`` on this package's protocol."""

import torch
from torch import Tensor

from lightning_gather._comm import CommContext
from lightning_gather._errors import GatherMismatchError, contrast

_CALL = "self.all_gather"


def gather_and_stack(comm: CommContext, tensor: Tensor, sync_grads: bool) -> Tensor:
    """Every rank's ``tensor`` along a new first dimension. Every rank must call this."""
    call = f"{_CALL}(sync_grads=True)" if sync_grads else _CALL
    by_rank = comm.all_gather(call, tensor, concat=False, differentiable=sync_grads, root="data")
    if len({(part.shape, part.dtype) for part in by_rank}) > 1:
        forms = (f"{part.dtype} of shape {tuple(part.shape)}" for part in by_rank)
        raise GatherMismatchError(
            f"{_CALL}: a tensor is {contrast(zip(comm.ranks, forms, strict=True))}, so it cannot "
            "be stacked. lightning_gather.all_gather joins different numbers of rows, which exact "
            "evaluation gives the ranks; exact_eval=False pads them with repeated samples instead."
        )
    return torch.stack(by_rank)
