"""Remembers how far this rank has read its streams, and takes them back there."""

import collections
import contextlib
import copy
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_gather._lightning import TrainingLoop

Snapshot = dict[str, Any]


class StreamReader:
    """One epoch's batches of this rank.

    The streams' states are saved as they pass, since Lightning reads one batch ahead.
    """

    def __init__(self, loop: TrainingLoop, saves_every: int) -> None:
        self._loop, self._saves_every = loop, saves_every
        self._holders = [_state_holder(loader) for loader in loop.loaders]
        self.has_state = all(holder is not None for holder in self._holders)
        self._taken, self._is_done = 0, False
        # A checkpoint may fall before the end of the latest step, and then needs the one before.
        self.snapshots: collections.deque[Snapshot] = collections.deque(maxlen=2)

    def start(self) -> None:
        if self.has_state:  # as the epoch before has left them
            self.snapshots.append({"taken": 0, "is_done": True, "states": self._states()})
        self._loop.start_loaders()

    def resume(self, steps: int, snapshot: Snapshot | None) -> None:
        """Go on after ``steps`` batches. Those after the ``snapshot`` are read and dropped."""
        if snapshot is not None and self.has_state:
            for holder, state in zip(self._holders, snapshot["states"], strict=True):
                holder.load_state_dict(copy.deepcopy(state))
            self._taken, self._is_done = snapshot["taken"], snapshot["is_done"]
            self.snapshots.append(snapshot)
        if self._is_done:
            # To read on would begin the next epoch. A loader applies its state as it is iterated.
            for holder, loader in zip(self._holders, self._loop.loaders, strict=True):
                if holder is loader:
                    iter(loader)
            return
        self._loop.start_loaders(self._taken)
        with contextlib.suppress(StopIteration):
            while self._taken < steps:
                self.fetch()

    def forget_loaded_states(self) -> None:
        """A Hugging Face dataset would go back to its loaded state in every later epoch."""
        for dataset in self._loop.datasets:
            if hasattr(dataset, "_starting_state_dict"):
                dataset.load_state_dict(None)

    def fetch(self) -> Any:
        if self._is_done:
            raise StopIteration
        is_due = self.has_state and (self._taken + 1) % self._saves_every == 0
        states = self._states() if is_due and self._loop.reads_ahead else None
        batch = self._loop.fetch()
        self._taken, self._is_done = self._taken + 1, not self._loop.has_more
        if is_due or (self.has_state and self._is_done):
            states = self._states() if states is None or self._is_done else states
            self.snapshots.append(
                {"taken": self._taken, "is_done": self._is_done, "states": states}
            )
        return batch

    def _states(self) -> list[Any]:
        return [copy.deepcopy(holder.state_dict()) for holder in self._holders]


def _state_holder(loader: Any) -> Any:
    """The loader, or else its dataset if that is read in this process. None if it has no state."""
    reads_here = isinstance(loader, DataLoader) and not loader.num_workers
    streams = reads_here and isinstance(loader.dataset, IterableDataset)
    for holder in loader, loader.dataset if streams else None:
        if hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict"):
            return holder
    return None
