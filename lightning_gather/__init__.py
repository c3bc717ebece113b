"""Any number of ranks gives the answer of one process.

The collectives are here. Import the rest from ``lightning_gather.losses``, ``.metrics``,
``.callbacks`` and ``.strategies``; only the last two load Lightning.
"""

from lightning_gather._search import search
from lightning_gather.collectives import (
    GatherLayer,
    GatherMismatchError,
    Rows,
    TensorBucket,
    all_gather,
    all_reduce,
    gather,
    global_mean,
    local_slice,
)

__version__ = "0.3.0"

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
    "search",
]
