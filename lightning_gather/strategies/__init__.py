"""Strategies that route the collectives and make evaluation exact."""

from lightning_gather.strategies._ddp import GatherDDPStrategy
from lightning_gather.strategies._mixin import GatherStrategyMixin

__all__ = ["GatherDDPStrategy", "GatherStrategyMixin"]
