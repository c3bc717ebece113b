"""One rank's documents or hard negatives, which it scores against the queries of all ranks."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather._similarity import (
    Prepared,
    add_query_gradient,
    choose_best_tokens,
    choose_vector_kernels,
    document_gradient,
    sum_spans,
    to_device,
)
from lightning_gather.losses._maxsim._inputs import Texts


class _Limits(NamedTuple):
    """Of a group of documents, which are normalised and scored together."""

    elements: int
    maxima: int


_CPU_LIMITS, _ACCELERATOR_LIMITS = _Limits(2**18, 2**17), _Limits(2**25, 2**22)


class QueryBlock(NamedTuple):
    """Some queries of the global batch."""

    tokens: Tensor  # (tokens, d)
    operand: Tensor  # the same, in the dtype of the products
    starts: Tensor  # (queries + 1,)
    owners: Tensor  # (tokens,); each one's query
    gradient: Tensor | None  # for `tokens`, to add to


class _Group(NamedTuple):
    span: slice
    places: Tensor  # (m, t); rows of the given tokens, where padding repeats a document's first
    winners: Tensor | None = None  # (m, the block's tokens)


class Documents:
    """If the host holds the mask, they are sorted by length and each group is cut to its longest.

    Attributes:
        order: The given row of each, in the order of the scores.
        lengths: Their numbers of real tokens, in that order.
        gradient: For the given tokens, flat, before any factor. None if it is not wanted.
    """

    def __init__(
        self, texts: Texts, dtype: torch.dtype, normalize: bool, needs_gradient: bool
    ) -> None:
        (count, length, _), mask, device = texts.tokens.shape, texts.mask, texts.tokens.device
        self._rows = texts.tokens.detach().flatten(0, 1)
        self._dtype, self._normalize = dtype, normalize
        self._kernels = choose_vector_kernels("auto", self._rows, dtype, normalize)
        order, lengths = torch.arange(count, device=mask.device), mask.sum(1)
        self._widths = [length] * count
        if mask.is_cpu:
            lengths, order = lengths.sort(descending=True, stable=True)
            mask, self._widths = mask[order], lengths.clamp(min=1).tolist()
        columns = mask.to(torch.uint8).argsort(dim=1, descending=True, stable=True)  # real first
        is_real = torch.arange(length, device=mask.device) < lengths[:, None]
        places = columns.where(is_real, columns[:, :1]).add_(order[:, None], alpha=length)
        self._places, self.order, self.lengths = (
            to_device(each, device) for each in (places, order, lengths)
        )
        self.is_empty = self.lengths == 0
        self.ids = None if texts.ids is None else texts.ids[self.order]
        self.gradient = (
            self._rows.new_zeros(self._rows.shape, dtype=dtype) if needs_gradient else None
        )
        self._scored: list[_Group] = []
        self._latest: tuple[slice, Prepared] | None = None

    def score(self, block: QueryBlock) -> tuple[list[Tensor], list[Tensor]]:
        """By group, the ``(queries, m)`` scores, and the norms of the tokens."""
        scores, norms, best_tokens = [], [], choose_best_tokens(block.operand)
        for group in self._groups(len(block.tokens)):
            prepared = self._prepare(group)
            operand = prepared.operand.values.to(block.operand.dtype)
            maxima, winners = best_tokens(
                block.operand, operand.view(*group.places.shape, -1), self.lengths[group.span]
            )
            scores.append(sum_spans(maxima.T, block.starts))
            norms.append(prepared.lengths.amax())
            if self.gradient is not None or block.gradient is not None:
                self._scored.append(group._replace(winners=winners))
        return scores, norms

    def add_gradients(self, block: QueryBlock, weights: Tensor) -> None:
        """``weights`` is the gradient by the ``(queries, m)`` scores that ``score`` gave last."""
        while self._scored:
            group = self._scored.pop()
            assert group.winners is not None
            prepared, (count, length) = self._prepare(group), group.places.shape
            by_token = weights[:, group.span].T.index_select(1, block.owners)
            if block.gradient is not None:
                tokens = prepared.operand.values.view(count, length, -1)
                add_query_gradient(block.gradient, tokens, group.winners, by_token)
            if self.gradient is not None:
                gradient = document_gradient(block.tokens, length, group.winners, by_token)
                gradient = self._kernels.pull_back(gradient, prepared, 1.0, None)
                self.gradient.index_add_(0, group.places.reshape(-1), gradient)

    def _groups(self, query_tokens: int) -> Iterator[_Group]:
        limits, start = _CPU_LIMITS if self._rows.is_cpu else _ACCELERATOR_LIMITS, 0
        while start < len(self._widths):
            length = self._widths[start]
            most = limits.elements // (length * self._rows.shape[1]), limits.maxima // query_tokens
            span = slice(start, start := start + max(1, min(most)))
            yield _Group(span, self._places[span, :length])

    def _prepare(self, group: _Group) -> Prepared:
        """Only one group is kept, since a copy of all would double the documents' memory."""
        if self._latest is None or self._latest[0] != group.span:
            rows = self._rows.index_select(0, group.places.reshape(-1))
            is_empty = self.is_empty[group.span, None]  # then even the first token is padding
            if not rows.is_cpu or is_empty.any():
                rows.view(len(is_empty), -1).masked_fill_(is_empty, 0)
            self._latest = group.span, self._kernels.prepare(rows, self._dtype, self._normalize)
        return self._latest[1]
