"""Finds the terms of a loss that are means, and what each one divides by.

It walks back from the loss through sums, casts and constant factors. Each private name of
autograd's nodes that it needs stands here.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

_MEAN = 1  # torch's number for reduction="mean"
_MOST_NODES = 256
_MOST_ANCESTORS = 24
_CUTS = {f"{name}Backward0" for name in ("Select", "Slice", "Unbind", "Split", "SplitWithSizes")}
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


def find_means(loss: Tensor, rows: int) -> list[Mean]:
    """But for those of single samples, whose own count is no reason to weigh a rank."""
    means: dict[int, Mean] = {}
    waiting, nodes = [(loss.grad_fn, 1.0)], 0
    while waiting and (nodes := nodes + 1) <= _MOST_NODES:
        node, factor = waiting.pop()
        if node is None:
            continue
        if inputs := list(_linear_inputs(node, factor, rows)):
            waiting += inputs
        elif (mean := _as_mean(node, factor)) is not None:
            earlier = means.get(id(node))
            means[id(node)] = mean._replace(factor=factor + (earlier.factor if earlier else 0))
    alike = collections.defaultdict(list)
    for each in means.values():
        alike[type(each.node), each.factor].append(each.node)
    of_samples = {
        (kind, factor)
        for (kind, factor), terms in alike.items()
        if rows > 1 and not len(terms) % rows and _are_of_samples(terms, rows, abs(factor) != 1)
    }
    found = [x for x in means.values() if (type(x.node), x.factor) not in of_samples]
    return [] if waiting else found


def _are_of_samples(terms: list[Any], rows: int, are_averaged: bool) -> bool:
    """As many terms as rows may be one for each sample, or one for each head or view."""
    verdicts = (_reads_all_rows(each, rows) for each in terms)
    return any(each is False or (each is None and are_averaged) for each in verdicts)


def _reads_all_rows(node: Any, rows: int) -> bool | None:
    """False if it comes from one row that was cut out of the batch. None if no shape tells."""
    verdict = None
    for _ in range(_MOST_ANCESTORS):
        at = next((at for at, each in enumerate(_inputs(node)) if _is_activation(each)), None)
        if at is None:
            break
        shape = _shape_of_input(node, at)
        if len(shape) > 1 and shape[0] == 1:  # one sample's own forward pass, or a packed batch
            return None
        if len(shape) and shape[0] == rows:
            is_cut = type(node).__name__ in _CUTS and node._saved_dim == 0
            if is_cut and math.prod(node._input_metadata[0].shape) * rows == math.prod(shape):
                return False
            verdict = True
        node = _inputs(node)[at]
    return verdict


def _is_activation(node: Any) -> bool:
    while type(node).__name__ in ("TBackward0", "ToCopyBackward0"):  # as of a layer's weight
        node = _inputs(node)[0]
    return node is not None and type(node).__name__ != "AccumulateGrad"


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions]


def _linear_inputs(node: Any, factor: float, rows: int) -> Iterator[tuple[Any, float]]:
    name, inputs = type(node).__name__, _inputs(node)
    if name in _SUMS:
        yield inputs[0], factor
        yield from ((each, factor * _SUMS[name] * node._saved_alpha) for each in inputs[1:])
    elif name == "NegBackward0":
        yield inputs[0], -factor
    elif name == "RsubBackward1":
        yield inputs[0], -factor * node._saved_alpha
    elif name in _PASSED_THROUGH and _count_input(node, 0) <= _MOST_NODES:
        yield from ((each, factor) for each in inputs)
    elif name == "MeanBackward0":
        terms = _count_input(node, 0)
        is_stack = type(inputs[0]).__name__ == "StackBackward0" and len(_inputs(inputs[0])) == terms
        if is_stack and terms == rows:
            is_stack = rows > 1 and not _are_of_samples(_inputs(inputs[0]), rows, True)
        if is_stack or not _shape_of_input(node, 0):
            yield inputs[0], factor / terms
    elif name[:-1] in ("MulBackward", "DivBackward") and sum(x is not None for x in inputs) == 1:
        is_first = inputs[0] is not None
        constant = _read_number(node, "other" if is_first else "self")
        if constant and name[0] == "M":
            yield inputs[not is_first], factor * constant
        elif constant and is_first and not (constant == rows == 1 or _is_built_mean(node)):
            yield inputs[0], factor / constant


def _as_mean(node: Any, factor: float) -> Mean | None:
    name = type(node).__name__
    is_weighted = name in _WEIGHTED and node._saved_reduction == _MEAN
    if is_weighted or _is_label_smoothing(node):
        if (count := _read(node, "total_weight" if is_weighted else "other")) is None:
            return None
        return Mean(node, factor, count.item() if count.is_cpu else count.detach(), False)
    if rows := _rows_of_batch_mean(node):
        return Mean(node, factor, rows, True)
    is_mean = name == "MeanBackward0" or (name in _ELEMENTWISE and node._saved_reduction == _MEAN)
    if is_mean or (name == "MeanBackward1" and math.prod(node._input_metadata[0].shape) == 1):
        at = next(at for at, each in enumerate(_inputs(node)) if each is not None)
        return Mean(node, factor, _count_input(node, at), True)
    return None


def _is_built_mean(node: Any) -> bool:
    return _is_label_smoothing(node) or _rows_of_batch_mean(node) > 0


def _rows_of_batch_mean(node: Any) -> int:
    """``kl_div`` with "batchmean" sums products, and divides by their first dimension. Or 0."""
    if type(node).__name__ != "DivBackward0":
        return 0
    total = _inputs(node)[0]
    if type(total).__name__ != "SumBackward0" or not (shape := _shape_of_input(total, 0)):
        return 0
    terms = _inputs(total)[0]
    terms = _inputs(terms)[1] if type(terms).__name__ == "SubBackward0" else terms
    if type(terms).__name__ != "MulBackward0" or _inputs(node)[1] is not None:
        return 0
    rows = _read_number(node, "other")
    return int(shape[0]) if rows == shape[0] else 0


def _is_label_smoothing(node: Any) -> bool:
    """``cross_entropy`` builds that term from these operations, in this order."""
    for name in _SMOOTHING:
        if type(node).__name__ != name:
            return False
        node = _inputs(node)[0]
    node = _inputs(node)[0] if type(node).__name__ == "MulBackward0" else node  # class weights
    return type(node).__name__ == "LogSoftmaxBackward0"


def _read(node: Any, name: str) -> Any:
    """None for a tensor that a checkpoint would have to compute again."""
    saved = getattr(node, f"_raw_saved_{name}", None)
    return None if getattr(saved, "unpack_hook", None) else getattr(node, f"_saved_{name}")


def _read_number(node: Any, name: str) -> Any:
    """None unless the host has it."""
    if not isinstance(saved := _read(node, name), Tensor):
        return saved
    return saved.item() if saved.is_cpu and saved.numel() == 1 and not saved.is_complex() else None


def _shape_of_input(node: Any, at: int) -> Any:
    source, output = node.next_functions[at]
    return (0,) if source is None else source._input_metadata[output].shape


def _count_input(node: Any, at: int) -> int:
    return math.prod(_shape_of_input(node, at))
