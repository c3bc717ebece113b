"""The part of the strategy that saves and loads checkpoints."""

import contextlib
from collections.abc import Mapping
from typing import Any

from lightning_gather._comm import get_context, use_context
from lightning_gather._lightning import returns_state_to_parent
from lightning_gather.metrics import count_loaded_states_once, joined_state_dict
from lightning_gather.strategies._parts import Parts
from lightning_gather.strategies._sharded_models import ShardedModelMixin, saves_own_state_dict
from lightning_gather.strategies._training import (
    Progress,
    Training,
    load_metric_states,
    save_metric_states,
)


class CheckpointMixin(ShardedModelMixin):
    """Adds the place in the data and joined metric states, also on a rank that is left alone."""

    _parts: Parts | None = None
    _last_progress: Progress | None = None  # for a checkpoint that is saved after the fit

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """With persistent metric states joined over the ranks. Every rank must call this."""
        assert self.lightning_module is not None
        with self._metrics_as_counted():
            state = super().lightning_module_state_dict()
            if not self._is_alone:
                joined = joined_state_dict(self.lightning_module)
                state.update({key: value for key, value in joined.items() if key in state})
        return state

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        super().load_model_state_dict(checkpoint, strict=strict)
        load_metric_states(self.lightning_module, checkpoint)
        count_loaded_states_once(self.lightning_module)
        if (training := self._exact_training) is not None:
            training.load(checkpoint)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Fabric's has other arguments, and no progress."""
        if (module := getattr(self, "lightning_module", None)) is not None:
            checkpoint = args[0] if args else kwargs["checkpoint"]
            with self._metrics_as_counted():
                if saves_own_state_dict(self) and not self._is_alone:
                    checkpoint.update(save_metric_states(module))
                training, progress = self._exact_training, self._last_progress
                if "optimizer_states" in checkpoint and training is not None:
                    training.save(checkpoint, self._is_alone)
                elif "optimizer_states" in checkpoint and progress is not None:
                    progress.add_to(checkpoint, module.trainer, self._is_alone)
        super().save_checkpoint(*args, **kwargs)

    def on_train_end(self) -> None:
        super().on_train_end()
        if returns_state_to_parent(self):  # so rank 0 takes over the others' shares
            module = self.lightning_module
            assert module is not None
            load_metric_states(module, save_metric_states(module))
            count_loaded_states_once(module)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_alone:
            super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._is_alone else super().broadcast(obj, src)

    @property
    def _exact_training(self) -> Training | None:
        return None if self._parts is None else self._parts.training

    @property
    def _is_alone(self) -> bool:
        """After an exception the other ranks may not come, and a checkpoint must still be saved."""
        parts = self._parts
        return (
            parts is not None
            and parts.run.trainer.interrupted
            and not parts.run.meetings.all_ranks_stop
        )

    def _metrics_as_counted(self) -> contextlib.ExitStack:
        """A checkpoint may be saved in a stand-in step, or after the groups' teardown."""
        stack, mesh = contextlib.ExitStack(), None
        with contextlib.suppress(RuntimeError):  # before the first setup
            mesh = getattr(self, "device_mesh", None)
        group = None if mesh is None else mesh["data_parallel"].get_group()
        stack.enter_context(use_context(get_context(group)))
        if (training := self._exact_training) is not None:
            stack.enter_context(training.steps.metrics_as_counted())
        return stack
