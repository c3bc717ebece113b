"""Gathers of nested, uneven data. The only part of the package that communicates."""

from lightning_gather.collectives._bucket import TensorBucket
from lightning_gather.collectives._errors import GatherMismatchError
from lightning_gather.collectives._gather import GatherLayer, all_gather, gather
from lightning_gather.collectives._structure import Rows

__all__ = ["GatherLayer", "GatherMismatchError", "Rows", "TensorBucket", "all_gather", "gather"]
