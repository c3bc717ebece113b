"""``best_tokens`` in Triton, for half precision.

The products never leave the registers, and a document's padding is skipped by its length on the
device, which the host does not know.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_gather._similarity import _triton_kernels
from lightning_gather._similarity._maxsim import winner_dtype

# The tokens of queries and of a document that an instance takes at a time.
QUERIES, TOKENS = tl.constexpr(128), tl.constexpr(32)


def best_tokens(queries: Tensor, documents: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    (count, length, width), height = documents.shape, len(queries)
    maxima = queries.new_empty(count, height, dtype=torch.float32)
    winners = torch.empty_like(maxima, dtype=winner_dtype(length))
    _triton_kernels.launch(
        find_best,
        (count * triton.cdiv(height, QUERIES.value),),
        queries=queries.contiguous(),
        documents=documents.contiguous(),
        lengths=lengths,
        maxima=maxima,
        winners=winners,
        height=height,
        length=length,
        width=width,
        SPAN=triton.next_power_of_2(max(width, 16)),
    )
    return maxima, winners


@triton.jit(do_not_specialize=["lengths", "height", "length"])
def find_best(
    queries, documents, lengths, maxima, winners, height, length, width, SPAN: tl.constexpr
):
    """Neighbouring instances share a document, which then stays in the cache."""
    blocks = tl.cdiv(height, QUERIES)
    document = (tl.program_id(0) // blocks).to(tl.int64)
    rows, features = tl.program_id(0) % blocks * QUERIES + tl.arange(0, QUERIES), tl.arange(0, SPAN)
    is_inside = (rows < height)[:, None] & (features < width)[None, :]
    left = tl.load(queries + rows[:, None] * width + features[None, :], is_inside, 0.0)
    count = tl.maximum(tl.load(lengths + document), 1).to(tl.int32)
    first = documents + document * length * width
    best = tl.full([QUERIES], float("-inf"), tl.float32)
    winner = tl.zeros([QUERIES], tl.int32)
    for start in range(0, count, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        is_real = (tokens < count)[None, :]
        offsets = tokens[None, :] * width + features[:, None]
        right = tl.load(first + offsets, is_real & (features < width)[:, None], 0.0)
        products = tl.where(is_real, tl.dot(left, right), float("-inf"))
        largest, place = tl.max(products, 1, return_indices=True)
        winner = tl.where(largest > best, start + place, winner)
        best = tl.maximum(largest, best)
    tl.store(maxima + document * height + rows, best, rows < height)
    winner = tl.minimum(winner, count - 1)  # even among NaNs
    tl.store(winners + document * height + rows, winner.to(winners.dtype.element_ty), rows < height)
