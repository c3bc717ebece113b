"""The strategy's hooks for training and checkpoints."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lightning_gather._comm import get_context, use_context
from lightning_gather.metrics import count_loaded_states_once, joined_state_dict
from lightning_gather.strategies._training._checkpoints import Progress, prepare_resume
from lightning_gather.strategies._training._counting import check_rows
from lightning_gather.strategies._training._run import Training
from lightning_gather.strategies._training._weighting import add_advice

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Host
else:
    _Host = object


class TrainingMixin(_Host):
    exact_train = False
    _training: Training | None = None
    _training_progress: Progress | None = None  # of the last fit, once that has ended

    def set_batch_size(self, rows: int) -> None:
        """State how many rows this rank's loss is a mean over: its samples, or its tokens.

        Call it in ``training_step``, before any ``manual_backward``. It does not communicate, and
        has no effect without ``exact_train``.
        """
        rows = check_rows(rows)
        if self._training is not None:
            self._training.counter.state(rows)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._training is not None:
            self._training.prepare_first_epoch()

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        add_advice(exception)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """With persistent metric states joined over the ranks. Every rank must call this."""
        assert self.lightning_module is not None
        training = self._training
        with contextlib.nullcontext() if training is None else training.metrics_as_counted():
            state = super().lightning_module_state_dict()
            if not self._is_interrupted():
                with self._among_data_parallel_ranks():
                    joined = joined_state_dict(self.lightning_module)
                state.update({key: value for key, value in joined.items() if key in state})
        return state

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        super().load_model_state_dict(checkpoint, strict=strict)
        count_loaded_states_once(self.lightning_module)
        if self._training is not None and self.exact_train:
            accumulation = self.lightning_module.trainer.accumulate_grad_batches
            self._training.resume = prepare_resume(checkpoint, accumulation)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Fabric's has other arguments, and no progress."""
        progress = self._training_progress if self._training is None else self._training.progress
        if progress is not None:
            checkpoint = args[0] if args else kwargs["checkpoint"]
            if "optimizer_states" in checkpoint:
                assert self.lightning_module is not None
                trainer = self.lightning_module.trainer
                progress.add_to(checkpoint, trainer, alone=self._is_interrupted())
        super().save_checkpoint(*args, **kwargs)

    @contextlib.contextmanager
    def _training_installed(self, warn: Callable[[str], None]) -> Iterator[None]:
        """Before the module's ``setup`` hook, which may already ask for the number of steps."""
        module = getattr(self, "lightning_module", None)  # Fabric has none
        if module is None or module.trainer.state.fn != "fit":
            yield
            return
        training = self._training = Training(module.trainer, get_context(), self.exact_train, warn)
        try:
            with training.installed():
                yield
        finally:
            self._training, self._training_progress = None, training.progress

    def _is_interrupted(self) -> bool:
        """After an exception a rank may be alone, and its checkpoint must still be written."""
        assert self.lightning_module is not None
        is_shared = self._training is not None and self._training.signals.all_ranks_stop
        return self.lightning_module.trainer.interrupted and not is_shared

    def _among_data_parallel_ranks(self) -> contextlib.AbstractContextManager[Any]:
        """A checkpoint may be saved after the teardown, which forgets them."""
        mesh = None
        with contextlib.suppress(RuntimeError):  # before the first setup
            mesh = getattr(self, "device_mesh", None)
        return use_context(get_context(None if mesh is None else mesh["data_parallel"].get_group()))
