"""Makes a module's BatchNorm layers take the statistics of all ranks' rows, within a step.

Each layer keeps its class and its own ``forward``. Only its call of ``F.batch_norm`` is replaced.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_gather._comm import current_step, note_result
from lightning_gather._errors import GatherMismatchError
from lightning_gather._lightning import overridden, wrapped
from lightning_gather._torch_internals import BatchNorm, never_compiled
from lightning_gather.strategies._run import Run
from lightning_gather.strategies._training._joined_norm import joined_batch_norm
from lightning_gather.strategies._training._skipping import zero_loss

_CALL = "BatchNorm"


class JoinedLayers:
    """Unless it ``joins_all``, it takes only ``SyncBatchNorm``, to keep stand-ins out of that."""

    def __init__(self, run: Run, joins_all: bool) -> None:
        self.calls = 0  # in this step
        self._run, self._comm, self._joins_all = run, run.comm, joins_all
        self._layers: dict[str, Any] = {}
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
                patches.enter_context(
                    wrapped(layer, "forward", functools.partial(self._forward, name, layer))
                )
                vars(layer)["_joins_ranks"] = True
                patches.callback(vars(layer).pop, "_joins_ranks")
        if is_news:
            self._run.tell(
                "joins the BatchNorm layers over the ranks, so that they see one process's batch. "
                "For each rank's own statistics, pass sync_batchnorm=False to it"
            )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Around code that all ranks run: a step's forward pass, or its backward pass."""
        outer, self._is_active = self._is_active, True
        try:
            yield
        finally:
            self._is_active = outer

    def serve(self, call: str, parameters: Sequence[Tensor]) -> None:
        """Join with no rows the ``call`` of a layer that the other ranks are in."""
        name, channels, needs_gradient = json.loads(call[len(_CALL) + 1 : -1])
        layer, link = self._layers[name], zero_loss(parameters[:1])
        dtype = next(layer.buffers(), parameters[0]).dtype
        rows = link.new_zeros(0, channels, dtype=dtype) + (link if needs_gradient else 0)
        with overridden(layer, "_check_input_dim", lambda rows: None):
            self._run_joined(name, layer, functools.partial(BatchNorm.forward, layer), rows)

    def _forward(
        self, name: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        if not (layer.training and self._is_active):
            return forward(*args, **kw)
        return self._run_joined(name, layer, forward, *args, **kw)

    @never_compiled
    def _run_joined(
        self, name: str, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        is_sync = isinstance(layer, nn.SyncBatchNorm)
        if getattr(current_step(), "has_gathered_directly", False) and not is_sync:
            raise GatherMismatchError(
                f"training_step gathers its rows by other means before the layer {name!r}, as "
                "MoCo's shuffle does to keep the statistics of BatchNorm local. But the layers are "
                "joined over the ranks. Pass sync_batchnorm=False to the strategy."
            )
        with _as_plain_layers() if is_sync else contextlib.nullcontext():
            if is_sync and hasattr(forward, "__self__"):  # bound to the one that communicates
                forward = functools.partial(type(layer).forward, layer)
            with _Replacing(functools.partial(self._batch_norm, name, layer)):
                return forward(*args, **kw)

    def _batch_norm(
        self,
        name: str,
        layer: Any,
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
            return F.batch_norm(
                input, running_mean, running_var, weight, bias, False, momentum, eps
            )
        channels, needs_gradient = input.shape[1], input.requires_grad and torch.is_grad_enabled()
        own = 0 if current_step().is_stand_in else input.numel() // channels
        call = f"{_CALL}({json.dumps([name, channels, needs_gradient])})"
        total = sum(self._comm.handshake(call, own))
        self.calls += 1
        if total == 1:
            raise ValueError(
                f"Expected more than 1 value per channel when training, but the layer {name!r} got "
                "one on all ranks together. Give the loader drop_last=True."
            )
        output, mean, variance = joined_batch_norm(self._comm, input, weight, bias, own, total, eps)
        if output.requires_grad:
            note_result(output)
        with torch.no_grad():
            if not total and layer.num_batches_tracked is not None:
                layer.num_batches_tracked.sub_(1)
            if total and running_mean is not None and running_var is not None:
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_(
                    (variance * (total / (total - 1))).to(running_var.dtype), momentum
                )
        return output


def is_layer_call(call: str) -> bool:
    return call.startswith(f"{_CALL}(")


class _Replacing(TorchFunctionMode):
    def __init__(self, batch_norm: Callable[..., Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (self._batch_norm if function is F.batch_norm else function)(*args, **kwargs or {})


@contextlib.contextmanager
def _as_plain_layers() -> Iterator[None]:
    """On the class, since a subclass of ``SyncBatchNorm`` calls it through ``super()``."""
    stock = nn.SyncBatchNorm.forward
    nn.SyncBatchNorm.forward = BatchNorm.forward  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.SyncBatchNorm.forward = stock  # type: ignore[method-assign]
