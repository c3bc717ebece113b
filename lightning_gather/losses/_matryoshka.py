"""Matryoshka representation learning: one loss on several prefixes of the embeddings."""

import inspect
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from torch import Tensor, nn

from lightning_gather._comm import LOCAL, get_context
from lightning_gather._torch_internals import never_compiled
from lightning_gather.losses._temperature import TemperatureLoss


class MatryoshkaLoss(nn.Module):
    """The weighted sum of a module's loss on each prefix of the embeddings.

    Call it as you would call ``loss``. Each floating-point argument with rows is cut to its first
    ``dim`` columns, except ``guide`` and those whose names start with ``teacher``, which come from
    another model. Every rank must call this.

    If ``loss`` returns ``(loss, stats)``, so does this. ``stats["accuracy"]`` is then that of the
    longest prefix, and ``stats["accuracy_64"]`` that of the first 64 columns.

    Args:
        loss: A loss module. All prefixes share its temperature.
        dims: The lengths of the prefixes. Columns past the longest learn nothing.
        weights: One for each of ``dims``. The default is 1 for all.

    Examples:
        >>> import torch
        >>> from lightning_gather.losses import InfoNCELoss
        >>> loss = MatryoshkaLoss(InfoNCELoss(), dims=[64, 32, 16])
        >>> loss(torch.randn(8, 64), torch.randn(8, 64)).shape
        torch.Size([])
    """

    def __init__(
        self, loss: nn.Module, dims: Sequence[int], weights: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(loss, nn.Module):
            raise TypeError(f"loss must be a module, such as InfoNCELoss(), but got {loss!r}.")
        given = [dims] if isinstance(dims, Integral) else list(dims)
        if not (given and all(isinstance(dim, Integral) and int(dim) > 0 for dim in given)):
            raise ValueError(f"dims must hold one or more positive ints, but got {dims!r}.")
        factors = [1.0] * len(given) if weights is None else list(weights)
        if len(factors) != len(given) or not all(map(_is_weight, factors)):
            raise ValueError(
                f"weights must hold a finite number of 0 or more for each of the {len(given)} "
                f"dims, but got {weights!r}."
            )
        self.loss = loss
        self.dims, self.weights = tuple(map(int, given)), tuple(map(float, factors))

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Only this package's losses are sure to exchange a header, in which an error can travel.
        comm = get_context(self.loss.group) if isinstance(self.loss, TemperatureLoss) else LOCAL
        with comm.preparing("MatryoshkaLoss"):
            names = self._positional_names(len(args))
            for name, value in (*zip(names, args, strict=True), *kwargs.items()):
                if _is_cut(name, value) and value.numel() and value.shape[-1] < max(self.dims):
                    raise ValueError(
                        f"dims has a prefix of {max(self.dims)} columns, but {name} has shape "
                        f"{tuple(value.shape)}."
                    )
        terms: list[Tensor] = []
        stats: dict[str, Any] = {}
        for dim, weight in zip(self.dims, self.weights, strict=True):
            result = self.loss(
                *(_prefix(name, value, dim) for name, value in zip(names, args, strict=True)),
                **{name: _prefix(name, value, dim) for name, value in kwargs.items()},
            )
            term, own_stats = result if isinstance(result, tuple) else (result, {})
            terms.append(term if weight == 1 else weight * term)
            stats |= {f"{name}_{dim}": value for name, value in own_stats.items()}
            if dim == max(self.dims):
                stats |= own_stats
        total = sum(terms[1:], terms[0])
        return (total, stats) if isinstance(result, tuple) else total

    def extra_repr(self) -> str:
        return f"dims={self.dims}, weights={self.weights}"

    def _positional_names(self, count: int) -> list[str]:
        parameters = inspect.signature(self.loss.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return names[:count] + [f"argument {index}" for index in range(len(names), count)]


def _is_weight(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _is_cut(name: str, value: Any) -> bool:
    is_embedding = isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1
    return is_embedding and name != "guide" and not name.startswith("teacher")


def _prefix(name: str, value: Any, dim: int) -> Any:
    return value[..., :dim] if _is_cut(name, value) else value
