"""The loss and its gradients, a block of queries at a time.

The gradients need each query token's best token in each document. Finishing a block's softmax
before the next begins keeps those within a budget, and no product is computed twice.
"""

import bisect
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_gather._similarity import starts_of, to_device
from lightning_gather.losses._engine import Outcome
from lightning_gather.losses._maxsim._batch import GlobalTexts
from lightning_gather.losses._maxsim._documents import QueryBlock
from lightning_gather.losses._maxsim._softmax import Candidates, join_softmaxes

# The most query tokens in a block, and the most of them times a rank's documents.
_CPU_BLOCK, _ACCELERATOR_BLOCK = (2**12, 2**22), (2**16, 2**25)


def score_batch(batch: GlobalTexts, normalize: bool) -> Outcome:
    """Every rank must call this, for a batch that has pairs."""
    comm, local, scale = batch.comm, batch.local, batch.scales[0, 0]
    gradient = torch.zeros_like(batch.tokens) if any(batch.meta["trains_queries"]) else None
    starts, totals = starts_of(batch.lengths), []
    for span, block in _blocks(batch, starts, gradient):
        terms = join_softmaxes(comm, _score_block(batch, span, block), scale, normalize)
        totals.append(terms.totals)
        first = 0
        for documents in local.documents.values():
            weights = terms.weights[:, first : (first := first + len(documents.order))]
            documents.add_gradients(block, weights)
    sums = torch.stack(totals).sum(0) if len(totals) > 1 else totals[0]
    pairs = sums[0].clamp(min=1)
    _, loss, for_scale, accuracy = sums / pairs
    # Only this rank holds the gradient of its tokens, and DDP's average will divide it.
    factor = scale / pairs * comm.size
    gradients = {"logit_scale": for_scale}
    for name, documents in local.documents.items():
        if documents.gradient is not None:
            shape = len(documents.order), -1, documents.gradient.shape[1]
            gradients[name] = documents.gradient.mul_(factor).view(shape)
    if gradient is not None:
        sizes = [int(x.sum()) * gradient.shape[1] for x in batch.lengths.split(batch.counts)]
        gradient = comm.reduce_scatter(gradient.view(-1), sizes)
        if local.queries and local.meta["trains_queries"]:
            gradients["queries"] = local.queries.pull_back(gradient, factor)
    return Outcome(loss.clone(), gradients, {"accuracy": accuracy})


def _blocks(
    batch: GlobalTexts, starts: Tensor, gradient: Tensor | None
) -> Iterator[tuple[slice, QueryBlock]]:
    """The same on all ranks."""
    device, bounds = batch.tokens.device, starts.tolist()
    most_tokens, most_winners = _CPU_BLOCK if device.type == "cpu" else _ACCELERATOR_BLOCK
    most, first = min(most_tokens, most_winners // max(batch.candidates)), 0
    while first < len(batch.lengths):
        end = max(first + 1, bisect.bisect_right(bounds, bounds[first] + most) - 1)
        span, part = slice(first, end), slice(bounds[first], bounds[end])
        tokens, owners = batch.tokens[part], torch.repeat_interleave(batch.lengths[span])
        indices = torch.cat([starts[first : end + 1] - part.start, owners])
        own_starts, owners = to_device(indices, device).split([end - first + 1, len(owners)])
        operand = tokens.to(batch.local.product_dtype or tokens.dtype)
        to_add_to = None if gradient is None else gradient[part]
        yield span, QueryBlock(tokens, operand, own_starts, owners, to_add_to)
        first = end


def _score_block(batch: GlobalTexts, span: slice, block: QueryBlock) -> Candidates:
    local, queries = batch.local, span.stop - span.start
    scores: list[Tensor] = []
    positives, hidden = [], []
    # A scale that is not positive has no finite logarithm either.
    checked = [batch.scales.log().sum(), block.tokens.sum()]
    for name, documents in local.documents.items():
        of_groups, norms = documents.score(block)
        scores, checked = scores + of_groups, checked + norms
        is_hidden = documents.is_empty.expand(queries, -1)
        if name == "documents":
            assert local.queries is not None
            ends = span.start - batch.first, span.stop - batch.first
            is_own = torch.arange(*ends, device=is_hidden.device)[:, None] == documents.order
            is_whole = local.queries.has_tokens[documents.order] > documents.is_empty
            positives.append(is_own & is_whole)
            is_hidden = is_hidden | is_own
        else:
            positives.append(is_hidden.new_zeros(is_hidden.shape))
        if batch.ids is not None and documents.ids is not None:
            is_hidden = is_hidden | (batch.ids[span, None] == documents.ids)
        hidden.append(is_hidden)
    if not scores:  # a hidden candidate stands in for none
        scores = [block.tokens.new_zeros(queries, 1)]
        positives, hidden = [scores[0] != 0], [scores[0] == 0]
    joined = (torch.cat(x, 1) if len(x) > 1 else x[0] for x in (scores, positives, hidden))
    return Candidates(*joined, poison=torch.stack(checked).mul_(0).sum())  # type: ignore[misc]
