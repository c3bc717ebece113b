"""A score matrix, one tile at a time. Nothing here knows of ranks."""

from lightning_gather._similarity._choice import (
    TORCH_VECTORS,
    Impl,
    check_impl,
    choose_best_tokens,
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
from lightning_gather._similarity._maxsim import add_query_gradient, document_gradient
from lightning_gather._similarity._maxsim_scorer import choose_token_tile
from lightning_gather._similarity._products import operand_dtype
from lightning_gather._similarity._selection import select_best, sort_best_first
from lightning_gather._similarity._sums import (
    LOG_SUM,
    REACHED,
    TARGET_COUNT,
    TARGET_LOGITS,
    new_sums,
)
from lightning_gather._similarity._tokens import (
    Tokens,
    checked_mask,
    starts_of,
    sum_spans,
    to_device,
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
    "Tokens",
    "TopK",
    "VectorKernels",
    "add_query_gradient",
    "check_impl",
    "checked_mask",
    "choose_best_tokens",
    "choose_tile",
    "choose_tile_kernels",
    "choose_token_tile",
    "choose_vector_kernels",
    "document_gradient",
    "new_sums",
    "operand_dtype",
    "select_best",
    "sort_best_first",
    "starts_of",
    "sum_spans",
    "to_device",
    "topk",
]
