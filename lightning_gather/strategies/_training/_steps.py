"""An epoch's steps, the same number on every rank: from the samplers' plan, or from streams."""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

from lightning_gather._comm import CommContext
from lightning_gather._lightning import TrainingLoop
from lightning_gather.strategies._training._batches import has_special_tensors, possible_rows
from lightning_gather.strategies._training._sharding import index_sampler, planning_sampler

_CALL = "the start of a training step"


class Step(NamedTuple):
    batch: Any
    is_last: bool
    is_stand_in: bool = False
    loss_weight: float = 1.0  # as far as it is known before the step has run
    samples: int | None = None  # that the loader put into this rank's batch
    first_real_rank: int = 0


class _RankStep(NamedTuple):
    rows: int | None  # None if the rank has no batch
    has_run_out: bool
    has_more: bool
    borrowed_rows: int | None


def own_steps(loop: TrainingLoop) -> Iterator[Step]:
    """Of loaders that need no help."""
    while (fetched := _fetch(loop.fetch)) is not None:
        yield Step(fetched[0], not loop.has_more)


class EpochPlan:
    """All ranks' parts of each step, for loaders that split global batches."""

    def __init__(self, loop: TrainingLoop, comm: CommContext, warn: Callable[[str], None]) -> None:
        self._loop, self._comm, self._warn = loop, comm, warn
        self._samplers = [s for s in map(planning_sampler, loop.loaders) if s is not None]
        self._batches = [sampler.draws.agreed(comm) for sampler in self._samplers]
        self._counts_samples = index_sampler(loop.loaders[0]) is self._samplers[0]
        loop.set_lengths([len(batches) for batches in self._batches])

    def draw_states(self) -> list[dict[str, int]]:
        return [sampler.draws.state_dict() for sampler in self._samplers]

    def start(self, first_step: int) -> Iterator[Step]:
        """The skipped steps' samples are never loaded."""
        for sampler, batches in zip(self._samplers, self._batches, strict=True):
            cycles = self._loop.cycles_loaders and len(batches)
            sampler.first_step = first_step % len(batches) if cycles else first_step
        self._loop.start_loaders(first_step)
        return map(self._weigh, itertools.count(first_step), own_steps(self._loop))

    def _weigh(self, index: int, step: Step) -> Step:
        parts = []
        for batches in self._batches:
            at = index % len(batches) if self._loop.cycles_loaders else index
            if at < len(batches):
                own = len(batches.part(at, self._comm.rank, self._comm.size))
                parts.append((own, own * self._comm.size / len(batches.part(at, 0, 1))))
        samples, weight = max(parts) if parts[0][0] == 0 else parts[0]
        if any(other != weight for _, other in parts):
            self._warn(
                "cannot weigh a step exactly in which the combined loaders' batches are split "
                "among the ranks in different proportions. Give the loaders drop_last=True"
            )
        known = samples if self._counts_samples else None
        return Step(step.batch, step.is_last, not samples, weight, known)


def gaps_filled(steps: Iterator[Step], comm: CommContext) -> Iterator[Step]:
    """Where a ``collate_fn`` has given None, an earlier batch stands in.

    Lightning would leave that step out on this rank alone.
    """
    earlier = None
    for step in steps:
        if earlier is None:  # on all ranks or on none
            has_batch = comm.handshake(_CALL, step.batch is not None)
            if any(has_batch) and not all(has_batch):
                earlier = _lend(comm, step.batch, has_batch.index(True))
        if step.batch is not None:
            earlier = step.batch
        elif earlier is not None:
            step = Step(_copy(earlier), step.is_last, True, 0.0)
        yield step


def stream_steps(
    loop: TrainingLoop,
    fetch: Callable[[], Any],
    comm: CommContext,
    handshake: Callable[[str, Any], list[Any]],
    weighs_rows: bool,
) -> Iterator[Step]:
    """Steps until the last rank runs out. The others repeat a batch that they have borrowed."""
    borrowed, borrowed_rows = None, None
    batch_size = getattr(loop.loaders[0], "batch_size", None) if len(loop.loaders) == 1 else None
    batch_size = int(batch_size) if isinstance(batch_size, Integral) else None
    has_seen_full, first_tensor_counts = False, True
    while True:
        fetched = _fetch(fetch)
        batch, has_more = (None, False) if fetched is None else (fetched[0], loop.has_more)
        possible = possible_rows(batch)
        # In a short last batch, some other tensor may happen to have that many rows.
        counting = possible[:1] if first_tensor_counts and not has_more else possible
        is_full = batch_size in counting
        has_seen_full |= is_full
        first_tensor_counts &= not is_full or batch_size == possible[0]
        # Until some batch shows the loader's batch size, first dimensions may count other things.
        samples = batch_size if is_full or (possible and has_more and not has_seen_full) else None
        rows = None if batch is None else batch_size if is_full else (possible or [1])[0]
        own = _RankStep(rows, fetched is None, has_more, borrowed_rows)
        ranks = [_RankStep(*each) for each in handshake(_CALL, own)]
        if all(each.has_run_out for each in ranks):
            return
        real = {rank: each.rows for rank, each in enumerate(ranks) if each.rows is not None}
        total, is_last = sum(real.values()), not any(each.has_more for each in ranks)
        if not real:
            yield Step(None, is_last)  # Lightning leaves this step out
            continue
        # A stand-in may index the gathered rows with its own, so it must not have more.
        held = [each.borrowed_rows for each in ranks if each.rows is None]
        if any(each is None or each > total for each in held):
            lender = min(real, key=lambda rank: (not real[rank], real[rank]))
            lent = _lend(comm, batch, lender)
            if rows is None:
                borrowed, borrowed_rows = lent, real[lender]
        if rows is None:
            batch, weight = _copy(borrowed), 0.0
        else:
            weight = rows * comm.size / total if weighs_rows and total else comm.size / len(real)
        yield Step(batch, is_last, rows is None, weight, samples, min(real))


def _lend(comm: CommContext, batch: Any, lender: int) -> Any:
    """The ``lender``'s batch. Every rank must call this."""
    lent = batch if comm.rank == lender else None
    lent = _Pickled(lent) if has_special_tensors(lent) else lent
    lent = comm.all_gather(_CALL, lent, concat=False, allow_pickle=True, root="batch")[lender]
    return lent.batch if isinstance(lent, _Pickled) else lent


class _Pickled:
    """A gather does not look into this."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


def _copy(batch: Any) -> Any:
    """A step may change its batch. ``deepcopy`` refuses most subclasses of Tensor."""
    return pickle.loads(pickle.dumps(batch)) if has_special_tensors(batch) else copy.deepcopy(batch)


def _fetch(fetch: Callable[[], Any]) -> tuple[Any] | None:
    """A loader may yield None itself."""
    try:
        return (fetch(),)
    except StopIteration:
        return None
