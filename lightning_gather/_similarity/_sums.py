"""What the first pass over the tiles adds up for each softmax."""

import torch
from torch import Tensor

# The rows of `Softmax.sums`. All but the first are plain sums, which exist only on request.
LOG_SUM = 0  # the log-sum-exp of the visible logits
TARGET_COUNT, TARGET_LOGITS = 1, 2  # the number of pairs that have a target, and their logits' sum
REACHED = -1  # above 0 if some visible logit reaches `Softmax.to_beat`


def hidden_logit(dtype: torch.dtype) -> float:
    """Finite, since it may be a maximum, and far enough from overflow to be added a few times."""
    return torch.finfo(dtype).min / 8


def new_sums(like: Tensor, softmaxes: int, length: int, *, targets: bool, to_beat: bool) -> Tensor:
    """``(softmaxes, k, length)`` sums over no pair."""
    sums = like.new_full((softmaxes, 1 + 2 * targets + to_beat, length), hidden_logit(like.dtype))
    if targets or to_beat:
        sums[:, 1:].zero_()
    return sums


def log_sum(logits: Tensor, dim: int, spare: Tensor | None = None) -> Tensor:
    """``logsumexp`` in base 2. A CPU's ``exp``, unlike ``exp2``, crawls where it underflows."""
    largest = logits.amax(dim, keepdim=True)
    shifted = torch.sub(logits, largest, out=spare)
    return shifted.exp2_().sum(dim).log2_().add_(largest.squeeze(dim))
