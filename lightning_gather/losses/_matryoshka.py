"""Matryoshka representation learning: one loss on several prefixes of the embeddings."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

from torch import Tensor, nn

from lightning_gather._comm import LOCAL, CommContext, get_context
from lightning_gather._torch_internals import never_compiled
from lightning_gather.losses._temperature import TemperatureLoss

# Another model's embeddings, and what has a value for each candidate or token.
_KEPT_WHOLE = re.compile("^guide$|^teacher|(^|_)(scores|logits|log_q|mask|weights)$")


class MatryoshkaLoss(nn.Module):
    """The weighted sum of a loss on each prefix of the embeddings.

    Call it as you would call ``loss``. Each floating-point argument with rows is cut to its first
    ``dim`` columns, except ``guide``, those in ``keep``, and those whose names start with
    ``teacher`` or end in ``scores``, ``logits``, ``log_q``, ``mask`` or ``weights``. Every rank
    must call this.

    If ``loss`` returns ``(loss, stats)``, so does this. ``stats["accuracy"]`` is then that of the
    longest prefix, and ``stats["accuracy_64"]`` that of the first 64 columns.

    Args:
        loss: A loss module or function. All prefixes share its temperature.
        dims: The lengths of the prefixes. Columns past the longest learn nothing.
        weights: One for each of ``dims``. The default is 1 for all.
        keep: The names of further arguments that are no embeddings, and stay whole.

    Examples:
        >>> import torch
        >>> from lightning_gather.losses import InfoNCELoss
        >>> loss = MatryoshkaLoss(InfoNCELoss(), dims=[64, 32, 16])
        >>> loss(torch.randn(8, 64), torch.randn(8, 64)).shape
        torch.Size([])
    """

    keep: tuple[str, ...] = ()

    def __init__(
        self,
        loss: Callable[..., Any],
        dims: Sequence[int],
        weights: Sequence[float] | None = None,
        keep: str | Iterable[str] = (),
    ) -> None:
        super().__init__()
        if not callable(loss) or isinstance(loss, type):
            raise TypeError(
                f"loss must be a function or a module, such as InfoNCELoss(), but got {loss!r}."
            )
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
        self.keep = (keep,) if isinstance(keep, str) else tuple(keep)
        parameters = self._parameters_of_loss()
        names = [each.name for each in parameters]
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        if not all(isinstance(name, str) and (takes_any or name in names) for name in self.keep):
            raise ValueError(f"keep must name arguments of the loss, {names}, but got {keep!r}.")

    @never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._context(kwargs).preparing("MatryoshkaLoss"):
            names = self._positional_names(len(args))
            self._check_widths([*zip(names, args, strict=True), *kwargs.items()])
        terms: list[Tensor] = []
        stats: dict[str, Any] = {}
        for dim, weight in zip(self.dims, self.weights, strict=True):
            result = self.loss(
                *(self._prefix(name, value, dim) for name, value in zip(names, args, strict=True)),
                **{name: self._prefix(name, value, dim) for name, value in kwargs.items()},
            )
            term, own_stats = result if isinstance(result, tuple) else (result, {})
            terms.append(term if weight == 1 else weight * term)
            stats |= {f"{name}_{dim}": value for name, value in own_stats.items()}
            if dim == max(self.dims):
                stats |= own_stats
        total = sum(terms[1:], terms[0])
        return (total, stats) if isinstance(result, tuple) else total

    def extra_repr(self) -> str:
        return f"dims={self.dims}, weights={self.weights}, keep={self.keep}"

    def _context(self, kwargs: dict[str, Any]) -> CommContext:
        """Only this package's losses are sure to exchange a header, which can carry an error."""
        loss = self.loss
        if isinstance(loss, TemperatureLoss):
            return get_context(loss.group)
        if isinstance(loss, functools.partial):
            kwargs, loss = loss.keywords | kwargs, loss.func
        is_ours = inspect.isfunction(loss) and loss.__module__.startswith(f"{__package__}.")
        return get_context(kwargs.get("group")) if is_ours else LOCAL

    def _check_widths(self, arguments: list[tuple[str, Any]]) -> None:
        cut = [(name, x.shape) for name, x in arguments if self._is_cut(name, x) and x.numel()]
        longest = max(self.dims)
        for name, shape in cut:
            first, width = cut[0][0], cut[0][1][-1]
            if shape[-1] < longest:
                fault = f"dims has a prefix of {longest} columns"
            elif shape[-1] not in (width, longest):
                fault = f"{first} has {width} columns"
            else:
                continue
            raise ValueError(
                f"{fault}, but {name} has shape {tuple(shape)}. If it holds no embeddings, name it "
                f"in keep. If it does, give it {longest} columns."
            )

    def _is_cut(self, name: str, value: Any) -> bool:
        is_embedding = isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1
        return is_embedding and name not in self.keep and not _KEPT_WHOLE.search(name)

    def _prefix(self, name: str, value: Any, dim: int) -> Any:
        return value[..., :dim] if self._is_cut(name, value) else value

    def _parameters_of_loss(self) -> list[inspect.Parameter]:
        function = self.loss.forward if isinstance(self.loss, nn.Module) else self.loss
        try:
            return list(inspect.signature(function).parameters.values())
        except ValueError:  # a built-in function may have no signature
            return []

    def _positional_names(self, count: int) -> list[str]:
        parameters = self._parameters_of_loss()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return names[:count] + [f"argument {index}" for index in range(len(names), count)]


def _is_weight(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf
