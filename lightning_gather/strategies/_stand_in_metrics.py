"""Keeps a stand-in step's batch out of the metrics, in training as in evaluation."""

import contextlib
import functools
from collections.abc import Iterator

from lightning.pytorch import Trainer
from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from lightning_gather._lightning import enclosed
from lightning_gather.strategies._attributes import holders_of, walk_attributes
from lightning_gather.strategies._metrics import updates_dropped

# These see only the updates that count, and what they do stays. Both are also steps of `forward`.
_KEPT_CALLS = "compute", "reset"
_DROPPED_CALLS = "forward", "update"


class StandInMetrics:
    """The metrics that the user's objects hold as a stand-in step begins."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._owners = self._find_owners()
        self._metrics = [each for each in self._owners if isinstance(each, Metric)]
        self._dropping = contextlib.ExitStack()
        self._depth = 0  # of calls to metrics

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Enter this around the step and its hooks."""
        with contextlib.ExitStack() as stack:
            for owner in self._owners:
                for name in *_KEPT_CALLS, *_DROPPED_CALLS:
                    around = functools.partial(self._calling, name in _KEPT_CALLS)
                    stack.enter_context(enclosed(owner, name, around))
            stack.enter_context(self._dropping)
            self._dropping.enter_context(updates_dropped(self._metrics))
            yield
        known = set(map(id, self._owners))
        for metric in self._find_owners():
            if isinstance(metric, Metric) and id(metric) not in known:  # the step made it
                metric.reset()

    @contextlib.contextmanager
    def as_counted(self) -> Iterator[None]:
        """Within the step: the metrics without its updates so far."""
        self._dropping.close()
        try:
            yield
        finally:
            self._dropping.enter_context(updates_dropped(self._metrics))

    @contextlib.contextmanager
    def _calling(self, is_kept: bool) -> Iterator[None]:
        with self.as_counted() if is_kept and not self._depth else contextlib.nullcontext():
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def _find_owners(self) -> list[Module]:
        kinds = Metric, MetricCollection
        held = walk_attributes(self._trainer, holders_of(self._trainer))
        members = (x for *_, each in held if issubclass(type(each), kinds) for x in each.modules())
        return list({id(each): each for each in members if isinstance(each, kinds)}.values())
