"""One rank's queries, ready to travel."""

import torch
from torch import Tensor

from lightning_gather._similarity import choose_vector_kernels, to_device
from lightning_gather.losses._maxsim._inputs import Texts


class OwnQueries:
    """Their ``(tokens, d)`` end to end, and on the CPU how many each has.

    A masked token becomes zero, and so adds nothing to a score. If the host holds the mask, only a
    query's first token is kept when masked, so that none is left without one.
    """

    def __init__(self, texts: Texts, dtype: torch.dtype, normalize: bool) -> None:
        (count, length, _), mask, device = texts.tokens.shape, texts.mask, texts.tokens.device
        self._shape, rows = texts.tokens.shape, texts.tokens.detach().flatten(0, 1)
        self.has_tokens = to_device(mask.any(1), device)
        self.lengths = torch.full((count,), length, device="cpu")
        self._kept: Tensor | None = None
        is_real = mask.reshape(-1)
        if mask.is_cpu and not mask.all():
            is_kept = mask.clone()
            is_kept[:, 0] |= ~mask.any(1)
            (kept,) = torch.where(is_kept.reshape(-1))
            self.lengths, is_real, self._kept = (
                is_kept.sum(1),
                is_real[kept],
                to_device(kept, device),
            )
            rows = rows.index_select(0, self._kept)
        self._is_real = to_device(is_real, device)[:, None]
        self._kernels = choose_vector_kernels("auto", rows, dtype, normalize)
        self._prepared = self._kernels.prepare(rows.where(self._is_real, 0), dtype, normalize)
        self.tokens = self._prepared.operand.values

    def pull_back(self, gradient: Tensor, factor: Tensor) -> Tensor:
        """From a gradient for ``tokens``, ``factor`` times that for the given ``(n, q, d)``."""
        gradient = gradient.view(self.tokens.shape).where(self._is_real, 0)
        gradient = self._kernels.pull_back(gradient, self._prepared, factor, None)
        if self._kept is not None:
            whole = gradient.new_zeros(self._shape).flatten(0, 1)
            gradient = whole.index_copy_(0, self._kept, gradient)
        return gradient.view(self._shape)
