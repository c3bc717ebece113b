"""Makes a module's BatchNorm layers take the statistics of all ranks' rows, within a step.

Each layer keeps its class and its own ``forward``. Only its call of ``F.batch_norm`` is replaced.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_gather._comm import current_step, note_result
from lightning_gather._lightning import Wrapper, overridden
from lightning_gather._torch_internals import BatchNorm
from lightning_gather.strategies._batch_norm import _operators
from lightning_gather.strategies._batch_norm._function import (
    Normalize,
    exchange_counts,
    read_call,
    statistics,
)
from lightning_gather.strategies._run import Run


class JoinedLayers:
    """Unless it ``joins_all``, it takes only ``SyncBatchNorm``, to keep stand-ins out of that."""

    def __init__(self, run: Run, joins_all: bool) -> None:
        self._run, self._comm, self._joins_all = run, run.comm, joins_all
        self._layers: dict[str, Any] = {}
        self._forwards: list[tuple[dict[str, Any], Any]] = []  # each to swap with the layer's own
        self._is_active = False

    def join(self, module: nn.Module, patches: contextlib.ExitStack) -> None:
        """Call this again for layers that were added since. ``patches`` undoes it."""
        if self._comm.size == 1:
            return
        known, is_news = set(self._layers.values()), False
        for name, layer in module.named_modules():
            is_sync = isinstance(layer, nn.SyncBatchNorm)
            is_ours = layer.process_group is None if is_sync else self._joins_all
            if isinstance(layer, BatchNorm) and is_ours and layer not in known:
                self._layers[name], is_news = layer, is_news or (layer.training and not is_sync)
                joined = functools.partial(self._forward, name, layer)
                self._forwards.append((vars(layer), Wrapper(layer, "forward", joined)))
                vars(layer)["_joins_ranks"] = False  # true while it is joined, for chunked_forward
                patches.callback(vars(layer).pop, "_joins_ranks")
        if is_news:
            self._run.tell(
                "joins the BatchNorm layers over the ranks, so that they see one process's batch. "
                "For each rank's own statistics, pass sync_batchnorm=False to it"
            )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Around code that all ranks run: a step's forward pass, or its backward pass."""
        if self._is_active:
            yield
            return
        earlier = [attributes.get("forward") for attributes, _ in self._forwards]
        for attributes, joined in self._forwards:
            attributes.update(forward=joined, _joins_ranks=True)
        self._is_active = True
        try:
            yield
        finally:
            self._is_active = False
            for (attributes, _), own in zip(self._forwards, earlier, strict=True):
                del attributes["forward"]
                attributes.update({} if own is None else {"forward": own}, _joins_ranks=False)

    def check_calls(self, rows: int) -> None:
        """Raise for a layer that seems to have run once for each of the step's ``rows`` samples."""
        sizes = collections.defaultdict(list)
        for name, size in current_step().joined_layers:
            sizes[name].append(size)
        for name, each in sizes.items():
            is_asked_for = isinstance(self._layers[name], nn.SyncBatchNorm)
            if len(each) == rows > 2 and set(each) != {rows} and not is_asked_for:
                raise ValueError(
                    f"The BatchNorm layer {name!r} has run once for each sample of the batch. To "
                    "join it would mix the ranks' samples, so pass sync_batchnorm=False to the "
                    "strategy. If each call has the whole batch, pass sync_batchnorm=True to the "
                    "Trainer."
                )

    def serve(self, call: str, link: Tensor) -> None:
        """Join with no rows the ``call`` of a layer that the other ranks are in.

        ``link`` is a zero that leads back to a parameter.
        """
        name, channels, needs_gradient = read_call(call)
        layer = self._layers[name]
        dtype = next(layer.buffers(), link).dtype
        rows = link.new_zeros(0, channels, dtype=dtype) + (link if needs_gradient else 0)
        with overridden(layer, "_check_input_dim", lambda rows: None), _Joining(name, layer):
            BatchNorm.forward(layer, rows)

    def _forward(
        self, name: str, layer: Any, forward: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        if not layer.training:
            return forward(*args, **kw)
        if type(layer).forward is nn.SyncBatchNorm.forward:
            forward = functools.partial(BatchNorm.forward, layer)
        elif isinstance(layer, nn.SyncBatchNorm):
            forward = functools.partial(_as_plain_layer, forward)
        with _Joining(name, layer):
            return forward(*args, **kw)


class _Joining(TorchFunctionMode):
    def __init__(self, name: str, layer: Any) -> None:
        super().__init__()
        self._name, self._layer = name, layer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._batch_norm if function is F.batch_norm else function)(*args, **kwargs or {})

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, False, 0.0, eps)
        dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
        weight = input.new_ones(input.shape[1], dtype=dtype) if weight is None else weight.to(dtype)
        bias = torch.zeros_like(weight) if bias is None else bias.to(dtype)
        needs_gradient = input.requires_grad and torch.is_grad_enabled()
        about = needs_gradient, not isinstance(self._layer, nn.SyncBatchNorm)
        if torch.compiler.is_compiling():
            output, moments, _ = _operators.batch_norm(input, weight, bias, eps, self._name, *about)
        else:
            counts = exchange_counts(self._name, input, *about)
            moments = statistics(input.detach(), counts, dtype)
            output = Normalize.apply(input, weight, bias, moments, counts, eps)  # type: ignore[no-untyped-call]
            note_result(output)
            if not counts.total and self._layer.num_batches_tracked is not None:
                self._layer.num_batches_tracked.sub_(1)
            if running_mean is not None and running_var is not None:
                # Torch's own update is hidden from autograd, which may have saved these.
                running_mean, running_var = running_mean.data, running_var.data
        if running_mean is not None and running_var is not None:
            mean, _, variance, has_rows = moments.detach().unbind()
            for running, value in (running_mean, mean), (running_var, variance):
                running.copy_(running + (value - running) * (has_rows * momentum))
        return output


def _as_plain_layer(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A subclass of ``SyncBatchNorm`` reaches torch's own collectives through ``super()``."""
    stock = nn.SyncBatchNorm.forward
    nn.SyncBatchNorm.forward = BatchNorm.forward  # type: ignore[method-assign, assignment]
    try:
        return forward(*args, **kwargs)
    finally:
        nn.SyncBatchNorm.forward = stock  # type: ignore[method-assign]
