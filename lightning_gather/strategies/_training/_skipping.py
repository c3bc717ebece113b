"""A loss of zero for a rank whose step returned None, so that it joins the backward pass."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lightning_gather._comm import CommContext
from lightning_gather._torch_internals import count_collectives


def collective_counter(comm: CommContext) -> Callable[[], int]:
    """Gives a number that grows with each collective among these ranks, whoever makes it."""
    groups = [channel.group for channel in filter(None, (comm.host, comm.accelerator))]
    return lambda: sum(count_collectives(group) or 0 for group in groups)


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
