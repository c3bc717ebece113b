"""Strategies under which any number of ranks gives the results of one device."""

import importlib
import sys

from lightning_gather.strategies._ddp import GatherDDPStrategy
from lightning_gather.strategies._mixin import GatherStrategyMixin

__all__ = ["GatherDDPStrategy", "GatherStrategyMixin"]

if "pytorch_lightning" in sys.modules:  # register the names there too, but never load it for that
    importlib.import_module(f"{__name__}.pl")
