"""Decides which lists and tuples in the outputs hold samples, and which hold batched columns.

One step may fit both readings, as when ``topk.tolist()`` has k equal to the batch size. So each
step only votes, and the highest vote of any step on any rank decides for the whole epoch.
"""

import enum
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_gather._errors import shorten
from lightning_gather._tree import (
    PLAIN_TYPES,
    Rows,
    child_paths,
    flatten_node,
    map_columns,
    num_rows,
    unflatten_node,
)
from lightning_gather.callbacks._collecting._host_copy import ROOT


class _Vote(enum.IntEnum):
    LIKELY_COLUMNS = 0  # both readings fit, but the entries are too unlike to be samples
    TIED_COLUMNS = 1  # both fit, and the entries are tensors
    TIED_SAMPLES = 2  # both fit, and the entries are lists or dicts
    SAMPLES = 3  # an entry for each sample, and they are no batched columns
    COLUMNS = 4  # not an entry for each sample


class _Evidence(NamedTuple):
    """Each field is a maximum over steps and ranks."""

    vote: int
    is_tuple: bool
    is_nested: bool  # it holds more than plain values
    longest: int
    negated_shortest: int


class SampleLists:
    """What the steps so far tell of the lists and tuples, by their paths."""

    def __init__(self) -> None:
        self.evidence: dict[str, _Evidence] = {}

    @property
    def is_settled(self) -> bool:
        """Whether no later step, and no other rank, can change how those so far are read."""
        return all(each.vote == _Vote.COLUMNS for each in self.evidence.values())

    def survey(self, outputs: Any, sizes: Collection[int]) -> None:
        """Let a step vote, whose number of samples is one of ``sizes``."""
        sequences, rows = [], set()
        for path, value, is_sequence in _outermost(outputs, ROOT):
            if is_sequence:
                sequences.append((path, value))
            elif (count := num_rows(value)) is not None:
                rows.add(count)
        if sequences:
            # Rows that match no batch size are what a step leaves that filters its samples.
            sizes = rows.intersection(sizes) or rows.union(sizes)
            for path, value in sequences:
                self._survey_sequence(path, value, sizes)

    def merge(self, evidence: dict[str, Any]) -> None:
        for path, theirs in evidence.items():
            self.evidence[path] = _Evidence._make(map(max, self.evidence.get(path, theirs), theirs))

    def as_columns(self, outputs: Any, path: str = ROOT) -> Any:
        """``outputs`` with each sequence of samples as a ``Rows``, or as a list of plain values."""
        if path == ROOT and self.is_settled:
            return outputs
        if self._holds_samples(path) and isinstance(outputs, list | tuple):
            return Rows(outputs) if self.evidence[path].is_nested else list(outputs)
        if (branch := flatten_node(outputs)) is None or branch.kind == "Rows":
            return outputs
        children = zip(branch.children, child_paths(path, branch), strict=True)
        return unflatten_node(branch, [self.as_columns(*child) for child in children])

    def as_returned(self, joined: Any) -> Any:
        """Undo ``as_columns``, once the steps are joined."""

        def restore(path: str, column: Any) -> Any:
            if not (self._holds_samples(path) and isinstance(column, list)):
                return column
            return tuple(column) if self.evidence[path].is_tuple else list(column)

        return joined if self.is_settled else map_columns(restore, joined, ROOT)

    def check_columns(self) -> None:
        """Raise for columns whose number varies. Those are rows, but not one for each sample."""
        undecided = [path for path, each in self.evidence.items() if each.vote != _Vote.COLUMNS]
        for path, each in self.evidence.items():
            varies = each.longest != -each.negated_shortest and each.vote == _Vote.COLUMNS
            if varies and not path.startswith(tuple(f"{outer}[" for outer in undecided)):
                raise ValueError(
                    f"{path} has {-each.negated_shortest} entries in one step and {each.longest} "
                    "in another, and not one for each sample. Wrap a list of rows in Rows, or "
                    "leave it out with keys=."
                )

    def warnings(self) -> Iterator[str]:
        outer = tuple(f"{path}[" for path in self.evidence if self._holds_samples(path))
        for vote, taken in (_Vote.TIED_SAMPLES, "samples"), (_Vote.TIED_COLUMNS, "columns"):
            tied = [path for path, each in self.evidence.items() if each.vote == vote]
            if tied := [path for path in tied if not path.startswith(outer)]:
                yield (
                    f"the entries of {', '.join(shorten(tied))} could be samples or batched "
                    f"columns, and were taken as {taken}. To settle it, wrap a list of samples in "
                    "Rows, and return columns as a tuple or a dict"
                )

    def _holds_samples(self, path: str) -> bool:
        evidence = self.evidence.get(path)
        return evidence is not None and evidence.vote in (_Vote.TIED_SAMPLES, _Vote.SAMPLES)

    def _survey_sequence(self, path: str, entries: Any, sizes: Collection[int]) -> None:
        lengths = len(entries), -len(entries)
        if path in self.evidence and self.evidence[path].vote == _Vote.COLUMNS:
            self.merge({path: (_Vote.COLUMNS, False, False, *lengths)})
        else:
            is_nested = not all(isinstance(entry, PLAIN_TYPES) for entry in entries)
            vote = _vote(entries, sizes)
            self.merge({path: (vote, isinstance(entries, tuple), is_nested, *lengths)})
        if not self._holds_samples(path):
            for index, entry in enumerate(entries):
                for inner_path, inner, is_sequence in _outermost(entry, f"{path}[{index}]"):
                    if is_sequence:
                        self._survey_sequence(inner_path, inner, sizes)


def possible_sizes(batch: Any, is_outermost: bool = True) -> set[int]:
    """How many samples a batch may hold, for a loader that does not tell."""
    branch = flatten_node(batch)
    if branch is None or branch.kind == "Rows":
        return {rows} if (rows := num_rows(batch)) is not None else set()
    if branch.keys is not None:
        return set().union(*(possible_sizes(child, False) for child in branch.children))
    inner = possible_sizes(branch.children[0], False)
    # Torch collates samples that are tuples into a list of columns.
    is_collated = is_outermost and len(rows_of := set(map(num_rows, branch.children))) == 1
    return inner if is_collated and None not in rows_of else inner | {len(branch.children)}


def _outermost(value: Any, path: str) -> Iterator[tuple[str, Any, bool]]:
    """The values outside any list or tuple, and whether each is a list or tuple to vote on."""
    branch = flatten_node(value)
    if branch is None or branch.kind == "Rows":
        yield path, value, False
    elif branch.keys is None:
        yield path, value, True
    else:
        for child, child_path in zip(branch.children, child_paths(path, branch), strict=True):
            yield from _outermost(child, child_path)


def _vote(entries: Any, sizes: Collection[int]) -> _Vote:
    if len(entries) not in sizes:
        return _Vote.COLUMNS
    forms = [_form(entry) for entry in entries if entry is not None]
    if isinstance(entries, tuple) and any(form[0] == "array" for form in forms):
        return _Vote.COLUMNS  # the way to return several tensors
    if not any(_is_batched(entries, size) for size in sizes):
        return _Vote.SAMPLES
    if isinstance(entries, tuple) or len(set(forms)) > 1 or not _is_batched(entries, len(entries)):
        return _Vote.LIKELY_COLUMNS
    return _Vote.TIED_COLUMNS if forms[0][0] == "array" else _Vote.TIED_SAMPLES


def _form(entry: Any) -> tuple[Any, ...]:
    """What the samples of one list have in common, and its columns need not."""
    if isinstance(entry, Tensor | np.ndarray):
        return "array", entry.ndim, entry.dtype
    branch = flatten_node(entry)
    if branch is not None and branch.keys is not None:
        return "dict", frozenset(branch.keys)
    if isinstance(entry, list | tuple):
        return "list", bool(entry) and isinstance(entry[0], str | bytes)
    return ("value",)


def _is_batched(entries: Any, size: int) -> bool:
    """Whether they hold some column, and every one has ``size`` rows."""
    counts = (count for entry in entries for count in _row_counts(entry, size))
    return next(counts, None) == size and all(count == size for count in counts)


def _row_counts(value: Any, size: int) -> Iterator[int]:
    branch = flatten_node(value)
    if branch is None or branch.kind == "Rows" or (branch.keys is None and len(value) == size):
        if (rows := num_rows(value)) is not None:
            yield rows
    else:
        counts = [count for child in branch.children for count in _row_counts(child, size)]
        yield from counts if counts or branch.keys is not None else [len(value)]
