import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherMismatchError, TensorBucket
from tests.checks import (
    algorithms_of,
    assert_same,
    error_of,
    own_rows,
    recorded_calls,
    the_same_error,
)


def test_sizes():
    bucket = TensorBucket(5)
    assert (bucket.max_size, bucket.current_size, bucket.is_empty()) == (5, 0, True)
    bucket.add_to_bucket(torch.ones(2, 2))
    assert not bucket.will_exceed_max_size(1)
    assert not bucket.is_full_or_oversized()
    assert bucket.will_exceed_max_size(2)
    with pytest.raises(RuntimeError, match="Adding 2 elements to 4"):
        bucket.add_to_bucket(torch.ones(2))
    bucket.add_to_bucket(torch.ones(2), allow_oversize=True)
    assert (bucket.current_size, len(bucket.get_bucket())) == (6, 2)
    assert bucket.is_full_or_oversized()
    bucket.empty()
    assert (bucket.current_size, bucket.get_bucket(), bucket.flatten().numel()) == (0, [], 0)


def test_flatten_and_back():
    tensors = [torch.nn.Parameter(torch.arange(6.0).view(2, 3).T), torch.tensor(6.0)]
    bucket = TensorBucket(7)
    for tensor in tensors:
        bucket.add_to_bucket(tensor)
    flat = bucket.flatten()
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 6]
    assert_same(bucket.unflatten(flat), tuple(tensor.data for tensor in tensors))
    bucket.unflatten_and_copy(-flat)
    assert_same(bucket.flatten(), -flat)
    with pytest.raises(ValueError, match=r"flat must have shape \(7,\)"):
        bucket.unflatten(flat[1:])
    bucket.add_to_bucket(torch.ones(1).half(), allow_oversize=True)
    with pytest.raises(TypeError, match="flatten needs one dtype"):
        bucket.flatten()


def gather_shards(backend):
    weight, mask = torch.arange(60_000.0), torch.arange(7) > 2
    targets = torch.nn.Parameter(torch.zeros(300, 200).T), torch.zeros(5, dtype=torch.bool)
    itself = torch.full((2,), dist.get_rank() + 1)
    bucket = TensorBucket(10**6)
    bucket.add_to_bucket(own_rows(weight, (50_000, 0, 10_000)), write_back_tensor=targets[0])
    bucket.add_to_bucket(own_rows(mask, (2, 2, 3)), write_back_tensor=targets[1])
    bucket.add_to_bucket(itself)
    with algorithms_of(backend), recorded_calls() as calls:
        bucket.all_gather()
    assert_same([each.data for each in targets], [weight.view(200, 300), mask[:5]])
    assert itself.tolist() == [1, 1]
    assert bucket.is_empty()
    bucket.all_gather()
    return len(calls)


def test_uneven_shards_of_mixed_dtypes_take_one_exchange(ranks):
    ranks.run(gather_shards, "gloo")
    assert ranks.run(gather_shards, "nccl") == [2] * 3  # the header, and the payload


def fail_to_gather(target_sizes):
    bucket, targets = TensorBucket(10), [torch.zeros(n) for n in target_sizes[dist.get_rank()]]
    for target in targets:
        bucket.add_to_bucket(torch.ones(1), write_back_tensor=target)
    error = error_of(bucket.all_gather)
    assert bucket.current_size == len(targets)
    assert not any(target.any() for target in targets)
    return error


@pytest.mark.parametrize(
    ("target_sizes", "words"),
    [
        ([(3, 3), (3, 4), (3, 3)], "tensor 1 hold 3 elements, too few for its write-back tensor"),
        ([(3,), (3,), ()], "(1 tensors) on ranks 0-1 but TensorBucket.all_gather(0 tensors)"),
    ],
)
def test_an_error_reaches_all_ranks_and_changes_nothing(ranks, target_sizes, words):
    assert words in the_same_error(ranks.run(fail_to_gather, target_sizes), GatherMismatchError)
