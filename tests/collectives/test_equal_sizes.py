import collections
import contextlib
import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather import Rows, all_gather, compat
from tests.checks import algorithms_of, assert_close, assert_same, error_of, recorded_calls

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Sample:
    score: torch.Tensor


def mixed_data(rank):
    torch.manual_seed(rank)
    data = {
        "strided": torch.randn(4, 3).T,
        "nested": [Pair(torch.randn(2, 1).bfloat16(), Sample(torch.randn(1, 5) > 0)), None],
        "conjugate": torch.randn(2, 2, dtype=torch.complex64).conj(),
        "no rows": torch.empty(0, 0, dtype=torch.int16),
        "loss": torch.tensor(rank / 2),
        "array": np.arange(6, dtype=">i2").reshape(2, 3)[::-1] + rank,
        "record array": np.rec.array([[(rank, 0.5)]], "i4,f4"),
        "0-dim array": np.array(rank),
        "numbers": (rank, rank / 3, rank > 1),
    }
    return dict(reversed(data.items())) if rank else data


def gather_both_ways(backend):
    data = mixed_data(dist.get_rank())
    for options in ({}, {"dim": -1}, {"concat": False}, {"chunk_bytes": 60}):
        with algorithms_of(backend):
            assert_same(all_gather(data, equal_sizes=True, **options), all_gather(data, **options))
    with algorithms_of(backend), recorded_calls() as calls:
        all_gather(data, equal_sizes=True)
    return calls


def test_it_gives_what_the_checked_gather_gives_with_no_header(ranks):
    assert ranks.run(gather_both_ways, "gloo") == [["all_to_all_single"]] * 3
    assert [len(calls) for calls in ranks.run(gather_both_ways, "nccl")] == [1] * 3


def test_no_process_group():
    data = mixed_data(0)
    for options in ({}, {"dim": 1}, {"concat": False}):
        assert_same(all_gather(data, equal_sizes=True, **options), all_gather(data, **options))
    assert all_gather({}, equal_sizes=True) == {}


class Scores(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, x, labels):
        data = {
            "pair": (x.sin(), [x[:, :1].float(), None]),
            "labels": labels,
            "fixed": x.detach(),
        }
        every = all_gather(data, **self.options)
        assert not every["fixed"].requires_grad
        left, (right, _) = every["pair"]
        return (torch.einsum("nc,mc->nm", x, left) * every["labels"] * right.T).cos().sum()


def value_and_gradient(module, count):
    torch.manual_seed(dist.get_rank())
    x = torch.randn(count, 4, dtype=torch.float64, requires_grad=True)
    value = module(x, torch.arange(count) + dist.get_rank())
    return value.detach(), *torch.autograd.grad(value, x)


def compare_compiled():
    torch.compiler.reset()
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    whole = torch.compile(Scores(equal_sizes=True), fullgraph=True, backend="aot_eager")
    for count in (2, 3):  # the second size makes the graph dynamic
        expected = value_and_gradient(Scores(), count)
        with algorithms_of("nccl") if count == 2 else contextlib.nullcontext():
            assert_close(value_and_gradient(Scores(equal_sizes=True), count), expected, 1e-6)
            assert_close(value_and_gradient(whole, count), expected, 1e-6)
    uneven = 2 * dist.get_rank()
    broken = torch.compile(Scores(), backend=keep)
    assert_close(value_and_gradient(broken, uneven), value_and_gradient(Scores(), uneven))
    return len(graphs)


def test_it_compiles_whole_and_the_default_with_a_graph_break(ranks):
    assert ranks.run(compare_compiled) == [2] * 3


def compile_for_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None

    @torch.compile(fullgraph=True, backend="aot_eager")
    def gathered(x):
        return all_gather(x, dim=1, group=group, equal_sizes=True)

    x = torch.full((1, 1), float(dist.get_rank()), requires_grad=True)
    result = gathered(x)
    result.square().sum().backward()
    dist.destroy_process_group(group)
    return result.tolist(), x.grad.item()


def test_subgroup(ranks):
    assert ranks.run(compile_for_a_subgroup) == [None, ([[1, 2]], 4), ([[1, 2]], 8)]


def use_a_result_on_one_rank():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        logged, used = all_gather(x, equal_sizes=True), all_gather(x + 10, equal_sizes=True)
        return (used + logged if compat.is_main() else used) * compat.get_world_size()

    return step(torch.tensor([dist.get_rank()])).tolist()


def test_a_compiled_rank_joins_a_gather_whose_result_it_does_not_use(ranks):
    assert ranks.run(use_a_result_on_one_rank) == [[30, 36, 42], [30, 33, 36], [30, 33, 36]]


def gather_a_number_compiled():
    rank = dist.get_rank()
    step = torch.compile(
        lambda x: x * all_gather(rank, equal_sizes=True), fullgraph=True, backend="aot_eager"
    )
    with recorded_calls() as calls:
        return step(torch.tensor(2)).tolist(), len(calls)


def test_compiling_a_gather_of_constants_sends_nothing(ranks):
    assert ranks.run(gather_a_number_compiled) == [([0, 2, 4], 1)] * 3


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older compilers cannot build these classes")
def test_classes_compile():
    def step(x, **options):
        data = collections.OrderedDict(pair=Pair(Sample(x), 7))
        return all_gather(data, concat=False, **options)

    compiled = torch.compile(step, fullgraph=True, backend="eager")
    assert_same(compiled(torch.ones(2), equal_sizes=True), step(torch.ones(2)))


def test_half_precision_under_another_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(all_gather(torch.ones(2).half(), equal_sizes=True), torch.ones(2).half())


def test_the_operators_pass_torchs_own_checks():
    tensors = [torch.randn(3, 2).T.requires_grad_(), torch.arange(3)]
    torch.library.opcheck(torch.ops.lightning_gather.gather_stacks, (tensors, "", 1, 0))
    torch.library.opcheck(torch.ops.lightning_gather.sum_stacks, ([torch.randn(1, 3)], "", 0))


def test_a_graph_compiled_for_another_world_says_so():
    error = error_of(torch.ops.lightning_gather.gather_stacks, [torch.ones(1)], "", 2, 0)
    assert "compiled for 2 ranks but runs on 1" in str(error)


@pytest.mark.parametrize(
    ("data", "options", "kind", "words"),
    [
        ({"names": ["a"]}, {}, TypeError, r'data\["names"\] is a list'),
        (Rows([torch.ones(1)]), {}, TypeError, "data is a Rows"),
        (torch.ones(2), {"dim": 1}, ValueError, "dim=1 is out of range"),
        (torch.ones(2), {"chunk_bytes": -1}, ValueError, "chunk_bytes must be"),
        (torch.ones(2), {"group": -100}, ValueError, "group must be"),
        (torch.ones(2).to_sparse(), {}, ValueError, "sparse"),
        (torch.ones(2, device="meta"), {}, ValueError, "meta device"),
        ({"a": {"b": 1}, 'a"]["b': 2}, {}, ValueError, "both print as"),
    ],
)
def test_refusals(data, options, kind, words):
    with pytest.raises(kind, match=words):
        all_gather(data, equal_sizes=True, **options)
