"""Exact evaluation for one call of a Trainer: shards its loaders and paces its loops."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext, StepState, use_step
from lightning_gather._lightning import (
    RunningLoop,
    empty_ranks_kept_in_step,
    evaluation_loaders_changed,
)
from lightning_gather._torch_internals import is_sharded
from lightning_gather.strategies._evaluation._sharding import count_real_steps, shard_exactly
from lightning_gather.strategies._evaluation._stand_ins import effects_dropped
from lightning_gather.strategies._evaluation._synchronizer import StepSynchronizer


class ExactEvaluation:
    def __init__(self, trainer: Trainer, comm: CommContext, warn: Callable[[str], None]) -> None:
        self._trainer, self._comm = trainer, comm
        self._warn = warn
        self._synchronizer: StepSynchronizer | None = None
        self._running = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            evaluation_loaders_changed(self._trainer, self._comm.size, self._shard),
            empty_ranks_kept_in_step(self._trainer),
            self._running,
        ):
            yield

    def start_loop(self) -> None:
        """Call this just before the first step of validation, test or prediction."""
        self._running.close()  # of a loop that an exception cut short
        self._synchronizer = None
        loop = RunningLoop(self._trainer)
        real_steps = [count_real_steps(loader) for loader in loop.loaders]
        if loop.step_fetches or loop.combines_loaders:
            self._warn_of_stand_ins(loop, real_steps)
            if loop.step_fetches:
                return
            real_steps = [None]
        stand_in = functools.partial(self._stand_in, loop)
        self._synchronizer = StepSynchronizer(self._comm, stand_in, self._is_model_sharded())
        steps = self._synchronizer.pace(loop.steps(), real_steps)
        self._running.callback(steps.close)
        loop.take_steps_from(steps)

    def announce(self, call: str) -> None:
        """See :meth:`StepSynchronizer.announce`."""
        if self._synchronizer is not None:
            self._synchronizer.announce(call)

    def _shard(self, loader: Any, stage: str) -> Any:
        loader = shard_exactly(loader)
        if count_real_steps(loader) is None and self._trainer.is_global_zero:
            self._warn(
                f"cannot shard a {stage} loader that is a stream, has no distributed sampler or "
                "makes its own batches. The results are exact only if no sample reaches two ranks. "
                "If one may, use a map-style dataset and a batch_size, or give each sample an id "
                "(id_key, id_state)"
            )
        return loader

    def _warn_of_stand_ins(self, loop: RunningLoop, real_steps: list[int | None]) -> None:
        pairs = zip(loop.loaders, real_steps, strict=True)
        has_stand_in = any(real is not None and real < len(loader) for loader, real in pairs)
        by_rank = self._comm.handshake("the start of a loop", has_stand_in)
        if any(by_rank) and self._trainer.is_global_zero:
            cause = "takes dataloader_iter" if loop.step_fetches else "combines several loaders"
            self._warn(
                f"cannot drop a repeated sample from a step that {cause}. Use a batch size of at "
                "least 2, and no more ranks than samples"
            )

    @contextlib.contextmanager
    def _stand_in(self, loop: RunningLoop) -> Iterator[None]:
        with (
            use_step(StepState(is_stand_in=True)),
            effects_dropped(self._trainer, loop, self._warn),
        ):
            yield

    def _is_model_sharded(self) -> bool:
        """Whether a forward pass gathers parameters from the other ranks."""
        strategy: Any = self._trainer.strategy
        is_zero_3 = getattr(strategy, "zero_stage_3", False)
        return is_zero_3 or any(map(is_sharded, strategy.model.modules()))
