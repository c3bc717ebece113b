"""Finds parameters that a step has changed differently on the ranks. DDP never looks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_gather._comm import CommContext
from lightning_gather._errors import GatherMismatchError, shorten
from lightning_gather._sharding import checksum
from lightning_gather._torch_internals import has_comm_hook

_CALL = "the check of the replicas"
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def check_replicas(comm: CommContext, model: Any) -> None:
    """Every rank must call this. With a reduction of the user's, as in local SGD, they may part."""
    if comm.size == 1 or not isinstance(model, DistributedDataParallel) or has_comm_hook(model):
        return
    sums = {
        name: _sum_of_bits(each)
        for name, each in model.module.named_parameters()
        if each.requires_grad and name not in model.parameters_to_ignore and _is_plain(each)
    }
    device = next((each.device for each in sums.values()), None)
    own = torch.stack([each.to(device) for each in sums.values()]).tolist() if sums else []
    if len(set(comm.handshake(_CALL, checksum(own)))) > 1:
        by_rank = comm.handshake(_CALL, dict(zip(sums, own, strict=True)))
        names = [name for name in by_rank[0] if len({each.get(name) for each in by_rank}) > 1]
        raise GatherMismatchError(
            f"The ranks' copies of {', '.join(shorten(names))} differ, so something has changed "
            "them from one rank's rows or random numbers. Broadcast such a change, or compute it "
            "from all_gather. For a draw in a step, use NumPy or pass seed_draws=False. For an "
            "Embedding's max_norm, renormalise the whole table after each step instead. To allow "
            "it, pass exact_train=False."
        )


def _is_plain(parameter: Tensor) -> bool:
    is_dense = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
    return is_dense and parameter.is_floating_point() and parameter.itemsize in _INTEGERS


def _sum_of_bits(parameter: Tensor) -> Tensor:
    """Integers wrap around, so no order of the additions changes it."""
    bits = parameter.detach().view(_INTEGERS[parameter.itemsize])
    return bits.sum(dtype=bits.dtype).long()
