import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherLayer, GatherMismatchError, Rows, all_gather, gather
from tests.checks import algorithms_of, assert_close, error_of, own_rows, the_same_error

GATHERS = {
    "all_gather": all_gather,
    "GatherLayer": lambda x: torch.cat(GatherLayer.apply(x)),
    "dim 1": lambda x: all_gather(x.T, dim=1).T,
    "nested": lambda x: torch.cat(all_gather({"n": ["a"], "x": (x[:, :1], x[:, 1:])})["x"], 1),
    "chunks": lambda x: all_gather(x, chunk_bytes=300),
    "chunks of two leaves": lambda x: (
        sum(all_gather([x.T / 4, x.T * 0.75], dim=1, chunk_bytes=300)).T
    ),
    "Rows": lambda x: torch.cat(all_gather(Rows(x.split(2)))),
    "complex": lambda x: all_gather(torch.complex(x, 2 * x).conj()).imag / -2,
}


def objective(whole, rank):
    """Differs by rank, and its gradient comes out of einsum strided."""
    weights = torch.arange(8.0, dtype=whole.dtype).view(2, 4) + rank
    return torch.einsum("nc,mc->nm", weights, whole).sin().sum()


def own_gradient(whole, split, name, backend):
    own = own_rows(whole, split).clone().requires_grad_()
    with algorithms_of(backend):
        objective(GATHERS[name](own), dist.get_rank()).backward()
    return own.grad


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("split", [(6, 4, 1), (8, 0, 3), (4, 4, 4)], ids=str)
@pytest.mark.parametrize("name", GATHERS)
def test_backward_sums_over_ranks(ranks, name, split, backend):
    whole = torch.randn(sum(split), 4, dtype=torch.float64, requires_grad=True)
    sum(objective(whole, rank) for rank in range(3)).backward()
    gradients = ranks.run(own_gradient, whole.detach(), split, name, backend)
    assert_close(torch.cat(gradients), whole.grad)


def third_derivative(loss, x):
    """Through two gradient penalties."""
    for _ in range(3):
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        loss = gradient.square().sum()
    return gradient.detach()


def own_third_derivative(whole, split, options):
    own = own_rows(whole, split).clone().requires_grad_()
    shared = all_gather(own, **options).sum(0).sin().sum()
    return third_derivative(shared / 3 + own.pow(3).sum(), own)


@pytest.mark.parametrize(
    ("split", "options"), [((4, 0, 2), {}), ((2, 2, 2), {"equal_sizes": True})], ids=str
)
def test_higher_derivatives(ranks, split, options):
    whole = torch.randn(6, 2, dtype=torch.float64, requires_grad=True)
    expected = third_derivative(whole.sum(0).sin().sum() + whole.pow(3).sum(), whole)
    assert_close(torch.cat(ranks.run(own_third_derivative, whole.data, split, options)), expected)


def gradient_of_odd_layouts():
    """The gradient is sparse on rank 0, and on rank 1 zeros that take no memory."""
    own, rank = torch.ones(1, 1, requires_grad=True), dist.get_rank()
    every = all_gather(own)
    picked = torch.nn.functional.embedding(torch.tensor([rank]), every, sparse=rank == 0)
    (every.sgn() if rank == 1 else picked.square()).sum().backward()
    return own.grad.item()


def test_gradients_of_any_layout(ranks):
    assert ranks.run(gradient_of_odd_layouts) == [2, 0, 2]


def gradient_beside_blanks():
    own = [torch.ones(2, 4, requires_grad=True), torch.empty(0, 4), None][dist.get_rank()]
    (all_gather(own).sum() * (dist.get_rank() + 1)).backward()
    return None if own is None else own.grad


def test_a_rank_with_no_gradient_of_its_own_joins_the_backward_pass(ranks):
    first, *others = ranks.run(gradient_beside_blanks)
    assert_close(first, torch.full((2, 4), 6.0))
    assert others == [None, None]


def gradient_of_one_entry():
    own = torch.ones(2, requires_grad=dist.get_rank() == 0)
    GatherLayer.apply(own)[dist.get_rank()].sum().backward()
    return own.grad


def test_every_entry_of_gather_layer_is_in_the_graph(ranks):
    assert_close(ranks.run(gradient_of_one_entry)[0], torch.ones(2))


def half_precision_gradient():
    own = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    (all_gather(own) * (256, 1, 1)[dist.get_rank()]).sum().backward()
    return own.grad.item()


def test_half_precision_gradients_are_summed_in_float32(ranks):
    assert ranks.run(half_precision_gradient) == [258] * 3  # in bfloat16, 256 + 1 is 256


def backward_in_another_order():
    results = [all_gather(torch.ones(2, requires_grad=True)) for _ in range(2)]
    return error_of(results[dist.get_rank() % 2].sum().backward)


def test_backward_passes_of_different_gathers_are_not_mixed(ranks):
    errors = ranks.run(backward_in_another_order)
    assert "all_gather.backward" in the_same_error(errors, GatherMismatchError)


def gather_with_gradients_off_on_one_rank():
    with torch.set_grad_enabled(dist.get_rank() != 1):
        return error_of(all_gather, torch.ones(1, requires_grad=True))


def test_grad_modes_must_agree(ranks):
    message = the_same_error(ranks.run(gather_with_gradients_off_on_one_rank), GatherMismatchError)
    assert "gradients are enabled on ranks 0, 2 but disabled on rank 1" in message


def test_no_process_group():
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: all_gather({"x": x, "s": x.sum()})["s"], x)
    assert torch.autograd.gradcheck(lambda x: GatherLayer.apply(x)[0].mul_(2), x)
    assert torch.autograd.gradgradcheck(lambda x: all_gather([x, x.sum(), "a"])[1].sin(), x)
    z = torch.randn(2, dtype=torch.complex128, requires_grad=True)
    both = all_gather([z, z])
    assert_close(
        torch.autograd.grad(torch.cat([both[0], both[1].conj()]), z, z.repeat(2))[0], z + z.conj()
    )
    assert not gather(x).requires_grad
    with torch.no_grad():
        assert not all_gather(x).requires_grad


def differentiate_many_rows():
    rank = dist.get_rank()
    dtypes = [torch.float32, torch.float64] * [300, 0, 10][rank]
    own = [torch.ones(at % 3, 2, dtype=dtype).requires_grad_() for at, dtype in enumerate(dtypes)]
    seed = torch.ones((), requires_grad=True)
    every, seeds = all_gather([Rows(own), seed])
    loss = sum(at * item.square().sum() for at, item in enumerate(every[:500])) + seeds.sum()
    gradients = torch.autograd.grad(loss, [*own, seed])
    for at, gradient in enumerate(gradients[:-1], 600 * (rank > 0)):
        assert (gradient == 3 * 2 * at * (at < 500)).all()
    # The engine's cost for each gradient grows with the outputs of the node that it reaches.
    return max(item.output_nr for item in every), gradients[-1].item()


def test_backward_through_many_rows_passes_only_small_nodes(ranks):
    assert ranks.run(differentiate_many_rows) == [(255, 3)] * 3
