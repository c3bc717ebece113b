"""Random numbers, which differ between one process and several for no fault of the module."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn
from torch.utils.data import Dataset


class SeededSamples(Dataset[Any]):
    """Gives each sample the same augmentations, whichever rank loads it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        with isolate_rng(include_cuda=False):
            random.seed(index)
            np.random.seed(index)
            torch.default_generator.manual_seed(index)
            return self._dataset[index]


def generator_states() -> tuple[Any, ...]:
    """Those of the global generators, in a form that compares with ``==``."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), bytes(keys), position, torch.get_rng_state().numpy().tobytes()  # type: ignore[arg-type]


def dropout_layers(module: nn.Module) -> list[str]:
    names = (name for name, layer, _ in _dropout_rates(module) if layer.training)
    return list(dict.fromkeys(name or type(module).__name__ for name in names))


def switch_off_dropout(module: nn.Module) -> None:
    for _, layer, attribute in list(_dropout_rates(module)):
        setattr(layer, attribute, 0.0)


def _dropout_rates(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """By their names, since attention and recurrent layers hold a rate and no ``nn.Dropout``."""
    for name, layer in module.named_modules():
        is_dropout = any(word in type(layer).__name__ for word in ("Drop", "StochasticDepth"))
        for attribute, value in vars(layer).items():
            is_rate = "drop" in attribute or (is_dropout and attribute == "p")
            if is_rate and isinstance(value, float) and 0 < value < 1:
                yield name, layer, attribute
