"""Metrics that rank embeddings by their similarity."""

from lightning_gather.metrics._ranking._knn import KNNAccuracy
from lightning_gather.metrics._ranking._retrieval import EmbeddingRetrieval

__all__ = ["EmbeddingRetrieval", "KNNAccuracy"]
