"""Each entry of a metric's dict as a metric of its own, which ``self.log`` takes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import ModuleDict
from torchmetrics import Metric

from lightning_gather.metrics._gather_metric import GatherMetric
from lightning_gather.metrics._sync import compute_context, list_states


class _Cached(NamedTuple):
    scores: dict[str, Tensor]
    lists: list[list[Any]]  # the states that they came from,
    lengths: list[int]  # and how far those had grown


class Entries(ModuleDict):
    """The entries of ``owner``, whose states are all lists. They share one ``compute``."""

    def __init__(self, owner: GatherMetric, keys: Sequence[str]) -> None:
        super().__init__({key: _Entry(self, key) for key in keys})
        vars(self)["owner"] = owner  # a parent, so not a submodule
        self._kept: _Cached | None = None

    def latest(self) -> dict[str, Tensor]:
        """Every rank must call this. They compute anew if the states of any have changed."""
        owner: GatherMetric = vars(self)["owner"]
        lists = list(list_states(owner).values())
        lengths, kept = list(map(len, lists)), self._kept
        is_current = (
            kept is not None
            and kept.lengths == lengths
            and all(map(operator.is_, kept.lists, lists))
        )
        call = f"{type(owner).__name__}[key].compute"
        if not all(compute_context(owner).handshake(call, is_current)) or kept is None:
            kept = self._kept = _Cached(owner.compute(), lists, lengths)
        return kept.scores

    def note_step(self, scores: dict[str, Tensor] | None) -> None:
        """Take the value of a ``forward``, or None for a reset."""
        self._kept = None
        for key, score in self.items():
            vars(score)["_forward_cache"] = scores and scores[key]


class _Entry(Metric):
    higher_is_better = True

    def __init__(self, scores: Entries, key: str) -> None:
        super().__init__()
        vars(self)["scores"] = scores
        self.key = key

    def update(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{self.key} is one entry of a metric; update that metric instead.")

    def forward(self, *args: Any, **kwargs: Any) -> None:
        self.update()

    def compute(self) -> Tensor:
        return vars(self)["scores"].latest()[self.key].clone()

    def reset(self) -> None:
        vars(self)["scores"].owner.reset()

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return compute  # it has no states to sync, and must not cache
