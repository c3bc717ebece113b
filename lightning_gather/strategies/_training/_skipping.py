"""What lets a rank with no loss of its own join the backward pass, and leave no trace."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from lightning_gather._lightning import overridden


def zero_loss(tensors: Sequence[Tensor]) -> Tensor:
    """It reaches each of ``tensors``, which sets off DDP's hooks and the gathers' backward."""
    zeros = [tensor.reshape(-1)[:0].real.sum() for tensor in tensors]
    return sum((zero.float().to(zeros[0].device) for zero in zeros[1:]), zeros[0].float())


def reached(loss: Tensor | None, tensors: Sequence[Tensor]) -> list[int]:
    """The places of those ``tensors`` that get a gradient from ``loss``."""
    seen, waiting, leaves = set(), [None if loss is None else loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            waiting += [following for following, _ in node.next_functions]
    return [at for at, each in enumerate(tensors) if id(each) in leaves or each.grad_fn in seen]


def in_one_pass(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """A loss with the same gradients, whose backward pass holds only DDP's collectives.

    Those would otherwise come between the layers' own, in another order on a rank with no loss.
    """
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    pairs = zip(parameters, gradients, strict=True)
    terms = [
        (x * gradient.to_dense().conj()).real.sum() for x, gradient in pairs if gradient is not None
    ]
    return sum(terms[1:], terms[0])


@contextlib.contextmanager
def statistics_kept(model: nn.Module) -> Iterator[None]:
    """For the normalisation layers that are not joined over the ranks."""
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            tracks = getattr(layer, "track_running_stats", False) and layer.training
            is_joined = "_joins_ranks" in vars(layer) or isinstance(layer, nn.SyncBatchNorm)
            if tracks and not is_joined:
                # To put the buffers back afterwards would also undo DDP's broadcast of them.
                stack.enter_context(overridden(layer, "track_running_stats", False))
                if hasattr(layer, "momentum"):  # InstanceNorm updates them whatever it tracks
                    stack.enter_context(overridden(layer, "momentum", 0.0))
        yield
