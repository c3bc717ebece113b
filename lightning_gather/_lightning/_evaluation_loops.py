"""Leads Lightning's validation, test and prediction loops over dealt loaders."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from lightning.pytorch import Trainer

from lightning_gather._comm import use_step
from lightning_gather._lightning._loaders import (
    Feed,
    Fetched,
    MakeDealer,
    Placeholder,
    combine,
    combining_mode,
    limited,
    shards_loaders,
    take_placeholders,
)
from lightning_gather._lightning._names import overridden, uses, wrapped
from lightning_gather._sharding import (
    Cursor,
    Dealer,
    Epoch,
    RunningStep,
    Settings,
    Start,
    draw_seed,
    global_seed,
    make_dealer,
)

uses(
    "exact_eval",
    "_logger_connector.on_batch_start",
    "test_loop._combined_loader",
    "test_loop._data_fetcher",
    "test_loop._evaluation_step",
    "test_loop._is_sequential",
    "test_loop._max_batches",
    "predict_loop._combined_loader",
    "predict_loop._data_fetcher",
    "predict_loop._get_batch_indices",
    "predict_loop._predict_step",
    "predict_loop._predictions",
)
_installed: "weakref.WeakKeyDictionary[Any, weakref.ref[DealtEvaluation]]"
_installed = weakref.WeakKeyDictionary()


class Resumer(Protocol):
    """What a writer with ``resume=True`` adds to a prediction."""

    def start(
        self, dealers: list[Dealer], epochs: list[Epoch], restart: Callable[[int, Cursor], Epoch]
    ) -> None:
        """Before the first batch. ``restart`` replaces a loader's epoch by one from a cursor."""

    def watching(self, dataloader_idx: int) -> contextlib.AbstractContextManager[None]:
        """Around each step and its hooks."""


class DealtEvaluation:
    """For one call of a Trainer. On several ranks, a subclass decides what idle ranks do."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.resumer: Resumer | None = None
        self._trainer, self._comm = trainer, settings.comm
        self._settings = dataclasses.replace(settings, may_shard=shards_loaders(trainer))
        self._placeholders: dict[int, list[Placeholder]] = {}  # by loop
        self._feeds: dict[int, Feed] = {}

    @property
    def makers(self) -> dict[str, MakeDealer]:
        stages = "sanity_check", "validate", "test", "predict"
        return dict.fromkeys(stages, self._make_dealer)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Enter ``loaders_dealt`` with its ``makers`` too."""
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            _installed[trainer] = weakref.ref(self)
            stack.callback(_installed.pop, trainer, None)
            stack.callback(self._close, None)
            for loop in *evaluation_loops(trainer), trainer.predict_loop:
                step = "_predict_step" if loop is trainer.predict_loop else "_evaluation_step"
                calls = {"setup_data": self._set_up, "reset": self._reset, step: self._step}
                for name, call in calls.items():
                    stack.enter_context(wrapped(loop, name, functools.partial(call, loop)))
            stack.enter_context(
                overridden(trainer.predict_loop, "_get_batch_indices", self._batch_indices)
            )
            yield

    def agree_on_seed(self, own: int) -> int:
        return own

    def run_step(self, run: Callable[[], None], fetched: Fetched) -> None:
        """``run`` holds the step and its hooks. A rank may sit out by not calling it."""
        with use_step(RunningStep(step=fetched.step)):
            run()

    def end_loader(self, index: int) -> None:
        """Every rank calls this, also after a loader with no step."""

    @contextlib.contextmanager
    def predictions_dropped(self) -> Iterator[None]:
        """Keep a step out of what ``predict`` returns and a ``BasePredictionWriter`` is given."""
        loop: Any = self._trainer.predict_loop
        records = [*loop._predictions, *loop.epoch_batch_indices]
        lengths = [len(record) for record in records]
        yield
        for record, length in zip(records, lengths, strict=True):
            del record[length:]

    def _make_dealer(self, loader: Any, shard: Callable[[Any], Any]) -> tuple[Dealer, int | None]:
        dealer = make_dealer(loader, dataclasses.replace(self._settings, shard_by_host=shard))
        return dealer, dealer.count_steps(Start(global_seed(0)), may_read=False)

    def _set_up(self, loop: Any, set_up: Callable[[], None]) -> None:
        set_up()
        if (placeholders := take_placeholders(loop)) is not None:
            self._close(id(loop))
            self._placeholders[id(loop)] = placeholders

    def _close(self, loop: int | None) -> None:
        for key in list(self._placeholders) if loop is None else [loop]:
            for each in self._placeholders.pop(key, ()):
                each.dealer.close()

    def _reset(self, loop: Any, reset: Callable[[], None]) -> None:
        if id(loop) not in self._placeholders:  # an earlier fit has set this loop up
            loop._combined_loader = None
            loop.setup_data()
        combined = loop._combined_loader
        shown, combined.flattened = combined.flattened, self._placeholders[id(loop)]
        try:
            reset()
        finally:
            combined.flattened = shown
        loaders = len(shown) if combining_mode(combined) == "sequential" else 1
        feed = self._feeds[id(loop)] = Feed(loop._data_fetcher)
        feed.on_later_fetch = lambda fetched: not fetched.step.is_stand_in
        feed.begin(self._batches(loop), None, loaders=loaders)

    def _batches(self, loop: Any) -> Iterator[Fetched]:
        """It begins after the hooks that start the epoch."""
        combined, dealers = loop._combined_loader, [x.dealer for x in self._placeholders[id(loop)]]
        mode = combining_mode(combined)
        groups = [[each] for each in dealers] if mode == "sequential" else [dealers]
        resumer = self.resumer if self._trainer.predicting else None
        # Each run of a prediction that resumes must draw the same order.
        seed = self.agree_on_seed(global_seed(0) if resumer else draw_seed())
        epochs: dict[int, Epoch] = {}

        def start(index: int, cursor: Cursor | None = None) -> Epoch:
            cursors, first_step = ([cursor], cursor.steps) if cursor else (None, 0)
            at = Start(seed, loader=index)
            epochs[index] = Epoch(groups[index], at, False, mode, self._limit, cursors, first_step)
            return epochs[index]

        if resumer is not None:
            resumer.start(dealers, [start(index) for index in range(len(groups))], start)
        for index, group in enumerate(groups):
            epoch = epochs.get(index) or start(index)
            lengths = loop.max_batches if self._trainer.predicting else loop._max_batches
            if len(group) == 1 and epoch.length is not None and not self._trainer.sanity_checking:
                lengths[index] = epoch.length
            for batches, step in epoch.steps():
                batch = batches[0] if mode == "sequential" else combine(combined, batches)
                yield Fetched(batch, step, index)
            del epochs[index]
            self.end_loader(index)

    def _limit(self, length: int | None) -> int | None:
        trainer = self._trainer
        stage = "predict" if trainer.predicting else "test" if trainer.testing else "val"
        length = limited(length, getattr(trainer, f"limit_{stage}_batches"))
        most = trainer.num_sanity_val_steps
        return (
            limited(length, most) if trainer.sanity_checking and isinstance(most, int) else length
        )

    def _step(self, loop: Any, step: Callable[..., None], *args: Any) -> None:
        feed, trainer = self._feeds[id(loop)], self._trainer
        if (fetched := feed.peek() if feed.step_fetches else feed.latest) is None:
            raise StopIteration
        has_run = False

        def run() -> None:
            nonlocal has_run
            has_run = True
            resumer = self.resumer if trainer.predicting else None
            with resumer.watching(fetched.dataloader_idx) if resumer else contextlib.nullcontext():
                step(*args)

        self.run_step(run, fetched)
        if not has_run:
            feed.replace(None)
        if not has_run and not trainer.predicting:
            # Tell Lightning which loader's logged values it is to collect next.
            is_one_of_many = loop._is_sequential and loop.num_dataloaders > 1
            index = fetched.dataloader_idx if is_one_of_many else None
            trainer._logger_connector.on_batch_start(None, index)
        if loop._data_fetcher.done:
            feed.peek()  # Lightning will not ask again, and the last loader has yet to end

    def _batch_indices(self, dataloader: Any) -> Any:
        fetched = self._feeds[id(self._trainer.predict_loop)].latest
        is_known = fetched is not None and isinstance(fetched.step.share.indices, list)
        return {fetched.step.index: fetched.step.share.indices} if fetched and is_known else []


def dealt_evaluation(trainer: Trainer) -> DealtEvaluation | None:
    """The one that is installed."""
    return _installed[trainer]() if trainer in _installed else None


def evaluation_loops(trainer: Trainer) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def keeps_predictions(trainer: Trainer) -> bool:
    return trainer.predict_loop.return_predictions
