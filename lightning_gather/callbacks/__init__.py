"""Callbacks that deliver the outputs of all ranks as one process would have made them."""

from lightning_gather.callbacks._outputs import GatherOutputs

__all__ = ["GatherOutputs"]
