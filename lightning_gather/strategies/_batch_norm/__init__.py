"""BatchNorm over the rows of all ranks, within a training step."""

from lightning_gather.strategies._batch_norm._function import is_layer_call
from lightning_gather.strategies._batch_norm._layers import JoinedLayers

__all__ = ["JoinedLayers", "is_layer_call"]
