"""One rank's inputs, made ready for the tiles, and what its peers need of them."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gather._precision import accumulation_dtype, full_precision
from lightning_gather._similarity import (
    Impl,
    Operand,
    Prepared,
    VectorKernels,
    check_impl,
    choose_vector_kernels,
    operand_dtype,
)
from lightning_gather._tree import check_row_numbers
from lightning_gather.losses._engine._description import LossInputs
from lightning_gather.losses._engine._graph import needs_gradient
from lightning_gather.losses._engine._numbers import check_scales, largest_scale
from lightning_gather.losses._inputs import check_number

# After a source's name, these name its operand's factors and the products of its pairs.
FACTORS, POSITIVES = ".factors", ".positives"
# What an accelerator adds to the gather: its numbers, and those with all else that must be finite.
NUMBERS, WITNESSES = "numbers", "witnesses"
_MOST_WITNESSES = 2**12  # to send more would cost more than the launch that reduces them


class RankMeta(NamedTuple):
    """What the hosts know, by name and then by rank. It is small enough to ride in the header."""

    counts: dict[str, Sequence[float]]  # the length of each source and `PerRow`; -1 for None
    are_strings: dict[str, Sequence[float]]  # of each set of ids
    needs_gradient: dict[str, Sequence[float]]
    numbers: dict[str, Sequence[float]]  # NaN where only an accelerator knows
    longest: dict[str, Sequence[float]]  # each source's longest vector, if it is on the CPU
    lowest: dict[str, Sequence[float]]  # and each pair's lowest product, under its first name

    def pack(self) -> bytes:
        row = [value for field in self for (value,) in field.values()]
        return struct.pack(f"<{len(row)}d", *row)

    def unpack(self, by_rank: Sequence[bytes]) -> "RankMeta":
        rows = struct.iter_unpack(f"<{sum(map(len, self))}d", b"".join(by_rank))
        columns: Iterator[Sequence[float]] = zip(*rows, strict=True)
        return RankMeta(*[dict(zip(field, columns, strict=False)) for field in self])


class LocalBatch:
    """Sources with no vectors are left out of the dictionaries."""

    def __init__(self, inputs: LossInputs, impl: Impl) -> None:
        check_impl(impl)
        self.inputs, self.impl = inputs, impl
        self.prepared: dict[str, Prepared] = {}
        self.kernels: dict[str, VectorKernels] = {}
        self.positives: dict[str, Tensor] = {}  # the products of each pair, under its first name
        self.per_row: dict[str, Tensor] = {}
        self.on_device: dict[str, Tensor] = {}  # NUMBERS and WITNESSES
        self.meta = meta = RankMeta({}, {}, {}, {}, {}, {})
        self._numbers: dict[str, Tensor | float] = {}  # with the checksums of what is shared
        for name, number in inputs.numbers.items():
            check_number(name, number)
            self._numbers[name] = number.detach() if isinstance(number, Tensor) else float(number)
            meta.needs_gradient[name] = [needs_gradient(number)]
        given, has_own_vectors = {}, False
        for name, (vectors, _, is_shared, is_frozen) in inputs.sources.items():
            count = -1 if vectors is None else vectors.shape[0]
            meta.counts[name], meta.longest[name] = [count], [0.0]
            if is_shared:
                self._numbers[name] = 0.0
            elif not is_frozen:
                meta.needs_gradient[name] = [needs_gradient(vectors)]
            if vectors is not None and count:
                given[name] = vectors.detach()
                has_own_vectors |= not is_shared
        for name, (values, source, kind) in inputs.per_row.items():
            meta.counts[name] = [-1 if values is None else values.shape[0]]
            if kind in ("integers", "strings"):
                meta.are_strings[name] = [kind == "strings"]
            if inputs.sources[source].is_shared:
                self._numbers[name] = 0.0
        for name, _ in inputs.pairs:
            meta.lowest[name] = [math.inf]
        most = math.inf
        if has_own_vectors:
            most = largest_scale(self._prepare(given), inputs.normalize)
        for name, number in self._numbers.items():
            # An empty rank has not looked at what is shared.
            is_known = _is_on_host(number) and (has_own_vectors or name in inputs.numbers)
            is_known |= has_own_vectors and not self.on_device
            meta.numbers[name] = [float(number) if is_known else math.nan]
        check_scales(meta.numbers, most)

    def partners_of(self, name: str) -> Operand:
        """The positive of each of a paired source's vectors."""
        pairs = self.inputs.pairs
        first, second = pairs[0] if name in pairs[0] else pairs[1]
        others = self.prepared[first if name == second else second].operand
        if first != second:
            return others
        values, factors = others
        return Operand(
            swap_neighbours(values), None if factors is None else swap_neighbours(factors)
        )

    def tensors(self, *, shared: bool) -> dict[str, Tensor]:
        """All that is shared, or all that peers may need. Each has a row for each vector."""
        sources, found = self.inputs.sources, {}
        for name, ((values, factors), _, _) in self.prepared.items():
            if sources[name].is_shared == shared:
                found[name] = values
                if factors is not None:
                    found[name + FACTORS] = factors
        for name, values in self.per_row.items():
            if sources[self.inputs.per_row[name].source].is_shared == shared:
                found[name] = values
        for name, products in () if shared else self.positives.items():
            found[name + POSITIVES] = products
        return found

    def _prepare(self, given: dict[str, Tensor]) -> torch.dtype:
        """Returns the dtype of the logits."""
        inputs, device = self.inputs, next(iter(given.values())).device
        frozen = {name: x for name, x in given.items() if inputs.sources[name].is_frozen}
        own = [x for name, x in given.items() if name not in frozen]
        dtype = frozen_dtype = operand_dtype(own, inputs.normalize)
        wide = accumulation_dtype(dtype)
        if frozen:  # their logits lie beside the model's, in its dtype
            if torch.float64 in (wide, *(x.dtype for x in frozen.values())):
                frozen = {name: x.to(wide) for name, x in frozen.items()}
            frozen_dtype = operand_dtype(list(frozen.values()), inputs.normalize_frozen)
        with full_precision(device.type):
            for name, vectors in (given | frozen).items():
                form = dtype, bool(inputs.normalize)
                if name in frozen:
                    form = frozen_dtype, bool(inputs.normalize_frozen)
                self.kernels[name] = choose_vector_kernels(self.impl, vectors, *form)
                self.prepared[name] = self.kernels[name].prepare(vectors, *form)
                if inputs.sources[name].is_shared:
                    self._numbers[name] = vectors.sum(dtype=wide)
            for name, _ in inputs.pairs:
                if name in self.prepared:
                    sides = self.prepared[name].operand, self.partners_of(name)
                    self.positives[name] = self.kernels[name].pair_products(*sides)
            witnesses = self._prepare_per_row(device, wide)
            if device.type != "cpu":
                self._keep_on_device(witnesses)
                return wide
        for name, prepared in self.prepared.items():
            self.meta.longest[name] = [prepared.lengths.amax().item()]
        for name, products in self.positives.items():
            self.meta.lowest[name] = [products.amin().item()]
        return wide

    def _prepare_per_row(self, device: torch.device, wide: torch.dtype) -> list[Tensor]:
        """For values that the host cannot check, returns some that are finite if those are fit."""
        witnesses = []
        for name, (values, source, kind) in self.inputs.per_row.items():
            if values is None or source not in self.prepared:
                continue
            if kind in ("weights", "numbers"):
                values = values.detach().to(wide)
                if values.is_cpu or device.type == "cpu":
                    check_row_numbers(name, values, are_weights=kind == "weights")
                else:
                    witnesses.append((values.sqrt() if kind == "weights" else values).to(device))
            self.per_row[name] = values.to(device, non_blocking=values.is_cpu)
            if name in self._numbers:
                self._numbers[name] = self.per_row[name].sum()
        return witnesses

    def _keep_on_device(self, witnesses: list[Tensor]) -> None:
        witnesses = [each.lengths for each in self.prepared.values()] + witnesses
        numbers = [_beside(witnesses[0], number) for number in self._numbers.values()]
        if sum(map(Tensor.numel, witnesses)) > _MOST_WITNESSES:
            witnesses = [torch.linalg.vector_norm(torch.cat(witnesses), 1, keepdim=True)]
        joined = torch.cat(numbers + witnesses)
        self.on_device = {NUMBERS: joined[None, : len(numbers)], WITNESSES: joined}


def swap_neighbours(rows: Tensor) -> Tensor:
    """Rows 1, 0, 3, 2 and so on."""
    return rows.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def _is_on_host(number: Tensor | float) -> bool:
    return not isinstance(number, Tensor) or number.is_cpu


def _beside(like: Tensor, number: Tensor | float) -> Tensor:
    """As ``(1,)``, with no copy from the host, which would wait for the device."""
    if isinstance(number, Tensor) and not number.is_cpu:
        return number.to(like).reshape(1)
    value = float(number)
    return like.new_full((1,), math.inf if abs(value) > torch.finfo(like.dtype).max else value)
