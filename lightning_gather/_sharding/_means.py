"""Finds the terms of a loss that are means, and what each one divides by.

It walks back from the loss through sums, casts and constant factors. Each private name of
autograd's nodes that it needs stands here.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

_MEAN = 1  # torch's number for reduction="mean"
_MOST_NODES = 256
_SUMS = {"AddBackward0": 1.0, "AddBackward1": 1.0, "SubBackward0": -1.0, "SubBackward1": -1.0}
_PASSED_THROUGH = {
    f"{name}Backward{variant}"
    for name in ("ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze", "Stack", "Sum")
    for variant in "01"
}
_ELEMENTWISE = {
    f"{name}Backward0"
    for name in (
        "MseLoss",
        "SmoothL1Loss",
        "HuberLoss",
        "SoftMarginLoss",
        "BinaryCrossEntropy",
        "BinaryCrossEntropyWithLogits",
    )
}
_SMOOTHING = "DivBackward0", "SumBackward0", "MaskedFillBackward0", "NegBackward0", "SumBackward1"
_WEIGHTED = {"NllLossBackward0", "NllLoss2DBackward0"}


class Mean(NamedTuple):
    node: Any
    factor: float  # with which it enters the loss
    denominator: float | Tensor  # a tensor if it lies on a device
    is_plain: bool  # it counts elements, which may be those of one row


def find_means(loss: Tensor) -> list[Mean]:
    means: dict[int, Mean] = {}
    waiting, nodes = [(loss.grad_fn, 1.0)], 0
    while waiting and (nodes := nodes + 1) <= _MOST_NODES:
        node, factor = waiting.pop()
        if node is None:
            continue
        if (mean := _as_mean(node, factor)) is not None:
            earlier = means.get(id(mean.node))
            total = mean.factor + (earlier.factor if earlier else 0)
            means[id(mean.node)] = mean._replace(factor=total)
        else:
            waiting += _linear_inputs(node, factor)
    return [] if waiting else list(means.values())


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions]


def _linear_inputs(node: Any, factor: float) -> Iterator[tuple[Any, float]]:
    name, inputs = type(node).__name__, _inputs(node)
    if name in _SUMS:
        yield inputs[0], factor
        yield from ((each, factor * _SUMS[name] * node._saved_alpha) for each in inputs[1:])
    elif name == "NegBackward0":
        yield inputs[0], -factor
    elif name in _PASSED_THROUGH and _count_input(node, 0) <= _MOST_NODES:
        yield from ((each, factor) for each in inputs)
    elif name[:-1] in ("MulBackward", "DivBackward") and sum(x is not None for x in inputs) == 1:
        is_first = inputs[0] is not None
        if name[0] == "D" and not is_first:
            return
        constant = node._saved_other if is_first else node._saved_self
        if isinstance(constant, Tensor) and not (constant.is_cpu and constant.numel() == 1):
            return
        if isinstance(constant, Tensor) and constant.is_complex():
            return
        if constant := float(constant):
            yield inputs[not is_first], factor * constant if name[0] == "M" else factor / constant


def _as_mean(node: Any, factor: float) -> Mean | None:
    name = type(node).__name__
    is_weighted = name in _WEIGHTED and node._saved_reduction == _MEAN
    if is_weighted or _is_label_smoothing(node):
        count = node._saved_total_weight if is_weighted else node._saved_other
        return Mean(node, factor, count.item() if count.is_cpu else count.detach(), False)
    is_mean = name == "MeanBackward0" or (name in _ELEMENTWISE and node._saved_reduction == _MEAN)
    if is_mean or (name == "MeanBackward1" and math.prod(node._input_metadata[0].shape) == 1):
        at = next(at for at, each in enumerate(_inputs(node)) if each is not None)
        return Mean(node, factor, _count_input(node, at), True)
    return None


def _is_label_smoothing(node: Any) -> bool:
    """``cross_entropy`` builds that term from these operations, in this order."""
    for name in _SMOOTHING:
        if type(node).__name__ != name:
            return False
        node = _inputs(node)[0]
    node = _inputs(node)[0] if type(node).__name__ == "MulBackward0" else node  # class weights
    return type(node).__name__ == "LogSoftmaxBackward0"


def _count_input(node: Any, at: int) -> int:
    """From the graph's own record. To ask a saved tensor could make a checkpoint recompute it."""
    source, output = node.next_functions[at]
    return 0 if source is None else math.prod(source._input_metadata[output].shape)
