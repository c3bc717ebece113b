"""The oracle: the losses as plain, dense code in one process."""

import torch
import torch.nn.functional as F


def dense_clip_loss(a, b, logit_scale, ids=None, label_smoothing=0.0, normalize=True):
    if normalize:
        a, b = F.normalize(a), F.normalize(b)
    logits = logit_scale * a @ b.T
    if ids is None:
        targets = torch.arange(len(a))
        return sum(
            F.cross_entropy(side, targets, label_smoothing=label_smoothing) / 2
            for side in (logits, logits.T)
        )
    total = 0
    for side in (logits, logits.T):
        for row, scores in enumerate(side):
            visible = torch.cat([scores[row : row + 1], scores[ids != ids[row]]])
            total += F.cross_entropy(visible, torch.tensor(0), label_smoothing=label_smoothing)
    return total / (2 * len(a))


def value_and_gradients(loss, a, b, scale, frozen=(), **options):
    """The loss, and the gradients of a, b and the scale; None for those named in ``frozen``."""
    scale_dtype = torch.promote_types(a.dtype, torch.float32)
    inputs = {"a": a.clone(), "b": b.clone(), "scale": torch.tensor(scale, dtype=scale_dtype)}
    for name, tensor in inputs.items():
        tensor.requires_grad_(name not in frozen)
    value = loss(*inputs.values(), **options)
    value.backward()
    return [value.detach(), *(tensor.grad for tensor in inputs.values())]
