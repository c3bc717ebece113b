"""Random structures, dtypes, layouts and splits give what one process holds."""

import collections
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import Rows, all_gather, gather
from lightning_gather._comm import _fused, _headers, _pairwise
from tests.checks import algorithms_of, assert_same

Pair = collections.namedtuple("Pair", "left right")
TENSOR_DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128"),
]
ARRAY_DTYPES = ["?", "u2", ">i4", "f2", "f8", "c16", "S3", "M8[s]", [("a", "i1"), ("b", "<i8", 2)]]


class Drawn:
    """Data of ``rows`` rows, of which ``data(start, stop)`` gives any range in a random layout."""

    def __init__(self, seed, rows, dim):
        self.random, self.rows, self.dim = random.Random(seed), rows, dim
        self.data = self.structure(depth=3)

    def structure(self, depth):
        kind = self.random.choice(["leaf", "dict", "list", "pair"] if depth else ["leaf"])
        if kind == "leaf":
            return self.random.choice([self.tensor, self.tensor, self.array, self.column])()
        children = [self.structure(depth - 1) for _ in range(2 + (kind == "dict"))]
        if kind == "list":
            return lambda *span: [child(*span) for child in children]
        if kind == "pair":
            return lambda *span: Pair(*(child(*span) for child in children))
        keyed = list(zip(["a", 1, ("b", 2)], children, strict=True))
        return lambda *span: {key: child(*span) for key, child in self.random.sample(keyed, 3)}

    def raw(self, itemsize, is_bool):
        shape = [self.random.choice([1, 2, 3, 17]) for _ in range(self.random.randint(2, 4))]
        shape[self.dim] = self.rows
        generator = np.random.default_rng(self.random.getrandbits(32))
        return generator.integers(2 if is_bool else 256, size=(*shape, itemsize), dtype=np.uint8)

    def tensor(self):
        dtype = getattr(torch, self.random.choice(TENSOR_DTYPES))
        raw = self.raw(dtype.itemsize, dtype == torch.bool)
        whole = torch.empty(raw.shape[:-1], dtype=dtype)
        whole.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw).view(-1))

        def part(start, stop):
            own = whole.narrow(self.dim, start, stop - start)
            order = self.random.sample(range(own.ndim), own.ndim)
            permuted = own.permute(order).contiguous().permute(np.argsort(order).tolist())
            spaced = own.new_empty(*own.shape, 3)[..., 1].copy_(own)
            conjugate = own.conj().resolve_conj().conj()
            return self.random.choice([own, permuted, spaced, conjugate])

        return part

    def array(self):
        dtype = np.dtype(self.random.choice(ARRAY_DTYPES))
        raw = self.raw(dtype.itemsize, dtype.kind == "b")
        whole = np.ndarray(raw.shape[:-1], dtype, raw)

        def part(start, stop):
            own = whole.take(range(start, stop), self.dim) if self.rows else whole
            frozen = np.broadcast_to(own, own.shape)
            return self.random.choice([own, own.copy("F"), own[::-1].copy()[::-1], frozen])

        return part

    def column(self):
        if self.random.random() < 0.5:
            values = ["", "é", b"\0", None, 2**70, -0.5, True]
            whole = self.random.choices(values, k=self.rows)
            return lambda start, stop: whole[start:stop]
        items = [{"box": torch.arange(self.random.randrange(4))} for _ in range(self.rows)]
        return lambda start, stop: Rows(items[start:stop])


def check_seeds(seeds, backend):
    rank, size = dist.get_rank(), dist.get_world_size()
    for seed in seeds:
        choose = random.Random(seed).choice
        split = [choose([0, 1, 2, 9]) for _ in range(size)]
        split = choose([split, split, split, [4] * size])
        split[seed % size] += not any(split)
        dim, dst = choose([0, 0, 1, -1]), choose([None, None, seed % size])
        chunk_bytes = choose([None, None, 3000, 50_000])
        data = Drawn(seed, sum(split), dim).data
        own = data(sum(split[:rank]), sum(split[: rank + 1]))
        if not split[rank]:
            own = random.Random(seed + rank).choice([own, None, [], torch.empty(0)])
        # Small limits, so that small data takes each of the algorithms.
        with (
            algorithms_of(backend),
            mock.patch.object(_headers, "header_bytes", return_value=choose([512, 8192])),
            mock.patch.object(_fused, "_FREE_PADDING_BYTES", choose([0, 2**20])),
            mock.patch.multiple(
                _pairwise,
                _OWN_MESSAGE_BYTES=500,
                _ONE_CALL_BYTES=choose([0, 2**21]),
                _ONE_STEP_RANKS=choose([1, 16]),
            ),
        ):
            if dst is None:
                result = all_gather(own, dim=dim, chunk_bytes=chunk_bytes)
            else:
                result = gather(own, dst=dst, dim=dim, chunk_bytes=chunk_bytes)
        try:
            assert_same(result, data(0, sum(split)) if dst in (None, rank) else None)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize(("backend", "first"), [("gloo", 0), ("nccl", 1000)])
def test_any_split_gives_the_data_of_one_process(ranks, backend, first):
    ranks.run(check_seeds, range(first, first + 80), backend)
