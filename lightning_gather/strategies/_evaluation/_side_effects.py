"""Notices what a step does to the user's attributes, and puts them back."""

import collections
import copy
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
_MUTABLE = list, collections.deque, set, dict


class UserState:
    """The numbers, tensors and lengths in the user's attributes, at one moment.

    With ``copies`` it can put them back.
    """

    def __init__(self, trainer: Trainer, copies: bool = False) -> None:
        self._values: dict[Path, Any] = {}
        self._objects: dict[Path, Any] = {}  # keeps them alive, so that their ids stay theirs
        self._copies: dict[Path, Any] = {}
        self._filled: set[Path] = set()  # where a tensor or a metric is
        layers: dict[Path, set[str]] = {}  # each submodule's buffers
        holders = _users_objects(trainer)
        self._owners: dict[Path, Any] = {}
        for path, owner, value in walk_attributes(trainer, holders):
            kind: type = type(value)
            is_plain = path[:-1] in layers and path[-1] not in layers[path[:-1]]
            if is_plain and (value is None or issubclass(kind, Tensor)):
                continue  # a layer's cache
            self._objects[path], self._owners[path] = value, owner
            if issubclass(kind, Metric | MetricCollection):
                self._filled.add(path)
            elif issubclass(kind, Module):
                layers[path] = {name for name, _ in value.named_buffers(recurse=False)}
            elif value is None:
                self._values[path] = None
            elif issubclass(kind, Tensor | np.ndarray):
                self._note_array(path, value, copies)
            elif issubclass(kind, CONTAINERS):
                self._values[path] = len(value)
                if copies and issubclass(kind, _MUTABLE):
                    self._copies[path] = dict(value) if isinstance(value, dict) else list(value)
            elif issubclass(kind, numbers.Real) and not isinstance(value, bool):
                self._values[path] = value if value == value else "nan"

    def changes_since(self, earlier: "UserState") -> list[str]:
        """The attributes in which something that was there before is no longer the same."""
        paths = [
            path
            for path, value in earlier._values.items()
            if self._values.get(path, value) != value
        ]
        return list(dict.fromkeys(f"{path[0]}.{path[1]}" for path in paths))

    def is_filled_since(self, earlier: "UserState") -> bool:
        """Whether a tensor or a metric now stands where there was none, and no number either."""
        new = self._filled - earlier._filled
        return any(earlier._values.get(path) is None for path in new)

    def put_back(self, keeps_forms: bool) -> None:
        """``keeps_forms`` is for a rank that takes no other step, and may not end with nothing.

        Its lists keep their new tensors with no rows, and what cannot be emptied so stays.
        """
        for path, value in self._objects.items():
            if path not in self._values or (keeps_forms and value is None):
                continue
            attributes = getattr(self._owners[path], "__dict__", {})
            for held in attributes, attributes.get("_buffers", {}):
                if path[-1] in held:
                    held[path[-1]] = value
            if path not in self._copies:
                continue
            if isinstance(value, Tensor | np.ndarray):
                self._put_back_array(path, value)
            elif self._put_back_items(value, self._copies[path], keeps_forms):
                self._values[path] = len(value)

    def _note_array(self, path: Path, array: Any, copies: bool) -> None:
        self._filled.add(path)
        is_tensor = isinstance(array, Tensor)
        is_dense = not is_tensor or (type(array) is Tensor and array.layout == torch.strided)
        is_small = is_dense and (array.numel() if is_tensor else array.size) <= _MOST_COMPARED
        if is_small and copies:
            self._copies[path] = array.detach().clone() if is_tensor else copy.copy(array)
        if is_tensor and not array.is_inference():
            self._values[path] = id(array), count_writes(array)
        else:  # it has no count of writes, so its content must tell
            content = (array.tolist() if is_tensor else array.tobytes()) if is_small else b""
            self._values[path] = array.shape, zlib.crc32(repr(content).encode())

    def _put_back_array(self, path: Path, array: Any) -> None:
        earlier, saved = self._values[path], self._copies[path]
        self._note_array(path, array, copies=False)
        if self._values[path] != earlier and array.shape == saved.shape:
            with torch.no_grad():
                array[...] = saved
            self._note_array(path, array, copies=False)
        else:
            self._values[path] = earlier

    @staticmethod
    def _put_back_items(container: Any, saved: Any, keeps_forms: bool) -> bool:
        if isinstance(container, dict):
            for key in container.keys() - saved.keys():
                if keeps_forms or isinstance(container[key], Metric | MetricCollection):
                    continue  # the other ranks have it, and may expect it here
                del container[key]
            dict.update(container, saved)
            return all(
                isinstance(container[key], Module) for key in container.keys() - saved.keys()
            )
        if keeps_forms and isinstance(container, list) and (added := container[len(saved) :]):
            if not all(isinstance(each, Tensor | np.ndarray) and each.ndim for each in added):
                return False
            saved = saved + [each[:0] for each in added]
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
        return True


def _users_objects(trainer: Trainer) -> list[object]:
    bar = trainer.progress_bar_callback
    return [each for each in holders_of(trainer) if each is not bar and not handles_stand_ins(each)]


def handles_stand_ins(callback: object) -> bool:
    """This package's callbacks keep nothing of a stand-in step."""
    return getattr(callback, "handles_stand_ins", False)
