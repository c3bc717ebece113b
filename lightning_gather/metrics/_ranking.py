"""Where each query's own document stands among all documents, in bounded memory."""

import torch
from torch import Tensor

from lightning_gather.collectives._precision import full_precision, unit_rows

_STRIP_BYTES = 64 * 2**20
# Scores this many epsilons apart are a tie: a product may round equal columns differently.
_TIE_EPSILONS = 4


def rank_own_documents(queries: Tensor, documents: Tensor, first: int) -> Tensor:
    """For query i, the rank by cosine of document ``first + i``, from 1. Ties count against it."""
    ranks = torch.empty(len(queries), dtype=torch.int64, device=queries.device)
    height = max(1, _STRIP_BYTES // (len(documents) * documents.itemsize))
    tie = _TIE_EPSILONS * torch.finfo(documents.dtype).eps
    with full_precision(documents.device.type):
        queries, documents = unit_rows(queries)[0], unit_rows(documents)[0]
        scratch = documents.new_empty(min(height, len(queries)), len(documents))
        for start in range(0, len(queries), height):
            strip = queries[start : start + height]
            scores = torch.mm(strip, documents.T, out=scratch[: len(strip)])
            own = scores.diagonal(first + start)[:, None] - tie
            # In place, as a sum of booleans would first copy the strip to int64.
            ranks[start : start + height] = scores.ge_(own).sum(1)
    return ranks
