"""One training epoch: where its steps come from, and where a resumed one starts."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning_gather._comm import CommContext
from lightning_gather._lightning import TrainingLoop
from lightning_gather.strategies._training._checkpoints import Progress, Resume
from lightning_gather.strategies._training._loaders import LoaderAgreement
from lightning_gather.strategies._training._sharding import planning_sampler
from lightning_gather.strategies._training._signals import SharedSignals
from lightning_gather.strategies._training._steps import (
    EpochPlan,
    Step,
    gaps_filled,
    own_steps,
    stream_steps,
)
from lightning_gather.strategies._training._streams import StreamReader


class Epoch:
    """``progress`` is given under exact training, and ``resume`` if that goes on in this epoch."""

    def __init__(
        self,
        loop: TrainingLoop,
        comm: CommContext,
        loaders: LoaderAgreement,
        signals: SharedSignals,
        progress: Progress | None,
        resume: Resume | None,
        warn: Callable[[str], None],
    ) -> None:
        self._loop, self._comm, self._loaders, self._warn = loop, comm, loaders, warn
        self._progress, self._resume, self._signals = progress, resume, signals

    @property
    def meets_in_each_step(self) -> bool:
        loaders = self._loaders
        return self._progress is not None or not (loaders.is_planned or loaders.is_even)

    def start(self, first_step: int) -> Iterator[Step]:
        """Every rank must call this, and take all the steps."""
        if self._resume is not None:
            restore_dataset_epochs(self._loop, self._resume)
        if self._progress is not None:
            epochs = [getattr(each, "epoch", None) for each in self._loop.datasets]
            self._progress.dataset_epochs = [x if isinstance(x, int) else None for x in epochs]
        if self._loaders.is_planned:
            return self._start_plan(first_step)
        if self._progress is not None:
            return self._start_streams(self._progress)
        if self._loaders.is_even:
            return own_steps(self._loop)
        return self._keep_in_step(self._loop.fetch)

    def _start_plan(self, first_step: int) -> Iterator[Step]:
        if self._resume is not None:
            restore_draws(self._loop, self._resume)
        plan = EpochPlan(self._loop, self._comm, self._warn)
        if self._progress is not None:
            self._progress.draws = plan.draw_states()
        if self._resume is not None and self._progress is not None:
            checksums = [
                [draw["checksum"] for draw in draws]
                for draws in (self._resume.draws, self._progress.draws)
            ]
            if checksums[0] != checksums[1] and not self._resume.position.is_complete:
                self._warn(
                    "resumes in mid-epoch, but cannot draw the batches of the saved run again, so "
                    "this epoch may repeat some samples and miss others. That needs a checkpoint "
                    "made with exact_train, the same data and the same global batch size"
                )
        steps = plan.start(first_step)
        is_alone = self._comm.size == 1
        return steps if self._progress is None or is_alone else gaps_filled(steps, self._comm)

    def _start_streams(self, progress: Progress) -> Iterator[Step]:
        reader = StreamReader(self._loop, progress.accumulation)
        resume = self._resume
        if resume is None:
            reader.start()
        elif resume.has_same_ranks or resume.position.is_complete:
            restore_streams(reader, resume)
        elif not resume.is_recorded:
            reader.resume(resume.position.steps, None)
        else:
            self._warn(
                "resumes in mid-epoch on another number of ranks, where each rank's place in its "
                "own data no longer holds. This epoch reads the data from the start"
            )
            reader.resume(0, None)
        progress.snapshots = reader.snapshots
        if resume is not None and resume.position.is_complete:
            return iter(())
        return self._keep_in_step(reader.fetch)

    def _keep_in_step(self, fetch: Callable[[], Any]) -> Iterator[Step]:
        is_exact = self._progress is not None
        return stream_steps(self._loop, fetch, self._comm, self._signals.handshake, is_exact)


def restore_dataset_epochs(loop: TrainingLoop, resume: Resume) -> None:
    """The module has set them in a hook that a resumed epoch does not call again."""
    for dataset, epoch in zip(loop.datasets, resume.dataset_epochs, strict=False):
        if epoch is not None and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)


def restore_draws(loop: TrainingLoop, resume: Resume) -> None:
    samplers = [each for each in map(planning_sampler, loop.loaders) if each is not None]
    for sampler, state in zip(samplers, resume.draws, strict=False):
        sampler.draws.restore(state)


def restore_streams(reader: StreamReader, resume: Resume) -> None:
    """After a finished epoch only a stream with a state is read, to end as it did in that run."""
    if resume.snapshot is not None or not resume.position.is_complete:
        reader.resume(resume.position.steps, resume.snapshot)
