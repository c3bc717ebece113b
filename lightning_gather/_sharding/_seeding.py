"""Seeds the global generators for a while, and then gives them their states back."""

import contextlib
import hashlib
import os
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_ODD = 0x9E3779B1  # spreads neighbouring positions over all 32 bits


def mix(*parts: int | str) -> int:
    """A seed of 63 bits, unrelated to that of any other ``parts``."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def global_seed(default: int) -> int:
    """That of Lightning's ``seed_everything``, if it was called."""
    return int(os.getenv("PL_GLOBAL_SEED", default))


def draw_seed() -> int:
    """From torch's generator, so that the user's seeding counts and the next one differs."""
    return int(torch.randint(2**62, (), device="cpu"))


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


class generators_set_aside:
    """As ``generators_kept``, for a block that seeds before it draws, in a quarter of the time."""

    _spare = np.random.MT19937(0)  # to swap NumPy's generator is far quicker than to copy it
    thread: int | None = None  # that is in such a block

    def __enter__(self) -> None:
        self._outer, generators_set_aside.thread = self.thread, threading.get_ident()
        self._python, self._torch = random.getstate(), torch.default_generator.get_state()
        self._numpy = get_bit_generator()
        set_bit_generator(self._spare)

    def __exit__(self, *error: object) -> None:
        generators_set_aside.thread = self._outer
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        torch.default_generator.set_state(self._torch)


class OwnGenerators:
    """Each block under this goes on drawing where the last one stopped, whatever came between."""

    def __init__(self, seed: int) -> None:
        self._numpy: np.random.BitGenerator = np.random.MT19937(seed)
        self._python = random.Random(seed).getstate()
        self._torch = torch.Generator().manual_seed(mix(seed)).get_state()

    def __enter__(self) -> None:
        python, numpy = random.getstate(), get_bit_generator()
        cpu = torch.default_generator.get_state()
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        torch.default_generator.set_state(self._torch)
        self._python, self._numpy, self._torch = python, numpy, cpu

    def __exit__(self, *error: object) -> None:
        self.__enter__()  # which swaps them back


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
