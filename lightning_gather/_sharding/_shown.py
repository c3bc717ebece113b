"""The loader that user code sees during a run: of the user's class, with this rank's share."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from lightning_gather._sharding._shares import Shares


def show_share(loader: Any, shares: Shares) -> Any:
    sampling = shares.sampling
    shown = copy.copy(loader)
    indices = _ShardSampler(sampling.sampler, shares, unpacks=sampling.is_batched)
    batches = _ShardSampler(sampling.source, shares, unpacks=False) if sampling.is_batched else None
    if batches is not None:
        vars(batches)["sampler"] = indices
    vars(shown).update(sampler=indices, batch_sampler=batches, _iterator=None, _unsharded=loader)
    return shown


def unsharded(loader: Any) -> Any:
    """The user's own loader, in case one that was shown is passed to a Trainer again."""
    return getattr(loader, "__dict__", {}).get("_unsharded", loader)


class _ShardSampler:
    """Yields this rank's share, and leaves all else to the user's sampler."""

    def __init__(self, original: Any, shares: Shares, unpacks: bool) -> None:
        vars(self).update(_original=original, _shares=shares, _unpacks=unpacks)

    def set_epoch(self, epoch: int) -> None:
        self._shares.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._shares.batches():
            yield from batch if self._unpacks else [batch]

    def __len__(self) -> int:
        length = self._shares.count_rows() if self._unpacks else self._shares.count_steps()
        if length is None:
            raise TypeError(f"{type(self._original).__name__} has no length.")
        return int(length)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)  # the state of another iterator would mislead torchdata
        return getattr(vars(self)["_original"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)

    def __reduce__(self) -> tuple[Callable[[Any], Any], tuple[Any]]:
        return _unchanged, (self._original,)


def _unchanged(sampler: Any) -> Any:
    return sampler
