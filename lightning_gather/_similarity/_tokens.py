"""Texts with a vector for each token: their masks, and their form without padding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def checked_mask(name: str, mask: Any, tokens: Tensor) -> Tensor | None:
    """``mask`` as booleans, one for each vector of ``tokens``. It may stay on the CPU."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got a {type(mask).__name__}.")
    if not len(tokens) and not mask.numel():
        return None
    if mask.is_floating_point() or mask.is_complex():  # an additive mask would be read in reverse
        raise TypeError(
            f"{name} must hold booleans or integers, 0 for padding, but got {mask.dtype}."
        )
    if mask.shape != tokens.shape[:-1]:
        raise ValueError(
            f"{name} must have shape {tuple(tokens.shape[:-1])}, an entry for each token, "
            f"but got {tuple(mask.shape)}."
        )
    return mask.bool() if mask.is_cpu else mask.to(tokens.device, torch.bool)


def starts_of(lengths: Tensor) -> Tensor:
    """Where each of some spans begins if they lie end to end, and where the last one ends."""
    return F.pad(lengths.cumsum(0), (1, 0))


def sum_spans(rows: Tensor, starts: Tensor) -> Tensor:
    """The sum of each span of ``rows``. They add in order, so equal columns get equal sums.

    The last span runs to the end of ``rows``.
    """
    every = torch.arange(len(rows), device=rows.device)
    return F.embedding_bag(every, rows.contiguous(), starts[:-1], mode="sum")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """With no wait, if it comes from the host."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def rows_of_spans(starts: Tensor, lengths: Tensor) -> Tensor:
    """The numbers of all rows in some spans, end to end."""
    shifts = torch.repeat_interleave(starts - starts_of(lengths)[:-1], lengths)
    return shifts.add_(torch.arange(len(shifts), device=shifts.device))


class Tokens:
    """Some texts' real tokens, end to end. In what it shares with a matrix, a text is a row.

    Args:
        values: ``(tokens, d)``, detached.
        lengths: Each text's number of tokens.
        places: If ``values`` has padding too, the rows of the real tokens, on the CPU.
    """

    def __init__(self, values: Tensor, lengths: Tensor, places: Tensor | None = None) -> None:
        self.values, self.lengths, self._places = values, lengths.cpu(), places
        self.starts = starts_of(self.lengths)
        self.shape = len(lengths), values.shape[1]
        self.dtype, self.device, self.is_cpu = values.dtype, values.device, values.is_cpu

    @classmethod
    def of_padded(cls, tokens: Tensor, mask: Tensor | None) -> "Tokens":
        """A view of ``(n, t, d)``. This waits for a mask that is on a device."""
        values = tokens.detach().flatten(0, 1)
        if mask is None:
            return cls(values, torch.full(tokens.shape[:1], tokens.shape[1], device="cpu"))
        mask = mask.cpu()
        return cls(values, mask.sum(1), torch.where(mask.reshape(-1))[0])

    @classmethod
    def join(cls, parts: Sequence["Tokens"]) -> "Tokens":
        """A copy of parts that have no padding, on an accelerator if any is."""
        device = next((part.device for part in parts if not part.is_cpu), "cpu")
        values = torch.cat([part.values.to(device) for part in parts])
        return cls(values, torch.cat([part.lengths for part in parts]))

    def __len__(self) -> int:
        return self.shape[0]

    def detach(self) -> "Tokens":
        return self

    def aminmax(self) -> tuple[Tensor, Tensor]:
        """Of the real tokens alone, since padding may hold anything."""
        if not self.starts[-1]:
            return self.values.new_zeros(()), self.values.new_zeros(())
        if self._places is None:
            return self.values.aminmax()
        places = to_device(self._places, self.device)
        return self.values.amin(1)[places].amin(), self.values.amax(1)[places].amax()

    def take(self, texts: Tensor) -> "Tokens":
        """A copy without padding. ``texts`` holds their numbers, on the CPU."""
        lengths = self.lengths[texts]
        rows = rows_of_spans(self.starts[texts], lengths)
        rows = rows if self._places is None else self._places[rows]
        return Tokens(self.values.index_select(0, to_device(rows, self.device)), lengths)
