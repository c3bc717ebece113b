"""Callbacks that deliver the outputs of all ranks as one process would have made them."""

from lightning_gather.callbacks._outputs import GatherOutputs
from lightning_gather.callbacks._writer import GatherPredictionWriter

__all__ = ["GatherOutputs", "GatherPredictionWriter"]
