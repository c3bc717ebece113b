"""InfoNCE's options, and the blocks of logits that they stand for."""

import math
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightning_gather._similarity import Logits, Mask
from lightning_gather.losses._engine import LOG2_E, Block, GlobalBatch

PartitionMode = Literal["joint", "per_direction"]
DEFAULT_DIRECTIONS = ("query_to_doc",)
GUIDE = {"queries": "guide[0]", "documents": "guide[1]", "negatives": "guide[2]"}
LOG_Q = {"documents": "log_q", "negatives": "negative_log_q", "shared_negatives": "shared_log_q"}

_CANDIDATES = "documents", "negatives", "shared_negatives"
_SOURCES = {  # of the rows, and of the columns
    "query_to_doc": ("queries", _CANDIDATES),
    "query_to_query": ("queries", ("queries",)),
    "doc_to_doc": ("documents", _CANDIDATES),
    "doc_to_query": ("documents", ("queries",)),
}
_WITH_POSITIVE = {"query_to_doc", "doc_to_query"}


class Recipe(NamedTuple):
    directions: Collection[str] = DEFAULT_DIRECTIONS
    partition_mode: PartitionMode = "joint"
    in_batch: bool = True
    false_negative_margin: float | None = None

    def check(self) -> None:
        directions, mode, _, margin = self
        if isinstance(directions, str) or not isinstance(directions, Collection):
            raise TypeError(f"directions must be a tuple of names, but got {directions!r}.")
        if any(not isinstance(each, str) or each not in _SOURCES for each in directions):
            raise ValueError(f"directions must be among {tuple(_SOURCES)}, but got {directions!r}.")
        if "query_to_doc" not in directions:
            raise ValueError(f"directions must include 'query_to_doc', but got {directions!r}.")
        if mode not in get_args(PartitionMode):
            raise ValueError(
                f"partition_mode must be one of {get_args(PartitionMode)}, but got {mode!r}."
            )
        if mode == "per_direction" and (lacking := sorted(set(directions) - _WITH_POSITIVE)):
            raise ValueError(
                f"partition_mode='per_direction' cannot take the direction {lacking[0]!r}, whose "
                "own softmax would hold no positive. Use partition_mode='joint'."
            )
        if margin is not None and not (isinstance(margin, Real) and math.isfinite(margin)):
            raise ValueError(
                f"false_negative_margin must be a finite number or None, but got {margin!r}."
            )

    def changes(self) -> dict[str, object]:
        """The options that differ from the defaults, alike on ranks that agree. It never raises."""
        options = self._asdict()
        if isinstance(self.directions, Collection):
            options["directions"] = tuple(sorted(set(map(str, self.directions))))
        if isinstance(self.false_negative_margin, Real):
            options["false_negative_margin"] = float(self.false_negative_margin)
        return {k: v for k, v in options.items() if str(v) != str(self._field_defaults[k])}

    @property
    def copies(self) -> int:
        """Of the positive in a softmax. In a joint one, each direction that has it brings one."""
        return 2 if self.partition_mode == "joint" and "doc_to_query" in self.directions else 1

    def columns(self, has_guide: bool) -> set[str]:
        return {columns for _, _, columns in self._products(has_guide)}

    def biases(self, batch: GlobalBatch) -> dict[str, Tensor]:
        """By source, what the logQ correction adds to the logits of its columns."""
        given = [name for source, name in LOG_Q.items() if batch.is_given(name, source)]
        if not given:
            return {}
        if of_queries := sorted(x for x in self.directions if x.endswith("_to_query")):
            raise ValueError(
                f"{batch.name}: {given[0]} cannot be combined with the direction "
                f"{of_queries[0]!r}, whose candidates are queries, which have no sampling "
                "probability. Compute that direction in a loss of its own."
            )
        for source, name in LOG_Q.items():
            if name not in given and any(batch.counts[source]):
                raise ValueError(
                    f"{batch.name}: {given[0]} needs {name} too, or the {source} would be scored "
                    "on another scale than the other candidates. If they were not sampled, pass "
                    "zeros."
                )
        logs = {source: batch.per_row(name) for source, name in LOG_Q.items()}
        return {source: x * -LOG2_E for source, x in logs.items() if x is not None}

    def blocks(
        self, batch: GlobalBatch, negatives_each: int | None, biases: Mapping[str, Tensor]
    ) -> list[Block]:
        """``negatives_each`` is k, if this rank's hard negatives came as ``(n, k, d)``."""
        has_guide = batch.is_given(GUIDE["queries"], "queries", "negatives")
        pair_mask = batch.pair_mask("ids", "query_ids")
        by_id = _mask_by_id(batch)
        ceilings = self._ceilings(batch, has_guide)
        reverse = int(self.partition_mode == "per_direction")
        blocks = []
        for direction, rows, columns in self._products(has_guide):
            mask = {"negatives": by_id, "shared_negatives": Mask()}.get(columns, pair_mask)
            if (rows, columns) == ("documents", "negatives") and negatives_each:
                mask = Mask(keys=(*mask.keys, _owners(batch, negatives_each)))
            guide = None
            if has_guide and columns in GUIDE:
                guide = Logits(batch.rows(GUIDE[rows]), batch.columns(GUIDE[columns]))
            mask = mask._replace(ceilings=ceilings, guide=guide)
            block = Block(rows, columns, mask, bias=biases.get(columns))
            if direction == "doc_to_query":
                block = block._replace(row_softmax=reverse)
            elif columns == "documents" and self._reverses_by_columns(has_guide):
                block = block._replace(column_softmax=reverse)
            blocks.append(block)
        return blocks

    def _products(self, has_guide: bool) -> Iterator[tuple[str, str, str]]:
        skipped = "doc_to_query" if self._reverses_by_columns(has_guide) else None
        for direction, (rows, every_source) in _SOURCES.items():
            if direction in self.directions and direction != skipped:
                for columns in every_source:
                    if self.in_batch or columns != "documents":
                        yield direction, rows, columns

    def _reverses_by_columns(self, has_guide: bool) -> bool:
        """Whether "doc_to_query" is read off the columns of "query_to_doc", as in CLIP.

        A margin would hide other pairs in each direction. And the tiles must then wait for all
        ranks, which costs further directions more products than it saves.
        """
        has_margin = has_guide or self.false_negative_margin is not None
        return set(self.directions) == _WITH_POSITIVE and bool(self.in_batch) and not has_margin

    def _ceilings(self, batch: GlobalBatch, has_guide: bool) -> Tensor | None:
        """For each own pair, the highest logit that a negative of it may have."""
        margin = self.false_negative_margin
        if has_guide:
            positives = batch.own_positives(GUIDE["queries"])
            return batch.beyond_ties(positives, 1, GUIDE["queries"]) + float(margin or 0)
        if margin is None:
            return None
        positives = batch.beyond_ties(batch.own_positives("queries"), 1, "queries")
        return (positives + float(margin)) * batch.in_base_2("logit_scale")


def _mask_by_id(batch: GlobalBatch) -> Mask:
    """Hides the hard negatives that are a row's own document."""
    ids, negative_ids = batch.ids("ids"), batch.ids("negative_ids")
    if negative_ids is None:
        return Mask()
    if ids is None:
        raise ValueError(f"{batch.name}: negative_ids needs ids, but ids is None.")
    batch.check_comparable("ids", "negative_ids")
    return Mask(keys=((ids[batch.own], negative_ids),))


def _owners(batch: GlobalBatch, each: int) -> tuple[Tensor, Tensor]:
    """Keys that match a pair with its own hard negatives. Other ranks' fall outside the pairs."""
    device, start = batch.like.device, batch.span("negatives").start
    places = torch.arange(-start, sum(batch.counts["negatives"]) - start, device=device)
    return torch.arange(batch.own.stop - batch.own.start, device=device), places // each
