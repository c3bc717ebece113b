import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherLayer, GatherMismatchError, Rows, all_gather, gather
from lightning_gather._comm._groups import get_context
from tests.checks import error_of, the_same_error


def fail_then_gather(by_rank, options=({}, {}, {}), functions=(all_gather,) * 3):
    rank = dist.get_rank()
    error = error_of(functions[rank], by_rank[rank], **options[rank])
    assert all_gather(torch.full((5000,), rank)).unique().tolist() == [0, 1, 2]
    return error


def ones(*shape):
    return torch.ones(shape)


DISAGREEMENTS = {
    "shape": (
        [{"emb": ones(4, 128)}, {"emb": ones(4, 128)}, {"emb": ones(4, 256)}],
        'all_gather: data["emb"] has shape (4, 128) on ranks 0-1 but (4, 256) on rank 2. '
        "Only dim 0 may differ; pass concat=False to get one entry per rank.",
    ),
    "shape of equal size": (
        [ones(2, 3), ones(3, 2), None],
        "(2, 3) on rank 0 but (3, 2) on rank 1",
    ),
    "ndim": ([ones(), ones(1), ones(1)], "shape () on rank 0 but (1,) on ranks 1-2"),
    "dtype of equal size": (
        [ones(2), ones(2).int(), ones(2)],
        "data has dtype float32 on ranks 0, 2 but int32 on rank 1",
    ),
    "numpy dtype": ([np.ones(2), np.ones(2, "int64"), None], "float64 on rank 0 but int64 on"),
    "keys": (
        [{"cats": 1}, {"dogs": 100}, {"cats": 1}],
        "keys ['cats'] on ranks 0, 2 but ['dogs'] on rank 1",
    ),
    "one of many keys": (
        [dict.fromkeys(map(str, range(count)), 1) for count in (900, 900, 901)],
        "but ['900', '0',",
    ),
    "length": ([[ones(1)], [ones(1), ones(1)], None], "wrap a list of samples in Rows"),
    "kind": ([ones(2), np.ones(2), Rows([1])], "a tensor on rank 0 but a numpy array on rank 1"),
}


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_all_ranks_raise_and_the_group_still_works(ranks, case):
    by_rank, words = DISAGREEMENTS[case]
    assert words in the_same_error(ranks.run(fail_then_gather, by_rank), GatherMismatchError)


def test_gather_raises_off_dst_too(ranks):
    errors = ranks.run(fail_then_gather, [ones(1), ones(1), ones(1, 1)], functions=[gather] * 3)
    assert "gather: data has shape" in the_same_error(errors, GatherMismatchError)


def test_gather_layer_checks_dtypes(ranks):
    by_rank = [ones(1), ones(1), ones(1).half()]
    errors = ranks.run(fail_then_gather, by_rank, functions=[GatherLayer.apply] * 3)
    assert "float16 on rank 2" in the_same_error(errors, GatherMismatchError)


def test_different_calls(ranks):
    errors = ranks.run(
        fail_then_gather, [ones(1, 1)] * 3, [{}, {"dim": 1}, {}], [all_gather, all_gather, gather]
    )
    assert (
        "all_gather on rank 0 but all_gather(dim=1) on rank 1 and gather(dst=0) on rank 2"
        in the_same_error(errors, GatherMismatchError)
    )


def test_data_that_one_rank_cannot_pack(ranks):
    errors = ranks.run(fail_then_gather, [{"a": 1}, {"a": {1, 2}}, {"a": 1}])
    message = the_same_error(errors, GatherMismatchError)
    assert message.startswith('all_gather failed on rank 1: data["a"] cannot be gathered: a set')
    assert all(isinstance(error, TypeError) for error in errors)


def fail_on_one_rank(failure):
    return error_of(
        get_context().handshake, "call", failure=failure if dist.get_rank() == 1 else None
    )


@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        (PermissionError("no"), OSError, "PermissionError: no"),
        (ImportError("no"), ImportError, "no"),
        (KeyError(1), GatherMismatchError, "KeyError: 1"),
    ],
)
def test_peers_raise_the_kind_of_error_that_one_process_would(ranks, failure, kind, words):
    errors = ranks.run(fail_on_one_rank, failure)
    assert the_same_error(errors, kind) == f"call failed on rank 1: {words}"


def test_a_failure_on_every_rank_is_that_of_one_process(ranks):
    errors = ranks.run(fail_then_gather, [{1, 2}] * 3)
    assert the_same_error(errors, TypeError) == str(error_of(all_gather, {1, 2}))
    assert type(errors[0]) is TypeError


def test_a_bad_option_on_one_rank(ranks):
    errors = ranks.run(fail_then_gather, [1] * 3, [{}, {}, {"chunk_bytes": 0}])
    assert "rank 2: chunk_bytes must be a positive int" in the_same_error(errors, ValueError)


def cyclic(container):
    container += [container, container]
    return container


def endless():
    data = [ones(1)]
    for _ in range(40):
        data = [data, data]
    return data


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: all_gather(cyclic([])), ValueError, "contains itself"),
        (lambda: all_gather(cyclic(Rows())), ValueError, "contains itself"),
        (lambda: all_gather(endless()), ValueError, "more than 16,777,216 values"),
        (lambda: all_gather(endless(), equal_sizes=True), ValueError, "more than 16,777,216"),
        (lambda: all_gather([ones(2).to_sparse()]), ValueError, r"data\[0\].* sparse"),
        (lambda: all_gather(torch.ones(1, device="meta")), ValueError, "meta device"),
        (lambda: all_gather(np.ma.ones(2)), TypeError, "MaskedArray"),
        (lambda: all_gather(2**63), ValueError, "does not fit in int64"),
        (lambda: all_gather({object(): 1}), TypeError, "keys of data"),
        (lambda: all_gather(ones(2), dim=1), ValueError, "dim=1 is out of range"),
        (lambda: gather(ones(2), dst=1), ValueError, "dst must be the global rank"),
        (lambda: GatherLayer.apply([1]), TypeError, "must be a Tensor"),
    ],
)
def test_refusals(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_a_large_integer_is_not_rounded_beside_floats(ranks):
    errors = ranks.run(fail_then_gather, [{"n": 2**62 + 1}, {"n": 0.5}, {"n": 1}])
    assert 'data["n"] holds floats beside the integer' in the_same_error(errors, ValueError)
