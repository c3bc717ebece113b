"""One rank's inputs, made ready for the tiles, and what its peers need of them."""

import math
from typing import Any, NamedTuple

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
from lightning_gather.losses._engine._description import LossInputs
from lightning_gather.losses._engine._graph import needs_gradient
from lightning_gather.losses._engine._numbers import check_scales
from lightning_gather.losses._inputs import check_number


class RankMeta(NamedTuple):
    """What the hosts know, by name and then by rank. It is small enough to ride in the header."""

    counts: dict[str, list[float]]  # the length of each source and each set of ids; -1 for None
    needs_gradient: dict[str, list[float]]
    numbers: dict[str, list[float]]  # NaN where only an accelerator knows
    longest: dict[str, list[float]]  # each source's longest vector, if it is on the CPU
    lowest: dict[str, list[float]]  # and each pair's lowest product, under its first name

    def pack(self) -> Tensor:
        row = [value for field in self for (value,) in field.values()]
        return torch.tensor([row], dtype=torch.float64, device="cpu")

    def unpack(self, by_rank: Tensor) -> "RankMeta":
        columns = iter(by_rank.T.tolist())
        return RankMeta(*({name: next(columns) for name in field} for field in self))


class LocalBatch:
    """Sources with no vectors are left out of the dictionaries."""

    def __init__(self, inputs: LossInputs, impl: Impl) -> None:
        check_impl(impl)
        for name, number in inputs.numbers.items():
            check_number(name, number)
        self.inputs, self.impl = inputs, impl
        self.prepared: dict[str, Prepared] = {}
        self.kernels: dict[str, VectorKernels] = {}
        self.positives: dict[str, Tensor] = {}  # the products of each pair, under its first name
        self._numbers: dict[str, Tensor | float] = {
            name: number.detach() if isinstance(number, Tensor) else float(number)
            for name, number in inputs.numbers.items()
        }
        self._numbers |= {name: 0.0 for name, each in inputs.sources.items() if each.is_shared}
        self._device_numbers: Tensor | None = None
        given = {
            name: source.vectors.detach()
            for name, source in inputs.sources.items()
            if source.vectors is not None and len(source.vectors)
        }
        if not all(inputs.sources[name].is_shared for name in given):
            self._prepare(given)
        self.meta = self._describe()
        check_scales(self.meta.numbers)

    def partners_of(self, name: str) -> Operand:
        """The positive of each of a paired source's vectors."""
        first, second = next(pair for pair in self.inputs.pairs if name in pair)
        others = self.prepared[first if name == second else second].operand
        return others if self.inputs.partners is None else others.select(self.inputs.partners)

    def to_gather(self) -> dict[str, Any]:
        """What the peers get. None takes the format of the others."""
        sent = {
            name: each.operand
            for name, each in self.prepared.items()
            if self.inputs.sources[name].is_gathered
        }
        for _, name in self.inputs.pairs:
            if name in self.prepared and name not in sent:  # one row, to compare the ranks' formats
                sent[name] = self.prepared[name].operand.select(slice(1))
        operands: list[Any] = [sent.get(name, (None, None)) for name in self.inputs.sources]
        rest = (
            tuple(factors for _, factors in operands),
            tuple(x if x is not None and len(x) else None for x in self.inputs.ids.values()),
            self.positives.get(next(iter(self.inputs.sources))),
            self._device_numbers,
        )
        values = dict(zip(self.inputs.sources, (values for values, _ in operands), strict=True))
        return values | {"rest": rest}

    def _prepare(self, given: dict[str, Tensor]) -> None:
        inputs, device = self.inputs, next(iter(given.values())).device
        own = [x for name, x in given.items() if not inputs.sources[name].is_frozen]
        dtype = frozen_dtype = operand_dtype(own, inputs.normalize)
        wide = accumulation_dtype(dtype)
        frozen = {name: x for name, x in given.items() if inputs.sources[name].is_frozen}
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
            if device.type != "cpu":
                lengths = [each.lengths for each in self.prepared.values()]
                longest = (torch.cat(lengths) if len(lengths) > 1 else lengths[0]).amax()
                numbers = [_beside(longest, number) for number in self._numbers.values()]
                self._device_numbers = torch.stack([*numbers, longest])[None]

    def _describe(self) -> RankMeta:
        sources, is_on_cpu = self.inputs.sources, self.prepared and self._device_numbers is None
        arrays = {name: source.vectors for name, source in sources.items()} | dict(self.inputs.ids)
        trained = {name: x.vectors for name, x in sources.items() if not x.is_shared + x.is_frozen}
        longest = {name: [0.0] for name in sources}
        lowest = {name: [math.inf] for name, _ in self.inputs.pairs}
        if is_on_cpu:
            longest |= {name: [x.lengths.amax().item()] for name, x in self.prepared.items()}
            lowest |= {name: [x.amin().item()] for name, x in self.positives.items()}
        numbers = {
            name: [float(number) if is_on_cpu or _is_on_host(number) else math.nan]
            for name, number in self._numbers.items()
        }
        if not self.prepared:  # an empty rank has not looked at the shared vectors
            numbers |= {name: [math.nan] for name in numbers.keys() & sources.keys()}
        return RankMeta(
            {name: [-1 if each is None else len(each)] for name, each in arrays.items()},
            {
                name: [needs_gradient(x)]
                for name, x in (trained | dict(self.inputs.numbers)).items()
            },
            numbers,
            longest,
            lowest,
        )


def _is_on_host(number: Tensor | float) -> bool:
    return not isinstance(number, Tensor) or number.is_cpu


def _beside(like: Tensor, number: Tensor | float) -> Tensor:
    """With no copy from the host, which would wait for the device."""
    if isinstance(number, Tensor) and not number.is_cpu:
        return number.to(like).reshape(())
    value = float(number)
    return torch.full_like(like, math.inf if abs(value) > torch.finfo(like.dtype).max else value)
