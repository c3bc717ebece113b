"""A score matrix, one tile at a time. Nothing here knows of ranks."""

from lightning_gather._similarity._choice import (
    TORCH_VECTORS,
    Impl,
    check_impl,
    choose_tile_kernels,
    choose_vector_kernels,
)
from lightning_gather._similarity._interface import (
    Logits,
    Mask,
    Operand,
    Prepared,
    ScoreMatrix,
    Softmax,
    VectorKernels,
)
from lightning_gather._similarity._loop import TileLoop
from lightning_gather._similarity._products import operand_dtype
from lightning_gather._similarity._selection import select_best, sort_best_first
from lightning_gather._similarity._sums import (
    LOG_SUM,
    REACHED,
    TARGET_COUNT,
    TARGET_LOGITS,
    new_sums,
)
from lightning_gather._similarity._topk import MaskedPairs, TopK, choose_tile, topk

__all__ = [
    "LOG_SUM",
    "REACHED",
    "TARGET_COUNT",
    "TARGET_LOGITS",
    "TORCH_VECTORS",
    "Impl",
    "Logits",
    "Mask",
    "MaskedPairs",
    "Operand",
    "Prepared",
    "ScoreMatrix",
    "Softmax",
    "TileLoop",
    "TopK",
    "VectorKernels",
    "check_impl",
    "choose_tile",
    "choose_tile_kernels",
    "choose_vector_kernels",
    "new_sums",
    "operand_dtype",
    "select_best",
    "sort_best_first",
    "topk",
]
