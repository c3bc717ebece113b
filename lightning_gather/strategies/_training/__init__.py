"""Keeps the ranks' training steps together, and with ``exact_train`` makes them one process's."""

from lightning_gather.strategies._training._mixin import TrainingMixin

__all__ = ["TrainingMixin"]
