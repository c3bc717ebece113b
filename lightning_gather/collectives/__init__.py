"""Gathers and reductions of nested, uneven data."""

from lightning_gather import _errors
from lightning_gather._errors import GatherMismatchError
from lightning_gather._moved import keep_importable
from lightning_gather._tree import Rows
from lightning_gather.collectives._bucket import TensorBucket
from lightning_gather.collectives._gather import GatherLayer, all_gather, gather
from lightning_gather.collectives._reductions import all_reduce, global_mean, local_slice

keep_importable(
    f"{__name__}._errors",
    GatherMismatchError=GatherMismatchError,
    **{cls.__name__: cls for cls in _errors.PEER_ERRORS.values()},
)

__all__ = [
    "GatherLayer",
    "GatherMismatchError",
    "Rows",
    "TensorBucket",
    "all_gather",
    "all_reduce",
    "gather",
    "global_mean",
    "local_slice",
]
