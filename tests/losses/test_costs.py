"""Work, memory and exchanges, counted and not timed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gather import losses
from lightning_gather._similarity._interface import Tiling
from tests.checks import algorithms_of, assert_close, recorded_calls
from tests.losses.cases import (
    LOSSES,
    Case,
    arguments_for,
    densely,
    in_one_process,
    own_part,
    tiles_of,
)


class Operations(TorchDispatchMode):
    """Counts the multiplications in matrix products, and notes the largest tensor made."""

    multiplications = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "mm" in function.__name__:
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


ALL, STRIP = 2**30, 64 * 512 * 8


@pytest.mark.parametrize(
    ("loss", "kept_bytes", "frozen", "products"),
    [
        ("clip_loss", ALL, (), 3),
        ("clip_loss", 0, (), 4),
        ("clip_loss", ALL, ("a",), 2),
        ("clip_loss", ALL, ("b",), 2),
        ("siglip_loss", 0, (), 3),
        ("siglip_loss", 0, ("a",), 2),
        ("info_nce_loss", STRIP, (), 3 * 2),  # as many negatives as documents
        ("info_nce_loss", STRIP // 2, (), 3 * 2),
        ("info_nce_loss", STRIP, ("negatives",), 2 * 2 + 1),
        ("info_nce_loss", STRIP, ("documents", "negatives"), 2 * 2),
        ("nt_xent_loss", ALL, (), 2 * 4),  # twice the rows
        ("supcon_loss", ALL, (), 2),
        ("supcon_loss", 0, (), 3),
    ],
)
def test_work_and_memory(loss, kept_bytes, frozen, products):
    case = Case(loss, arguments_for(loss, 256, 16, negatives=256), frozen=frozen)
    with tiles_of(Tiling(64, kept_bytes)), Operations() as seen:
        in_one_process(case)
    assert seen.multiplications == products * 256 * 256 * 16
    assert seen.largest <= max(512 * 16, kept_bytes // 8)


def count_exchanges(cases):
    counts = []
    for case in cases:
        arguments = own_part(case).arguments
        with algorithms_of(case.backend):
            with torch.inference_mode(), recorded_calls() as evaluation:
                value = getattr(losses, case.loss)(**arguments)
            vectors = next(iter(arguments.values())).requires_grad_()
            with recorded_calls() as training:
                in_one_process(own_part(case))
            loss = getattr(losses, case.loss)(**arguments)
            with recorded_calls() as backward:
                torch.autograd.grad(loss, vectors)
        counts.append((value, len(evaluation), len(training), len(backward)))
    return counts


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("split", "width", "counts"),
    [((3, 0, 2), 5, [3, 2, 2, 3, 3]), ((3, 1, 1), 5, [1] * 5), ((3, 1, 1), 512, [2] * 5)],
    ids=["each scores its own rows", "all ride in the header", "each scores all rows"],
)
def test_exchanges_of_a_small_batch(ranks, backend, split, width, counts):
    cases = [Case(loss, arguments_for(loss, 5, width), split, backend=backend) for loss in LOSSES]
    expected = [
        (densely(case)["loss"], count, count, 0) for case, count in zip(cases, counts, strict=True)
    ]
    assert_close(ranks.run(count_exchanges, cases), [expected] * 3)
