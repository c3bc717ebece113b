"""The global batch as one rank sees it: its own rows, and the columns of all ranks."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_gather._comm import LOCAL, CommContext, Offer, short_name
from lightning_gather._errors import GatherMismatchError, contrast
from lightning_gather._precision import accumulation_dtype
from lightning_gather._similarity import TORCH_VECTORS, Logits, Mask, Operand
from lightning_gather._tree import Leaf
from lightning_gather.losses._engine._local_batch import (
    FACTORS,
    NUMBERS,
    POSITIVES,
    WITNESSES,
    LocalBatch,
)
from lightning_gather.losses._engine._numbers import (
    SCALES,
    LateCheck,
    check_replicas,
    largest_scale,
)

LOG2_E = math.log2(math.e)
# Two ways to multiply the same vectors differ by less than this many roundings.
_TIE_ROUNDINGS = 16
# Tensor cores cut off the sum after so many half-precision terms, so their errors do not cancel.
_TERMS_A_ROUNDING = 16
# Up to this much work, each rank scores the whole batch, which costs less than the exchanges that
# it spares. Work is the number of logits times their cost in multiplications, each of which is an
# eighth in half precision.
_REPLICATED_WORK_ON_CPU, _REPLICATED_WORK = 2**25, 2**29
_WORK_OF_A_LOGIT = 64  # beside its product


class GlobalBatch:
    """Making one is the loss's one checked collective, so every rank must do it.

    The ranks of ``scorers`` share the rows of the logits, and ``own`` are this rank's. In a small
    batch that is this rank alone, with all rows, so that nothing more has to travel.
    """

    def __init__(self, comm: CommContext, call: str, local: LocalBatch) -> None:
        self.comm = self.scorers = comm
        self.local, self.name, self.meta = local, short_name(call), local.meta
        sources = local.inputs.sources
        self.anchors = next(iter(sources))  # the source with a vector for each row of the batch
        self._own = self._all = local.tensors(shared=False) | local.on_device
        offer = Offer(comm, call, self._own, local.meta.pack()) if comm.size > 1 else None
        if offer is not None:
            self.meta = local.meta.unpack(offer.notes)
        self.counts = {
            name: [int(count) if count > 0 else 0 for count in self.meta.counts[name]]
            for name in sources
        }
        self.own, self.size = self.span(self.anchors), sum(self.counts[self.anchors])
        if offer is not None:
            self._gather(offer)
        first: Any = next(filter(Tensor.is_floating_point, self._all.values()), None)
        first = sources[self.anchors].vectors if first is None else first
        # An empty tensor with the dtype and the device of the logits.
        self.like: Tensor = first.new_empty(0, dtype=accumulation_dtype(first.dtype))
        self.positives = self._all.get(self.anchors + POSITIVES, self.like)  # of all rows
        self.kernels = local.kernels.get(self.anchors, TORCH_VECTORS)

        self.numbers: dict[str, Tensor | float] = {}
        self.late_check: LateCheck | None = None
        self._in_base_2: dict[str, Tensor | float] = {}
        unshared = [self.counts[name] for name, each in sources.items() if not each.is_shared]
        holders = [rank for rank, counts in enumerate(zip(*unshared, strict=True)) if any(counts)]
        if len(unshared) < len(sources):
            self._check_shared(holders)
            shared = local.tensors(shared=True)
            self._own, self._all = self._own | shared, self._all | shared
        check_replicas(self.name, comm.ranks, self.meta.numbers)
        # 0, or NaN if any rank has an input that is not finite or a scale that overflows.
        self.poison = self._keep(holders) if NUMBERS in self._all else self._read(holders)

    def span(self, name: str) -> slice:
        """The place of this rank's vectors of a source among all ranks'."""
        counts = self.counts[name]
        start = sum(counts[: self.comm.rank])
        return slice(start, start + counts[self.comm.rank])

    def is_given(self, name: str, *beside: str) -> bool:
        """Whether the ranks that have vectors of a source in ``beside`` passed ``name``."""
        if max(self.meta.counts[name]) < 0:
            return False
        counts = map(self.counts.__getitem__, beside)
        by_rank = zip(self.comm.ranks, self.meta.counts[name], *counts, strict=True)
        given = {rank: count >= 0 for rank, count, *others in by_rank if any(others)}
        if len(set(given.values())) > 1:
            held = ((rank, "given" if has else "None") for rank, has in given.items())
            raise GatherMismatchError(f"{self.name}: {name} is {contrast(held)}.")
        return any(given.values())

    def per_row(self, name: str) -> Tensor | None:
        """The values for all of a source's columns, if they were given."""
        is_given = self.is_given(name, self.local.inputs.per_row[name].source)
        return self._all.get(name) if is_given else None

    def check_comparable(self, *id_names: str) -> None:
        """No string equals an integer, so ids of both kinds would match nothing, in silence."""
        held = [
            (name, rank, "strings" if are_strings else "integers")
            for name in id_names
            for rank, count, are_strings in zip(
                self.comm.ranks, self.meta.counts[name], self.meta.are_strings[name], strict=True
            )
            if count > 0
        ]
        if len({kind for _, _, kind in held}) > 1:
            kinds = contrast((rank, f"{kind} in {name}") for name, rank, kind in held)
            raise GatherMismatchError(f"{self.name}: ids must be of one kind, but got {kinds}.")

    def ids(self, name: str) -> Tensor | None:
        if (ids := self.per_row(name)) is not None:
            self.check_comparable(name)
        return ids

    def pair_mask(self, *id_names: str) -> Mask:
        """For columns that are the batch's rows: hides a row's own, and those that share an id."""
        keys = [(x[self.own], x) for x in map(self.ids, id_names) if x is not None]
        return Mask(self.own.start, tuple(keys))

    def own_positives(self, name: str) -> Tensor:
        """The products of the ``own`` pairs whose first source is ``name``."""
        return self._own.get(name + POSITIVES, self.like)

    def rows(self, name: str) -> Operand:
        return self._operand(self._own, name)

    def columns(self, name: str) -> Operand:
        return self._operand(self._all, name)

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

    def _operand(self, tensors: Mapping[str, Tensor], name: str) -> Operand:
        if name not in tensors:
            return self._no_vectors
        return Operand(tensors[name], tensors.get(name + FACTORS))

    def _gather(self, offer: Offer) -> None:
        inputs = self.local.inputs
        self._check_formats(offer.formats)
        if self._is_small(offer.formats):
            self._own = self._all = offer.gather(tuple(offer.formats))
            self.scorers, self.own = LOCAL, slice(0, self.size)
            return
        columns = [name for name, source in inputs.sources.items() if source.is_gathered]
        others = self.anchors + POSITIVES, *inputs.per_row, NUMBERS, WITNESSES
        self._all = offer.gather((*columns, *[name + FACTORS for name in columns], *others))

    def _is_small(self, formats: Mapping[str, Leaf]) -> bool:
        """Not with an empty rank, which may lack what is shared, and has chosen no kernels."""
        if self.local.inputs.has_own_blocks or not all(self.counts[self.anchors]):
            return False
        work = 0.0
        for name, source in self.local.inputs.sources.items():
            counts, leaf = self.counts[name], formats.get(name, formats[self.anchors])
            columns = max(counts) if source.is_shared else sum(counts) * source.is_gathered
            width = leaf.shape[1] / (8 if leaf.dtype in ("float16", "bfloat16") else 1)
            work += self.size * columns * (width + _WORK_OF_A_LOGIT)
        is_on_cpu = formats[self.anchors].device == "cpu"
        return work <= (_REPLICATED_WORK_ON_CPU if is_on_cpu else _REPLICATED_WORK)

    def _read(self, holders: list[int]) -> float:
        """On a CPU the header has brought the numbers."""
        total, most = sum(map(sum, self.meta.longest.values())), torch.finfo(self.like.dtype).max
        for name in self.local.inputs.numbers:
            by_rank = self.meta.numbers[name]
            self.numbers[name] = by_rank[holders[0] if holders else 0]
            total += sum(map(by_rank.__getitem__, holders))
            if holders and name in SCALES and self.in_base_2(name) > most:
                total = math.inf
        return 0.0 if math.isfinite(total) else math.nan

    def _keep(self, holders: list[int]) -> Tensor:
        """An accelerator's numbers stay there, in a row for each of ``holders``."""
        names, numbers = list(self.meta.numbers), self._all[NUMBERS]
        self.numbers = dict(zip(names, numbers[0].unbind(), strict=True))
        if math.isnan(sum([x[rank] for x in self.meta.numbers.values() for rank in holders])):
            ranks = [self.comm.ranks[rank] for rank in holders]
            most = largest_scale(self.like.dtype, self.local.inputs.normalize)
            self.late_check = LateCheck(self.name, ranks, names, numbers, most)
        total = torch.linalg.vector_norm(self._all[WITNESSES], 1)
        for name in SCALES:
            if name in names:  # the logarithm of one that is not positive is not finite
                total.xlogy_(self.in_base_2(name))
        return total.mul_(0)

    def _check_formats(self, formats: Mapping[str, Leaf]) -> None:
        """The offer has compared the ranks, but no one rank need hold vectors of every source."""
        firsts: dict[bool, tuple[str, Leaf]] = {}
        for name, source in self.local.inputs.sources.items():
            if (leaf := formats.get(name)) is None:
                continue
            first_name, first = firsts.setdefault(source.is_frozen, (name, leaf))
            if first.shape[1] != leaf.shape[1] or (first.dtype, first.device) != (
                leaf.dtype,
                leaf.device,
            ):
                raise GatherMismatchError(
                    f"{self.name}: {first_name} have {_format(first)}, but {name} have "
                    f"{_format(leaf)}."
                )

    def _check_shared(self, holders: list[int]) -> None:
        for name, source in self.local.inputs.sources.items():
            counts = self.counts[name] if source.is_shared else []
            if counts and len({counts[rank] for rank in holders}) > 1:
                held = contrast((self.comm.ranks[rank], counts[rank]) for rank in holders)
                raise GatherMismatchError(
                    f"{self.name}: {name} must be the same on every rank, but their number is "
                    f"{held}."
                )


def _format(leaf: Leaf) -> str:
    return f"width {leaf.shape[1]} and {leaf.dtype} on {leaf.device}"
