"""Lets one autograd node stand behind thousands of tensors, as for a long ``Rows``.

For each gradient that reaches a node, the engine looks at all of that node's outputs, which is
quadratic. So the node gets one flat output for each bundle of results, with a node behind it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_OUTPUTS = 256


class FanOut:
    """Maps between results and the outputs of the node that makes them. Few results map 1:1."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        alike: dict[object, list[int]] = {}
        for index, result in enumerate(results if len(results) > _MOST_OUTPUTS else ()):
            alike.setdefault((result.dtype, result.device), []).append(index)
        self._shapes = [result.shape for result in results]
        self._bundles = [
            indices[start : start + _MOST_OUTPUTS]
            for indices in alike.values()
            for start in range(0, len(indices), _MOST_OUTPUTS)
        ]

    def outputs(self, results: list[Tensor]) -> list[Tensor]:
        """What the node returns. A bundle's output has a size but takes no memory."""
        flat = [
            results[each[0]].new_zeros(()).expand(sum(self._sizes(each))) for each in self._bundles
        ]
        return flat or results

    def attach(self, results: list[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The results, in the graph behind the node's ``outputs``."""
        if not self._bundles:
            return outputs
        attached = list(results)
        for bundle, output in zip(self._bundles, outputs, strict=True):
            members = _Unbundled.apply([results[index] for index in bundle], output)
            for index, member in zip(bundle, members, strict=True):
                attached[index] = member
        return attached

    def gradients(self, of_outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradient of each result."""
        if not self._bundles:
            return of_outputs
        by_index = {
            index: piece.view(self._shapes[index])
            for bundle, flat in zip(self._bundles, of_outputs, strict=True)
            for index, piece in zip(bundle, flat.split(self._sizes(bundle)), strict=True)
        }
        return [by_index[index] for index in range(len(by_index))]

    def _sizes(self, bundle: list[int]) -> list[int]:
        return [self._shapes[index].numel() for index in bundle]


class _Unbundled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, members: list[Tensor], flat: Tensor) -> tuple[Tensor, ...]:
        return tuple(members)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, torch.cat([gradient.to_dense().reshape(-1) for gradient in gradients])
