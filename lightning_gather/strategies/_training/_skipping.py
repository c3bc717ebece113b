"""A loss of zero for a rank whose step returned None, so that it joins the backward pass."""

import contextlib
from collections.abc import Callable, Sequence

from torch import Tensor

from lightning_gather._comm import CommContext


def collective_counter(comm: CommContext) -> Callable[[], int]:
    """Gives a number that grows with each collective among these ranks, whoever makes it."""
    counters = []
    for channel in filter(None, (comm.host, comm.accelerator)):
        with contextlib.suppress(RuntimeError):  # gloo and NCCL count, but not every backend does
            channel.group._get_sequence_number_for_group()
            counters.append(channel.group._get_sequence_number_for_group)
    return lambda: sum(count() for count in counters)


def zero_loss(tensors: Sequence[Tensor]) -> Tensor:
    """It reaches each of ``tensors``, which sets off DDP's hooks and the gathers' backward."""
    zeros = [tensor.reshape(-1)[:0].real.sum() for tensor in tensors]
    return sum((zero.float().to(zeros[0].device) for zero in zeros[1:]), zeros[0].float())


def reached_parameters(loss: Tensor, parameters: Sequence[Tensor]) -> list[int]:
    """The places of those ``parameters`` that get a gradient from ``loss``."""
    seen, waiting, leaves = set(), [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            waiting += [following for following, _ in node.next_functions]
    return [index for index, parameter in enumerate(parameters) if id(parameter) in leaves]
