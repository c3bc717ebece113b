"""What training, evaluation and logs share during one call of a Trainer."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_gather._comm import CommContext, current_step, use_step
from lightning_gather._lightning import runs_user_code, shards_loaders
from lightning_gather._sharding import RunningStep, Settings, Step, StepDraws
from lightning_gather.strategies._direct_calls import DirectCalls
from lightning_gather.strategies._meetings import Meetings
from lightning_gather.strategies._sharded_models import is_model_sharded

_TRANSFER_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
Warn = Callable[[str, str | None], None]  # gives one warning for each topic, or else each text


class Run:
    def __init__(self, trainer: Trainer, comm: CommContext, seed_draws: bool, warn: Warn) -> None:
        self.trainer, self.comm, self.warn = trainer, comm, warn
        self.meetings, self.direct_calls = Meetings(trainer, comm), DirectCalls(comm, warn)
        self.has_direct_calls = False  # whether a step has called torch.distributed itself
        self._seed_draws = seed_draws
        self._told: set[str] = set()
        self._shares_cpu: bool | None = None
        self._transferring: StepDraws | None = None

    def warn_on_rank_0(self, text: str) -> None:
        if self.trainer.is_global_zero:
            self.warn(text, None)

    def tell(self, text: str) -> None:
        """Once, in Lightning's log."""
        if text not in self._told:
            self._told.add(text)
            rank_zero_info(f"{type(self.trainer.strategy).__name__} {text}.")

    def settings(self, is_training: bool) -> Settings:
        may_shard = shards_loaders(self.trainer)
        return Settings(
            self.comm, is_training, self.warn_on_rank_0, self.tell, may_shard, self._seed_draws
        )

    def watches_ready_batches(self, step: Step) -> bool:
        """To watch a step costs time. A first step shows whether the later ones need it."""
        return self.has_direct_calls or not step.index or step.is_last

    @contextlib.contextmanager
    def running(self, step: Step) -> Iterator[RunningStep]:
        """Around a step and its hooks. It begins with the transfer of the batch."""
        state = RunningStep(step.is_stand_in, step=step, draws=self._make_draws(step))
        outer = self.direct_calls.is_training
        self.direct_calls.is_training = self.trainer.training
        try:
            with use_step(state):
                if state.draws is not None and self._transfer_may_draw:
                    self._transferring = state.draws
                    state.draws.switch(own=True)
                yield state
        finally:
            self.direct_calls.is_training = outer
            self.end_transfer()

    @functools.cached_property
    def _transfer_may_draw(self) -> bool:
        return runs_user_code(self.trainer, *_TRANSFER_HOOKS)

    def end_transfer(self) -> None:
        if self._transferring is not None:
            self._transferring.switch(own=False)
            self._transferring = None

    def _make_draws(self, step: Step) -> StepDraws | None:
        if not self._seed_draws:
            return None
        device = self.trainer.strategy.root_device
        if self._shares_cpu is None:  # LayerDrop draws there, and all ranks must drop one layer
            self._shares_cpu = device.type != "cpu" and is_model_sharded(self.trainer.strategy)
        return StepDraws(step.seed, device, self._shares_cpu)


class drawing:
    """In this block torch draws this rank's ``own`` numbers for the step, or the shared ones."""

    def __init__(self, own: bool) -> None:
        self._draws, self._own = getattr(current_step(), "draws", None), own

    def __enter__(self) -> None:
        if self._draws is not None:
            self._before = self._draws.switch(self._own)

    def __exit__(self, *error: object) -> None:
        if self._draws is not None:
            self._draws.switch(self._before)
