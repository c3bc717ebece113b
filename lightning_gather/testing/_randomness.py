"""Random numbers, which differ between one process and several for no fault of the module."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn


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
