"""torchmetrics metrics whose states join exactly over updates and ranks."""

from lightning_gather.metrics._fuse import fuse_sync
from lightning_gather.metrics._gather_metric import GatherMetric
from lightning_gather.metrics._knn import KNNAccuracy
from lightning_gather.metrics._retrieval import EmbeddingRetrieval

__all__ = ["EmbeddingRetrieval", "GatherMetric", "KNNAccuracy", "fuse_sync"]
