"""The global batch as one rank sees it: its own rows, and the columns of all ranks."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from lightning_gather._comm import CommContext, short_name
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._precision import accumulation_dtype
from lightning_gather._similarity import TORCH_VECTORS, Logits, Mask, Operand
from lightning_gather.losses._engine._local_batch import LocalBatch
from lightning_gather.losses._engine._numbers import SCALES, LateCheck, check_replicas

LOG2_E = math.log2(math.e)
# Two ways to multiply the same vectors differ by less than this many roundings.
_TIE_ROUNDINGS = 16
# Tensor cores cut off the sum after so many half-precision terms, so their errors do not cancel.
_TERMS_A_ROUNDING = 16


class GlobalBatch:
    """Making one is the loss's one checked collective, so every rank must do it."""

    def __init__(self, comm: CommContext, call: str, local: LocalBatch) -> None:
        self.comm, self.local, self.name, self.meta = comm, local, short_name(call), local.meta
        sources, gathered = local.inputs.sources, local.to_gather()
        if comm.size > 1:
            gathered = comm.all_gather(call, gathered | {"meta": local.meta.pack()})
            self.meta = local.meta.unpack(gathered["meta"])
        factors, ids, positives, numbers = gathered["rest"]
        self._ids: dict[str, Tensor | None] = dict(zip(local.inputs.ids, ids, strict=True))
        self._columns = {
            name: Operand(gathered[name], of_source)
            for name, of_source in zip(sources, factors, strict=True)
            if gathered[name] is not None
        }
        self._check_formats()
        self.anchors = next(iter(sources))  # the source with a vector for each row of the batch
        self.own, self.size = self.span(self.anchors), sum(self.counts(self.anchors))
        first: Any = next(iter(self._columns.values()), (sources[self.anchors].vectors,))[0]
        # An empty tensor with the dtype and the device of the logits.
        self.like: Tensor = first.new_empty(0, dtype=accumulation_dtype(first.dtype))
        self.positives: Tensor = self.like if positives is None else positives  # of all rows
        self.kernels = local.kernels.get(self.anchors, TORCH_VECTORS)

        self.numbers: dict[str, Tensor | float] = {}
        self.late_check: LateCheck | None = None
        self._in_base_2: dict[str, Tensor | float] = {}
        unshared = [self.counts(name) for name, each in sources.items() if not each.is_shared]
        holders = [rank for rank, counts in enumerate(zip(*unshared, strict=True)) if any(counts)]
        self._check_shared(holders)
        check_replicas(self.name, comm.ranks, self.meta.numbers)
        # 0, or NaN if any rank has an input that is not finite or a scale that overflows.
        self.poison = self._read(holders) if numbers is None else self._keep(holders, numbers)

    def counts(self, name: str) -> list[int]:
        return [max(0, int(count)) for count in self.meta.counts[name]]

    def span(self, name: str) -> slice:
        """This rank's place among all ranks' vectors of a source."""
        counts = self.counts(name)
        start = sum(counts[: self.comm.rank])
        return slice(start, start + counts[self.comm.rank])

    def is_given(self, name: str, *beside: str) -> bool:
        """Whether the ranks that have vectors of a source in ``beside`` passed ``name``."""
        by_rank = zip(
            self.comm.ranks, self.meta.counts[name], *map(self.counts, beside), strict=True
        )
        given = {rank: count >= 0 for rank, count, *others in by_rank if any(others)}
        if len(set(given.values())) > 1:
            held = ((rank, "given" if has else "None") for rank, has in given.items())
            raise GatherMismatchError(f"{self.name}: {name} is {contrast(held)}.")
        return any(given.values())

    def ids(self, name: str, beside: str) -> Tensor | None:
        """All ranks' ids for the vectors of the source ``beside``."""
        return self._ids[name] if self.is_given(name, beside) else None

    def pair_mask(self, *id_names: str) -> Mask:
        """For columns that are the batch's rows: hides a row's own, and those that share an id."""
        every = [self.ids(name, self.anchors) for name in id_names]
        return Mask(self.own.start, tuple((x[self.own], x) for x in every if x is not None))

    def rows(self, name: str) -> Operand:
        prepared = self.local.prepared.get(name)
        return self._no_vectors if prepared is None else prepared.operand

    def columns(self, name: str) -> Operand:
        if self.local.inputs.sources[name].is_shared:
            return self.rows(name)
        return self._columns.get(name, self._no_vectors)

    def in_base_2(self, name: str) -> Tensor | float:
        if name not in self._in_base_2:
            self._in_base_2[name] = self.numbers[name] * LOG2_E
        return self._in_base_2[name]

    def logits(self, rows: str, columns: str, scale_name: str) -> Logits:
        """With the same bounds on every rank."""
        scale = self.in_base_2(scale_name)
        bias = self.in_base_2("logit_bias") if "logit_bias" in self.numbers else 0.0
        logits = Logits(self.rows(rows), self.columns(columns), scale, bias)
        if isinstance(scale, Tensor):
            return logits
        longest, largest = self.meta.longest, 1.0
        if not self.local.inputs.normalize:
            largest = max(longest[rows]) * max(longest[columns])
        # A row's positive is in each of its softmaxes.
        pair = next((pair for pair in self.local.inputs.pairs if rows in pair), None)
        lowest = -largest if pair is None else min(self.meta.lowest[pair[0]])
        return logits._replace(largest=scale * largest, lowest_log_sum_exp=scale * lowest)

    def beyond_ties(self, products: Tensor, sign: int, name: str) -> Tensor:
        """``products`` moved by more than the tiles' own products of the same pairs can differ.

        So a copy of a positive counts as equal to it, however the batch is split. ``name`` is the
        source of one side.
        """
        inputs, (values, factors) = self.local.inputs, self.rows(name)
        roundings = _TIE_ROUNDINGS + (factors is not None) * values.shape[1] / _TERMS_A_ROUNDING
        step = sign * roundings * torch.finfo(products.dtype).eps
        is_normalized = (
            inputs.normalize_frozen if inputs.sources[name].is_frozen else inputs.normalize
        )
        return products + step if is_normalized else products.add(products.abs(), alpha=step)

    @functools.cached_property
    def _no_vectors(self) -> Operand:
        return Operand(self.like.view(0, 1))

    def _read(self, holders: list[int]) -> float:
        """On a CPU the header has brought the numbers."""
        names, ranks = self.local.inputs.numbers, holders or [0]
        self.numbers = {name: self.meta.numbers[name][ranks[0]] for name in names}
        if not holders:
            return 0.0
        values = [self.meta.numbers[name][rank] for name in names for rank in ranks]
        lengths = [length for by_rank in self.meta.longest.values() for length in by_rank]
        most = torch.finfo(self.like.dtype).max
        fits = all(self.in_base_2(name) <= most for name in SCALES if name in names)
        return 0.0 if fits and math.isfinite(sum(values) + sum(lengths)) else math.nan

    def _keep(self, holders: list[int], numbers: Tensor) -> Tensor:
        """An accelerator's numbers stay there. ``numbers`` has a row for each of ``holders``."""
        names = list(self.meta.numbers)
        self.numbers = dict(zip(names, numbers[0].unbind(), strict=False))
        if any(math.isnan(x[rank]) for x in self.meta.numbers.values() for rank in holders):
            ranks = [self.comm.ranks[rank] for rank in holders]
            self.late_check = LateCheck(self.name, ranks, names, numbers)
        total = numbers.sum()
        for name in SCALES:
            if name in names:
                total += torch.as_tensor(self.in_base_2(name)).log2()
        return total.mul_(0)

    def _check_formats(self) -> None:
        """The gather has compared the ranks, but no one rank need hold vectors of every source."""
        firsts: dict[bool, tuple[str, Tensor]] = {}
        for name, (values, _) in self._columns.items():
            is_frozen = self.local.inputs.sources[name].is_frozen
            first_name, first = firsts.setdefault(is_frozen, (name, values))
            if first is not values and _format(first) != _format(values):
                raise GatherMismatchError(
                    f"{self.name}: {first_name} have {_format(first)}, but {name} have "
                    f"{_format(values)}."
                )

    def _check_shared(self, holders: list[int]) -> None:
        for name, source in self.local.inputs.sources.items():
            counts = self.counts(name) if source.is_shared else []
            if counts and len({counts[rank] for rank in holders}) > 1:
                held = contrast((self.comm.ranks[rank], counts[rank]) for rank in holders)
                raise GatherMismatchError(
                    f"{self.name}: {name} must be the same on every rank, but their number is "
                    f"{held}."
                )


def _format(matrix: Tensor) -> str:
    return f"width {matrix.shape[1]} and {matrix.dtype} on {matrix.device.type}"
