"""The private names of Lightning that the strategy needs, each under a test."""

import warnings
from collections.abc import Callable, Sized
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader


def group_timeout(strategy: object) -> timedelta | None:
    return getattr(strategy, "_timeout", None)


def intercept_evaluation_loaders(
    trainer: Trainer, ranks: int, change: Callable[[Any, str], Any]
) -> Callable[[], None]:
    """Pass each evaluation loader, with its sampler injected, through ``change(loader, stage)``.

    The public ``process_dataloader`` is not told the stage, and comes after the warning and the
    assertion that are avoided here. The returned function ends the interception.
    """
    connector: Any = trainer._data_connector
    prepare = connector._prepare_dataloader

    def prepare_and_change(dataloader: Any, shuffle: bool, mode: Any) -> Any:
        stage = mode.value
        if stage == "train":
            return prepare(dataloader, shuffle=shuffle, mode=mode)
        sampler = dataloader.sampler if isinstance(dataloader, DataLoader) else None
        if stage == "predict" and isinstance(sampler, Sized) and 0 < len(sampler) < ranks:
            mode = type(mode).TESTING  # pads, where prediction's sampler would fail an assertion
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using `DistributedSampler` with the dataloaders")
            dataloader = prepare(dataloader, shuffle=shuffle, mode=mode)
        return change(dataloader, stage)

    connector._prepare_dataloader = prepare_and_change
    return lambda: delattr(connector, "_prepare_dataloader")
