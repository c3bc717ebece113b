"""Kinds of kernels that together turn on every feature of the Triton programs."""

import torch

from lightning_gather._similarity._samples import TileKind, VectorKind

HAS_HALF_PRODUCTS = "dtype_out" in torch.ops.aten.mm.overloads()
KINDS = [
    TileKind(torch.float32, keys=1),
    TileKind(torch.bfloat16, 2, has_targets=True, has_labels=True),
    TileKind(torch.float16, 1, 2, True, True, False, True, torch.float16, has_column_bias=True),
    TileKind(torch.float16, 2, teacher_dtype=torch.float32),
    VectorKind(torch.float16, torch.float32, 19, normalize=True),
]
