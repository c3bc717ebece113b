"""Exact evaluation for one call of a Trainer: shards its loaders and paces its loops."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_gather._comm import CommContext
from lightning_gather._empty_ranks import empty_ranks_kept_in_step
from lightning_gather._torch_internals import is_sharded
from lightning_gather.strategies._internals import RunningLoop, evaluation_loaders_changed
from lightning_gather.strategies._pacing import Pacer
from lightning_gather.strategies._sharding import count_real_steps, shard_exactly
from lightning_gather.strategies._stand_ins import effects_dropped


class ExactEvaluation:
    """``warned`` holds the warnings that were already given, and outlives this object."""

    def __init__(self, trainer: Trainer, route: CommContext, warned: set[str]) -> None:
        self.in_stand_in_step = False
        self._trainer, self._route = trainer, route
        self._warned = warned
        self._pacer: Pacer | None = None
        self._running = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            evaluation_loaders_changed(self._trainer, self._route.size, self._shard),
            empty_ranks_kept_in_step(self._trainer),
            self._running,
        ):
            yield

    def start_loop(self) -> None:
        """Call this just before the first step of validation, test or prediction."""
        self._running.close()  # of a loop that an exception cut short
        self._pacer = None
        loop = RunningLoop(self._trainer)
        real_steps = [count_real_steps(loader) for loader in loop.loaders]
        if loop.step_fetches or loop.combines_loaders:
            self._warn_of_stand_ins(loop, real_steps)
            if loop.step_fetches:
                return
            real_steps = [None]
        stand_in = functools.partial(self._stand_in, loop)
        self._pacer = Pacer(self._route, stand_in, self._is_model_sharded())
        steps = self._pacer.pace(loop.steps(), real_steps)
        self._running.callback(steps.close)
        loop.take_steps_from(steps)

    def announce(self, call: str) -> None:
        """See :meth:`Pacer.announce`."""
        if self._pacer is not None:
            self._pacer.announce(call)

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
        by_rank = self._route.handshake("the start of a loop", has_stand_in)
        if any(by_rank) and self._trainer.is_global_zero:
            cause = "takes dataloader_iter" if loop.step_fetches else "combines several loaders"
            self._warn(
                f"cannot drop a repeated sample from a step that {cause}. Use a batch size of at "
                "least 2, and no more ranks than samples"
            )

    @contextlib.contextmanager
    def _stand_in(self, loop: RunningLoop) -> Iterator[None]:
        self.in_stand_in_step = True
        try:
            with effects_dropped(self._trainer, loop, self._warn):
                yield
        finally:
            self.in_stand_in_step = False

    def _is_model_sharded(self) -> bool:
        """Whether a forward pass gathers parameters from the other ranks."""
        strategy: Any = self._trainer.strategy
        is_zero_3 = getattr(strategy, "zero_stage_3", False)
        return is_zero_3 or any(map(is_sharded, strategy.model.modules()))

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{type(self._trainer.strategy).__name__} {text}.", stacklevel=1)
