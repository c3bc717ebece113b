"""Keeps the loss modules and queues whole on every rank, while FSDP shards the rest of the model.

FSDP refuses a 0-dim parameter such as ``log_scale``, and would round a fixed temperature or a
queue to its ``buffer_dtype``. A class asks to be left alone with ``_never_sharded = True``.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from lightning_gather._comm import CommContext, get_context
from lightning_gather._torch_internals import is_sharded, marked_as_replicated

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Host
else:
    _Host = object


class ShardedModelMixin(_Host):
    """The mixin's part under ``FSDPStrategy`` and ``ModelParallelStrategy``. Else it is idle."""

    _installed: contextlib.ExitStack  # closed at teardown

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Lightning calls ``configure_model`` under this, which may also make the modules."""
        with contextlib.ExitStack() as stack:
            if self._uses_fsdp:
                assert self.lightning_module is not None
                self._hide_from_fsdp(self.lightning_module)
                hook = register_module_module_registration_hook(self._hide_new_module)
                stack.enter_context(hook)
            stack.enter_context(super().model_sharded_context())
            yield

    def setup(self, trainer: Trainer) -> None:
        with self._keeping_whole(trainer.lightning_module):
            super().setup(trainer)

    def setup_module(self, module: nn.Module) -> Any:
        with self._keeping_whole(module):
            return super().setup_module(module)  # type: ignore[misc]

    @property
    def _uses_fsdp(self) -> bool:
        """By their attributes, since each strategy has a class in several packages."""
        return hasattr(self, "sharding_strategy") or hasattr(type(self), "device_mesh")

    @contextlib.contextmanager
    def _keeping_whole(self, model: nn.Module) -> Iterator[None]:
        """Do for the hidden modules what FSDP does for the others, around the host's setup."""
        modules = self._hide_from_fsdp(model) if self._uses_fsdp else []
        for module in modules:
            if any(x.is_meta for x in itertools.chain(module.parameters(), module.buffers())):
                module.to_empty(device=self.root_device).reset_parameters()  # type: ignore[operator]
            module.to(self.root_device)
        yield
        # Ranks' gradients differ when exact training weighs their losses, or a loss has a `group`.
        average = functools.partial(_average, get_context())
        for parameter in {each for module in modules for each in module.parameters()}:
            if parameter.requires_grad:
                self._installed.enter_context(parameter.register_hook(average))

    def _hide_new_module(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self._hide_from_fsdp(module)

    def _hide_from_fsdp(self, model: nn.Module) -> list[nn.Module]:
        modules = [
            module
            for module in model.modules()
            # The user's own sharding of a subclass's layers stands.
            if getattr(type(module), "_never_sharded", False)
            and not any(map(is_sharded, module.modules()))
        ]
        for module in modules:
            self._installed.enter_context(marked_as_replicated(module))
        return modules


def is_model_sharded(strategy: Any) -> bool:
    """Whether a forward pass gathers parameters from the other ranks."""
    is_zero_3 = getattr(strategy, "zero_stage_3", False)
    return is_zero_3 or any(map(is_sharded, strategy.model.modules()))


def saves_own_state_dict(strategy: Any) -> bool:
    """DeepSpeed drops the checkpoint's, and saves its engine's."""
    return hasattr(strategy, "zero_stage_3")


def holds_whole_gradients(strategy: Any) -> bool:
    """Whether each parameter's ``grad`` is all that an unfinished accumulation consists of."""
    is_parallel = hasattr(type(strategy), "device_mesh")
    return not (is_parallel or saves_own_state_dict(strategy) or is_model_sharded(strategy))


def _average(comm: CommContext, gradient: Tensor) -> Tensor:
    return comm.all_reduce(gradient.reshape(-1) / comm.size).view_as(gradient)
