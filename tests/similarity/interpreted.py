"""Compares the Triton kernels with the torch ones, in Triton's interpreter.

It is a script, because Triton reads TRITON_INTERPRET when it is first imported. It forks two ranks,
so that rows begin at an offset, and prints the number of cases that each has checked.
"""

import contextlib
import functools
import multiprocessing
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist

from lightning_gather._similarity import _choice, _triton_kernels
from lightning_gather._similarity._interface import Tiling
from lightning_gather.losses import maxsim_loss
from tests.checks import assert_close, assert_same
from tests.losses.cases import (
    LOSSES,
    Case,
    WideProducts,
    arguments_for,
    as_large,
    in_one_process,
    own_part,
    random_distillation,
    random_recipe,
    relative_errors,
)
from tests.maxsim import dense as maxsim
from tests.ranks import GROUP_TIMEOUT
from tests.similarity.kinds import HAS_HALF_PRODUCTS, KINDS

BLOCKS = Tiling(side=192, kept_bytes=2**17)  # several blocks in a tile, and some tiles kept
SLIVERS = Tiling(side=4, kept_bytes=100)


def cases():
    torch.manual_seed(0)
    dtypes = [torch.float32]
    if HAS_HALF_PRODUCTS:
        dtypes += [torch.float16, torch.bfloat16]
    for loss in LOSSES:
        smoothing = {"label_smoothing": 0.1} if loss in ("clip_loss", "info_nce_loss") else {}
        ids = {"ids": torch.randint(90, (201,)) * 2**50} if loss in LOSSES[:3] else {}
        large = arguments_for(loss, 201, 19, noise=3, negatives=30, **smoothing, **ids)
        large |= {"weights": torch.randn(201).relu()} if smoothing else {}
        if loss == "info_nce_loss":
            large |= {"log_q": -9 * torch.rand(201), "negative_log_q": -9 * torch.rand(30)}
        yield Case(loss, large, (70, 131), (0, 30)).to(torch.float32), BLOCKS
        for dtype in dtypes:
            options = {"scale": 1e3} if dtype == torch.float32 else {"scale": 100.0}
            if dtype == torch.float16:
                options = {"scale": 2.0, "normalize": False} | smoothing
            small = arguments_for(loss, 5, 3, noise=5, negatives=2, **options)
            split = (0, 5) if dtype == torch.bfloat16 else (4, 1)
            yield Case(loss, small, split, (1, 1)).to(dtype), SLIVERS
    for seed in range(12):
        make = random_distillation if seed < 3 else random_recipe
        case = make(seed, [3.0, 30.0], most_rows=5, widths=[7]).to(dtypes[seed % len(dtypes)])
        splits = [(first, second + third) for first, second, third in case[2:4]]
        yield case._replace(split=splits[0], negative_split=splits[1]), BLOCKS


def check_rank(rank, store):
    dist.init_process_group("gloo", store, GROUP_TIMEOUT, 2, rank)
    every_case = list(cases())
    for index, (case, tiling) in enumerate(every_case):
        own = own_part(case)
        vectors = next(iter(own.arguments.values()))
        is_half = vectors.dtype != torch.float32
        kernels = _triton_kernels.TritonKernels
        with (
            as_large(index % 3 < 2),
            WideProducts() if is_half else contextlib.nullcontext(),
            mock.patch.object(_triton_kernels, "TILING", tiling),
            mock.patch.object(kernels, "_visit", autospec=True, side_effect=kernels._visit) as spy,
        ):
            expected = in_one_process(own, impl="torch")
            assert not spy.called
            errors = relative_errors(in_one_process(own, impl="triton"), expected)
        assert spy.called == bool(len(vectors)) or "in_batch" in case.arguments
        assert errors["loss"] < 1e-5, (case.loss, errors)
        allowed = 2 * torch.finfo(vectors.dtype).eps if is_half else 2e-4
        assert all(error < allowed for error in errors.values()), (case.loss, vectors.dtype, errors)
    dist.destroy_process_group()
    print(f"checked {len(every_case)} cases", flush=True)


def check_strided_inputs():
    """In one process, no gather makes them contiguous."""
    for loss, name in (("clip_loss", "ids"), ("supcon_loss", "labels")):
        case = Case(loss, arguments_for(loss, 6)).to(torch.float32)
        case.arguments[name] = torch.tensor(
            [[0, 0, 1, 1, 0, 2], [3, 4, 5, 6, 7, 8]]
        ).T.contiguous()[:, 0]
        errors = relative_errors(in_one_process(case, impl="triton"), in_one_process(case))
        assert all(error < 2e-4 for error in errors.values()), (loss, errors)


def check_the_guard():
    """``impl="auto"`` takes kernels that pass its check, and checks each kind once."""
    case = Case("clip_loss", arguments_for("clip_loss", 5)).to(torch.float32)
    expected = in_one_process(case, impl="triton")
    with (
        mock.patch.object(_choice, "has_triton", return_value=True),
        mock.patch.object(_choice, "_find_fault", wraps=_choice._find_fault) as checks,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", UserWarning)
        for _ in range(2):
            assert_same(in_one_process(case), expected)
        assert checks.call_count == 2  # the vectors' and the tiles'
        with WideProducts() if HAS_HALF_PRODUCTS else contextlib.nullcontext():
            for kind in KINDS if HAS_HALF_PRODUCTS else ():
                assert _choice.passes_check(kind, torch.device("cpu")), kind
    print("the guard passes", flush=True)


def check_maxsim():
    """The guard passes, and the loss is the torch kernel's. The interpreter has no bfloat16 dot."""
    if not HAS_HALF_PRODUCTS:
        return
    torch.manual_seed(0)
    batch = maxsim.make_batch(3, 2, width=20)
    batch["documents"], batch["document_mask"] = maxsim.texts(3, 70, 20)
    batch |= {name: batch[name].half() for name in maxsim.MASKS}
    loss = functools.partial(maxsim_loss, return_stats=True)
    with WideProducts():
        expected = maxsim.results_of(loss, batch)
        with mock.patch.object(_choice, "has_triton", return_value=True):
            assert_close(maxsim.results_of(loss, batch), expected, 1e-3)
    assert (_choice.MaxSimKind(torch.float16, 20), torch.device("cpu")) in _choice._passed


if __name__ == "__main__":
    torch.set_num_threads(1)
    import torch._dynamo  # once, and not on each rank

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=check_rank, args=(rank, sys.argv[1])) for rank in range(2)]
    for child in children:
        child.start()
    check_strided_inputs()
    check_the_guard()
    check_maxsim()
    for child in children:
        child.join()
    sys.exit(any(child.exitcode for child in children))
