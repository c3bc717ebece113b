"""Seeds the global generators for a while, and then gives them their states back."""

import contextlib
import hashlib
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_ODD = 0x9E3779B1  # spreads neighbouring positions over all 32 bits


def mix(*parts: int | str) -> int:
    """A seed of 63 bits, unrelated to that of any other ``parts``."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def global_seed(default: int) -> int:
    """That of Lightning's ``seed_everything``, if it was called."""
    return int(os.getenv("PL_GLOBAL_SEED", default))


def seed_generators(seed: int, position: int = 0) -> None:
    """All three are Mersenne twisters, so the same seed would give them the same numbers."""
    seed += position * _ODD
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)  # torch.manual_seed is 100 times slower
    np.random.seed((seed + 1) & 0xFFFFFFFF)
    random.seed(seed)


def save_generators() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.default_generator.get_state()


def load_generators(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.default_generator.set_state(states[2])


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Draws in this block do not advance the generators of Python, NumPy and torch's CPU."""
    states = save_generators()
    try:
        yield
    finally:
        load_generators(states)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The block draws as after ``seed_everything(seed)``."""
    with generators_kept():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**64)
        yield


def export_generators(states: tuple[Any, ...]) -> dict[str, Any]:
    """In types that ``torch.load(weights_only=True)`` accepts."""
    name, keys, *rest = states[1]
    return {"python": states[0], "numpy": (name, keys.tolist(), *rest), "cpu": states[2]}


def import_generators(stored: dict[str, Any]) -> tuple[Any, ...]:
    name, keys, *rest = stored["numpy"]
    return stored["python"], (name, np.array(keys, np.uint32), *rest), stored["cpu"].cpu()


class StepDraws:
    """Switches torch between the numbers that all ranks share and this rank's own for one step.

    With ``shares_cpu`` only the accelerator's generator switches.
    """

    def __init__(self, seed: int, device: torch.device, shares_cpu: bool = False) -> None:
        self._seed, self._is_own = seed, False
        self._generators = [] if shares_cpu else [torch.default_generator]
        if device.type != "cpu":
            module = torch.get_device_module(device)
            if generators := getattr(module, "default_generators", ()):
                index = module.current_device() if device.index is None else device.index
                self._generators.append(generators[index])
        self._waiting: list[torch.Tensor] | None = None  # the states that are not in use

    def switch(self, own: bool) -> bool:
        """Returns whether this rank's own numbers were in use before."""
        if own == self._is_own:
            return own
        states = [each.get_state() for each in self._generators]
        for at, generator in enumerate(self._generators):
            if self._waiting is None:
                generator.manual_seed(self._seed)
            else:
                generator.set_state(self._waiting[at])
        self._waiting, self._is_own = states, own
        return not own
