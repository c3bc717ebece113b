import collections
import dataclasses
import pathlib

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherLayer, Rows, all_gather, gather
from tests.checks import algorithms_of, assert_same, own_rows, recorded_calls

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    score: torch.Tensor
    name: list


def gather_own(by_rank, backend="gloo", function=all_gather, **options):
    with algorithms_of(backend):
        return function(by_rank[dist.get_rank()], **options)


def rows(count, start=0, width=3):
    return torch.arange(start, start + count * width, dtype=torch.float32).view(count, width)


INT32 = torch.tensor([7, 9], dtype=torch.int32)
JOINED = {
    "sizes differ": (
        [rows(2), rows(3, 6), rows(0)],
        rows(5),
    ),
    "blanks adopt": ([torch.empty(0), INT32, None], INT32),
    "an empty list adopts": ([[], {"a": INT32}, None], {"a": INT32}),
    "no rows of another width": ([torch.empty(0, 9), rows(2), torch.empty(0, 1, 1)], rows(2)),
    "all empty": ([None, torch.empty(0), rows(0).double()], rows(0).double()),
    "all None": ([None, None, None], None),
    "keys in any order": (
        [{"x": rows(1), "n": ["a"]}, {"n": ["b", "c"], "x": rows(2, 3)}, {"n": [], "x": None}],
        {"x": rows(3), "n": ["a", "b", "c"]},
    ),
    "keys of any plain type": (
        [{1: [1], (2, "b"): [2]}, {(2, "b"): [3], 1: [4]}, None],
        {1: [1, 4], (2, "b"): [2, 3]},
    ),
    "0-dim": ([torch.tensor(1), torch.tensor(2), None], torch.tensor([1, 2])),
    "numbers widen": ([True, 2, 0.5], torch.tensor([1, 2, 0.5], dtype=torch.float64)),
    "integers": ([2**62 + 1, np.int8(2), 3], torch.tensor([2**62 + 1, 2, 3])),
    "strings": (["é\0", "", "\ud800"], ["é\0", "", "\ud800"]),
    "plain values": (
        [[b"\xff", None, 2**80], [float("nan"), 1j], [np.float32(0.1), True]],
        [b"\xff", None, 2**80, float("nan"), 1j, np.float32(0.1), True],
    ),
    "collated strings": ([("a", "b"), (), ("c",)], ("a", "b", "c")),
    "a tuple is structure": ([(1, "a"), (2, "b"), None], (torch.tensor([1, 2]), ["a", "b"])),
    "classes reach an empty rank": (
        [None, Pair(Sample(rows(1), ["a"]), 1), Pair(Sample(rows(1, 3), ["b"]), 2)],
        Pair(Sample(rows(2), ["a", "b"]), torch.tensor([1, 2])),
    ),
    "ordered dict": (
        [collections.OrderedDict(a=[1]), None, collections.OrderedDict(a=[2])],
        collections.OrderedDict(a=[1, 2]),
    ),
    "Rows": (
        [Rows([rows(2), {"a": 1}]), Rows(), Rows([None, INT32, "x"])],
        Rows([rows(2), {"a": 1}, None, INT32, "x"]),
    ),
    "numpy strings widen": (
        [np.array(["a"]), np.empty(0), np.array(["long", "er"])],
        np.array(["a", "long", "er"]),
    ),
    "numpy objects": (
        [np.array(["a", None], dtype=object), None, np.array([1], dtype=object)],
        np.array(["a", None, 1], dtype=object),
    ),
    "large and small": (
        [rows(20_000), rows(1, 60_000), rows(30_000, 60_003)],
        rows(50_001),
    ),
}


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("case", JOINED)
def test_every_rank_gets_the_joined_data(ranks, case, backend):
    by_rank, expected = JOINED[case]
    assert_same(ranks.run(gather_own, by_rank, backend), [expected] * 3)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("case", ["keys in any order", "large and small"])
def test_gather_gives_the_result_to_dst_alone(ranks, case, backend):
    by_rank, expected = JOINED[case]
    assert_same(ranks.run(gather_own, by_rank, backend, gather, dst=1), [None, expected, None])


def test_concat_false_lets_every_dimension_differ(ranks):
    by_rank = [{"x": torch.ones(2, 3), "n": 1}, {"x": torch.ones(5), "n": 2}, None]
    assert_same(ranks.run(gather_own, by_rank, concat=False), [by_rank] * 3)


def test_concat_false_gives_an_empty_tensor_its_peers_dtype(ranks):
    for result in ranks.run(gather_own, [INT32, torch.empty(0), INT32], concat=False):
        assert_same(torch.cat(result), torch.cat([INT32, INT32]))


def test_concat_false_gives_an_empty_array_its_peers_dtype(ranks):
    ids = np.array([2**60 + 1])
    for result in ranks.run(gather_own, [np.empty(0), ids, np.empty(0)], concat=False):
        assert_same(np.concatenate(result), ids)


@pytest.mark.parametrize("dim", [1, np.int64(-1)])
def test_other_dim(ranks, dim):
    by_rank = [torch.rand(2, 3), torch.empty(0), torch.rand(2, 50_000)]
    expected = torch.cat([by_rank[0], by_rank[2]], dim)
    assert_same(ranks.run(gather_own, by_rank, dim=dim), [expected] * 3)


def test_pickle_on_request(ranks):
    paths = [pathlib.PurePath(name) for name in "abc"]
    assert ranks.run(gather_own, paths, allow_pickle=True) == [paths] * 3


def test_no_process_group_gives_the_types_of_many():
    data = {"x": rows(2), "loss": torch.tensor(0.5), "n": 3, "name": "a"}
    expected = {"x": rows(2), "loss": torch.tensor([0.5]), "n": torch.tensor([3]), "name": ["a"]}
    assert_same(all_gather(data), expected)
    assert_same(gather(data), expected)
    assert_same(all_gather(data, concat=False), [data])
    assert_same(GatherLayer.apply(rows(2)), (rows(2),))
    assert all_gather(data)["x"].data_ptr() != data["x"].data_ptr()


def test_torch_result_tuples_keep_their_fields():
    assert all_gather(torch.tensor([1.0, 3.0]).topk(1)).indices.tolist() == [1]


class Settings(dict):
    def __init__(self, title, **items):
        super().__init__(**items)


@pytest.mark.parametrize("data", [Settings("t", a=[1]), collections.defaultdict(list, a=[1])])
def test_a_mapping_that_cannot_be_built_from_items_becomes_a_dict(data):
    assert_same(all_gather(data), {"a": [1]})


def test_classes_of_one_name_stay_apart():
    data = [collections.namedtuple("Pair", fields)([1], [2]) for fields in ("a b", "b a")]
    assert_same(all_gather(data), data)


class Unsliceable(torch.Tensor):
    def __getitem__(self, index):
        raise AssertionError("a subclass need not make sense of its own bytes")


def gather_a_subclass():
    return all_gather(rows(1000).as_subclass(Unsliceable), chunk_bytes=9000)


def test_a_tensor_subclass_travels_as_a_plain_tensor(ranks):
    assert_same(ranks.run(gather_a_subclass), [rows(1000).repeat(3, 1)] * 3)


def gather_class_unknown_here():
    def local_data():
        return collections.namedtuple("Hidden", "a")(dataclasses.make_dataclass("Deep", ["b"])([1]))

    return all_gather(local_data() if dist.get_rank() == 0 else None).a.b


def test_a_class_that_a_rank_cannot_find_keeps_its_fields(ranks):
    assert ranks.run(gather_class_unknown_here) == [[1]] * 3


def gather_in_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="that this rank belongs to"):
            all_gather(1, group=group)
        return None
    own = own_rows(rows(50_000), (0, 49_999, 1))
    try:
        return all_gather(own, group=group), gather(own, dst=2, group=group)
    finally:
        dist.destroy_process_group(group)


def test_subgroup(ranks):
    whole = rows(50_000)
    assert_same(ranks.run(gather_in_subgroup), [None, (whole, None), (whole, whole)])


def gather_in_inference_mode(backend):
    with torch.inference_mode(), algorithms_of(backend):
        own = own_rows(rows(5000), (4999, 0, 1))
        return all_gather(own), gather(own, dst=2)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_inference_mode(ranks, backend):
    assert_same(ranks.run(gather_in_inference_mode, backend)[2], (rows(5000), rows(5000)))


def calls_of_gather(leaves, count, backend):
    data = [rows(count if dist.get_rank() else 0) for _ in range(leaves)]
    with algorithms_of(backend), recorded_calls() as calls:
        all_gather(data)
    return calls


@pytest.mark.parametrize(
    ("leaves", "count", "collectives"),
    [(2, 8, 1), (1, 5000, 2), (32, 100, 2), (500, 100, 3)],
    ids=["rides in the header", "one leaf", "many leaves", "long schema"],
)
def test_number_of_collectives(ranks, leaves, count, collectives):
    assert [len(calls) for calls in ranks.run(calls_of_gather, leaves, count, "nccl")] == [
        collectives
    ] * 3


def test_gloo_sends_many_small_leaves_as_one_message_to_each_peer(ranks):
    header = ["all_to_all_single"]
    sends = [*header, "isend", "isend"]
    assert ranks.run(calls_of_gather, 32, 100, "gloo") == [header * 2] * 3
    assert ranks.run(calls_of_gather, 32, 5000, "gloo") == [header, sends, sends]


def gather_a_tensordict():
    from tensordict import TensorDict

    rows = dist.get_rank()
    every = all_gather(
        TensorDict({"x": torch.ones(rows, 2), "inner": {"y": torch.ones(rows)}}, [rows])
    )
    return every["x"].shape, every["inner"]["y"].shape


def test_a_tensordict_is_a_mapping(ranks):
    pytest.importorskip("tensordict")
    assert ranks.run(gather_a_tensordict) == [((3, 2), (3,))] * 3
