"""Keeps a stand-in step's batch out of the metrics, in training as in evaluation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from lightning_gather._lightning import overridden
from lightning_gather.strategies._attributes import walk_attributes
from lightning_gather.strategies._metrics import updates_dropped

# These see only the updates that count, and what they do stays. Both are also steps of `forward`.
_KEPT_CALLS = "compute", "reset"
_DROPPED_CALLS = "forward", "update"


class StandInMetrics:
    """The metrics that the module and the callbacks hold as a stand-in step begins."""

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
                    stack.enter_context(overridden(owner, name, _Enclosed(owner, name, around)))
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
        trainer: Any = self._trainer
        kinds = Metric, MetricCollection
        held = walk_attributes(trainer, [trainer.lightning_module, *trainer.callbacks])
        members = (x for _, each in held if issubclass(type(each), kinds) for x in each.modules())
        return list({id(each): each for each in members if isinstance(each, kinds)}.values())


class _Enclosed:
    """A method that runs in a context. A copy or a pickle of its owner gets the plain method."""

    def __init__(
        self, owner: Module, name: str, around: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        self._place, self._around = (owner, name), around
        self.__wrapped__ = getattr(owner, name)  # for its signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._around():
            return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._place
