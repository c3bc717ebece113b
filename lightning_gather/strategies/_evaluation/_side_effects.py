"""Notices what a step does to state that the strategy cannot take back."""

import numbers
import zlib
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric, MetricCollection

from lightning_gather._torch_internals import count_writes
from lightning_gather.strategies._attributes import CONTAINERS, Path, holders_of, walk_attributes

_MOST_COMPARED = 2**16  # elements; a larger array is taken for data


class StateSummary:
    """The numbers, tensors and lengths in the user's attributes, at one moment."""

    def __init__(self, trainer: Trainer) -> None:
        self._values: dict[Path, Any] = {}
        self._tensors: dict[Path, Tensor] = {}  # keeps them alive, so that their ids stay theirs
        self._copies: dict[Path, Tensor] = {}
        self._filled: set[Path] = set()  # where a tensor or a metric is
        layers: dict[Path, set[str]] = {}  # each submodule's buffers
        for path, value in walk_attributes(trainer, _users_objects(trainer)):
            kind: type = type(value)
            is_plain = path[:-1] in layers and path[-1] not in layers[path[:-1]]
            if is_plain and (value is None or issubclass(kind, Tensor)):
                continue  # a layer's cache
            if issubclass(kind, Metric | MetricCollection):
                self._filled.add(path)
            elif issubclass(kind, Module):
                layers[path] = {name for name, _ in value.named_buffers(recurse=False)}
            elif value is None:
                self._values[path] = None
            elif issubclass(kind, Tensor):
                self._note_tensor(path, value)
            elif issubclass(kind, np.ndarray):
                self._filled.add(path)
                is_small = value.size <= _MOST_COMPARED
                self._values[path] = value.shape, is_small and zlib.crc32(value.tobytes())
            elif issubclass(kind, CONTAINERS):
                self._values[path] = len(value)
            elif issubclass(kind, numbers.Real) and not isinstance(value, bool):
                self._values[path] = value if value == value else "nan"

    def changes_since(self, earlier: "StateSummary") -> list[str]:
        """The attributes in which something that was there before is no longer the same."""
        paths = [
            path
            for path, value in earlier._values.items()
            if self._values.get(path, value) != value
            or (
                path in earlier._copies
                and not _is_same(earlier._copies[path], self._tensors.get(path))
            )
        ]
        return list(dict.fromkeys(f"{path[0]}.{path[1]}" for path in paths))

    def is_filled_since(self, earlier: "StateSummary") -> bool:
        """Whether a tensor or a metric now stands where there was none, and no number either."""
        new = self._filled - earlier._filled
        return any(earlier._values.get(path) is None for path in new)

    def _note_tensor(self, path: Path, tensor: Tensor) -> None:
        self._filled.add(path)
        self._tensors[path] = tensor
        if not tensor.is_inference():
            self._values[path] = id(tensor), count_writes(tensor)
            return
        self._values[path] = (id(tensor),)  # it has no version, so its content must tell
        if tensor.numel() <= _MOST_COMPARED and tensor.layout == torch.strided:
            self._copies[path] = tensor.clone()


def _is_same(copy: Tensor, tensor: Tensor | None) -> bool:
    return tensor is None or (
        copy.shape == tensor.shape and bool(torch.isclose(copy, tensor, 0, 0, equal_nan=True).all())
    )


def _users_objects(trainer: Trainer) -> list[object]:
    bar = trainer.progress_bar_callback
    return [each for each in holders_of(trainer) if each is not bar and not handles_stand_ins(each)]


def handles_stand_ins(callback: object) -> bool:
    """This package's callbacks keep nothing of a stand-in step."""
    return getattr(callback, "handles_stand_ins", False)
