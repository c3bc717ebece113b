"""Hands a Trainer's loaders to dealers, and feeds the dealers' steps to Lightning's fetchers.

Nothing here tests for a class of Lightning, since ``pytorch_lightning`` has its own copy of each.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch.utils._pytree import tree_unflatten
from torch.utils.data import DataLoader

from lightning_gather._lightning._names import require, uses, wrapped
from lightning_gather._sharding import Dealer, GlobalBatches, Step

uses(
    "exact_train exact_eval",
    "_accelerator_connector.use_distributed_sampler",
    "_data_connector._prepare_dataloader",
)
uses("callbacks", "_active_loop", "fit_loop._combined_loader", "fit_loop._data_fetcher")
uses("callbacks", "test_loop._combined_loader", "predict_loop._combined_loader")
_INDEX_WRAPPER = "_IndexBatchSamplerWrapper"
_STATE = "state_dict", "load_state_dict"

# From a loader and Lightning's own way to shard one, a dealer and its number of steps.
MakeDealer = Callable[[Any, Callable[[Any], Any]], tuple[Dealer, int | None]]


class Placeholder:
    """Stands for a dealt loader while Lightning measures and starts it, so that nothing is read."""

    dealer: Dealer

    def __init__(self, dealer: Dealer, length: int | None) -> None:
        vars(self).update(dealer=dealer, _length=length)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A stream has no length.")
        return int(self._length)

    def __getattr__(self, name: str) -> Any:
        if name in (*_STATE, "dataset"):  # the dealer loads the state, and knows the true length
            raise AttributeError(name)
        return getattr(vars(self)["dealer"].shown, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.dealer.shown, name, value)


@contextlib.contextmanager
def loaders_dealt(trainer: Trainer, makers: Mapping[str, MakeDealer]) -> Iterator[None]:
    """Lightning gets a ``Placeholder`` for each loader of a stage in ``makers``."""
    pending: list[tuple[MakeDealer, Callable[[Any], Any]]] = []

    def prepare(stock: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any) -> Any:
        if (make := makers.get(mode.value)) is not None:
            pending.append((make, lambda loader: stock(loader, shuffle=shuffle, mode=mode)))
        elif not has_global_batches(dataloader):
            return stock(dataloader, shuffle=shuffle, mode=mode)
        return dataloader

    def process(stock: Callable[[Any], Any], dataloader: Any) -> Any:
        make, shard_by_host = pending.pop() if pending else (None, None)
        dataloader = stock(dataloader)
        return (
            Placeholder(*make(dataloader, shard_by_host)) if make and shard_by_host else dataloader
        )

    with (
        wrapped(trainer._data_connector, "_prepare_dataloader", prepare),
        wrapped(trainer.strategy, "process_dataloader", process),
    ):
        yield


def take_placeholders(loop: Any) -> list[Placeholder] | None:
    """After ``setup_data``: show the loaders to user code again. None unless they are new."""
    combined = loop._combined_loader
    if combined is None or not any(isinstance(x, Placeholder) for x in combined.flattened):
        return None
    placeholders = combined.flattened
    combined.flattened = [each.dealer.shown for each in placeholders]
    return placeholders


class Fetched(NamedTuple):
    batch: Any
    step: Step
    dataloader_idx: int = 0


class Feed:
    """Takes the place of the ``CombinedLoader`` in one of Lightning's fetchers.

    A step that takes ``dataloader_iter`` may fetch more than once. ``on_later_fetch`` then says
    whether it gets that batch.
    """

    def __init__(self, fetcher: Any) -> None:
        require(fetcher, "done", "fetched", "iterator", "length", "_combined_loader")
        self.step_fetches = type(fetcher).__name__ == "_DataLoaderIterDataFetcher"
        self.on_later_fetch: Callable[[Fetched], bool] = lambda fetched: True
        self.latest: Fetched | None = None
        self._fetcher, self._stock = fetcher, fetcher._combined_loader
        self._next: Fetched | None = None
        self._batches: Iterator[Fetched] = iter(())
        self._loaders = 1
        fetcher._combined_loader = fetcher.iterator = self

    def begin(
        self, batches: Iterator[Fetched], length: int | None, first_step: int = 0, loaders: int = 1
    ) -> None:
        fetcher = self._fetcher
        self._batches, self._next, self._loaders = batches, None, loaders
        fetcher.length, fetcher.fetched, fetcher.done = length, first_step, False

    def peek(self) -> Fetched | None:
        """The batch that Lightning will get next."""
        if self._next is None:
            self._next = next(self._batches, None)
        return self._next

    def replace(self, fetched: Fetched | None) -> None:
        """In place of the batch that ``peek`` gave."""
        self._next = fetched

    def __next__(self) -> tuple[Any, int, int]:
        is_later = self._next is None and self.step_fetches
        while (fetched := self.peek()) is not None:
            self.latest, self._next = fetched, None
            batch, step, dataloader_idx = fetched
            self._fetcher.done = step.is_last and dataloader_idx + 1 == self._loaders
            if not is_later or self.on_later_fetch(fetched):
                return batch, step.index, dataloader_idx
        raise StopIteration

    def __iter__(self) -> "Feed":
        return self

    def reset(self) -> None:
        self._batches, self._next, self.latest = iter(()), None, None
        self._stock.reset()


def is_dealt(trainer: Trainer) -> bool:
    """Whether dealers lead the running loop."""
    loop: Any = trainer._active_loop
    return isinstance(getattr(loop._data_fetcher, "iterator", None), Feed)


def combine(combined: Any, batches: list[Any]) -> Any:
    """One batch of each loader, in the structure in which the user gave the loaders."""
    require(combined, "_spec")
    return tree_unflatten(batches, combined._spec)


def combining_mode(combined: Any) -> str:
    require(combined, "_mode")
    return str(combined._mode)


def limited(length: int | None, limit: float) -> int | None:
    """``limit`` is a Trainer's: a number of batches, or a share of them."""
    if isinstance(limit, int):
        return limit if length is None else min(length, limit)
    return None if length is None else int(length * limit)


def shards_loaders(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def running_loaders(trainer: Trainer) -> list[tuple[list[Any], float]]:
    """For each ``dataloader_idx``, the loaders behind its batches and its most steps."""
    loop: Any = trainer._active_loop
    combined, steps = loop._combined_loader, loop.max_batches
    mode = combining_mode(combined)
    if mode == "sequential":
        return [([loader], most) for loader, most in zip(combined.flattened, steps, strict=True)]
    if isinstance(steps, list):
        steps = min(steps) if mode == "min_size" else max(steps)
    return [(combined.flattened, steps)]


def unwrapped_batches(loader: DataLoader[Any]) -> Any:
    """For prediction, Lightning wraps the batch sampler to record its indices."""
    batches = loader.batch_sampler
    while type(batches).__name__ == _INDEX_WRAPPER:
        require(batches, "_batch_sampler")
        batches = vars(batches)["_batch_sampler"]
    return batches


def wrapped_sampler(sampler: object) -> Any:
    """The user's sampler inside Lightning's distributed wrapper, or None if this is no wrapper."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


def has_global_batches(loader: Any) -> bool:
    if not isinstance(loader, DataLoader):
        return False
    return any(isinstance(each, GlobalBatches) for each in (loader.batch_sampler, loader.sampler))
