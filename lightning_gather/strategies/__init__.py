"""Strategies under which any number of ranks gives the results of one device."""

from lightning_gather.strategies._ddp import GatherDDPStrategy
from lightning_gather.strategies._mixin import GatherStrategyMixin

__all__ = ["GatherDDPStrategy", "GatherStrategyMixin"]
