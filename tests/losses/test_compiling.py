"""The losses inside ``torch.compile(fullgraph=True)``."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gather import losses
from lightning_gather._comm import StepState, use_step
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import (
    assert_close,
    assert_same,
    error_of,
    own_rows,
    recorded_calls,
    the_same_error,
)
from tests.losses.cases import (
    LOSSES,
    own_part,
    random_case,
    random_distillation,
    random_recipe,
    value_and_gradients,
)
from tests.losses.test_modules import Towers
from tests.ranks import GROUP_TIMEOUT
from tests.trainers import make_trainer


def whole(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def compare_with_eager(cases):
    """In a weighted step, in which the last rank sometimes stands in.

    To save time, only the largest rank and those with no rows compile.
    """
    for index, case in enumerate(map(own_part, cases)):
        loss, results = getattr(losses, case.loss), []
        stands_in = index % 3 == 0 and dist.get_rank() == 2
        compiles = stands_in or case.split[dist.get_rank()] in (0, max(case.split))
        compiled = whole(loss, "eager" if index % 5 else "aot_eager") if compiles else loss
        for function in (loss, compiled):

            def weighted(function=function, stands_in=stands_in, **arguments):
                with use_step(StepState(is_stand_in=stands_in)) as step:
                    value = function(**arguments)
                step.loss_weight = 0.5 + dist.get_rank()
                return value

            results.append(value_and_gradients(weighted, case.arguments, case.frozen))
        assert_same(*results)


def test_each_loss_gives_the_bits_of_eager(ranks):
    cases = [random_case(loss, seed, [14.0]) for seed, loss in enumerate(LOSSES)]
    cases += [random_recipe(seed, [14.0]) for seed in (1, 7, 10, 15)]
    cases += [random_distillation(0, [14.0]), cases[0].to(torch.float16)]
    options = {name for case in cases for name in case.arguments}
    assert {"ids", "negatives", "guide", "weights", "log_q", "return_stats"} <= options
    ranks.run(compare_with_eager, cases)


def count_graphs():
    def step(a, b, scale):
        ids = torch.arange(len(a)) // 2
        return losses.clip_loss(a, b, scale, ids=ids, label_smoothing=1 / scale)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = whole(step, counter)
    evaluation = torch.compile(losses.nt_xent_loss, fullgraph=True, backend="eager")
    for rows in range(2, 7):
        arguments = *torch.randn(2, rows + dist.get_rank(), 4), float(rows)
        assert_same(compiled(*arguments), step(*arguments))
        with torch.inference_mode():
            evaluation(*arguments[:2], 5.0)
    return counter.frame_count


def test_new_sizes_and_numbers_need_no_new_graph(ranks):
    assert ranks.run(count_graphs) == [2] * 3


def fail_on_rank_1():
    compiled, rows = whole(losses.clip_loss), torch.ones(4, 3)
    error = error_of(compiled, rows, rows[dist.get_rank() == 1 :], 5.0)
    blank = rows if dist.get_rank() else torch.empty(0)
    compiled(blank, blank, torch.tensor(5.0, requires_grad=bool(len(blank)))).backward()
    return error


def test_an_error_reaches_every_rank_and_a_blank_rank_has_a_backward_pass(ranks):
    assert "rank 1: a and b must have one shape" in the_same_error(
        ranks.run(fail_on_rank_1), ValueError
    )


def test_none_is_passed_on():
    """To leave it out would raise on this rank alone, or put the default in its place."""

    def step(a, blank, guide):
        unscaled = losses.info_nce_loss(a, -a, 3.0, normalize=None, guide=guide)
        return unscaled + losses.supcon_loss(blank, None, 3.0)

    a, blank = torch.randn(4, 3), torch.empty(0)
    assert_same(whole(step, "eager")(a, blank, None), step(a, blank, None))
    with pytest.raises(TypeError, match=r"guide\[0\] must be a Tensor"):
        whole(step, "eager")(a, blank, (None, a, a))


def count_exchanges_in_the_backward_pass():
    weight = torch.randn(8, 8, requires_grad=True)

    def step(x):
        return losses.clip_loss((x @ weight).sin() @ weight, (x @ weight.T).cos() @ weight, 3.0)

    with torch._functorch.config.patch(activation_memory_budget=0.2):
        torch.compiler.reset()
        compiled = torch.compile(step, backend="aot_eager_decomp_partition")
        loss = compiled(torch.randn(2 * dist.get_rank(), 8))
    with recorded_calls() as calls:
        loss.backward()
    return len(calls)


def test_a_memory_budget_does_not_run_the_loss_again(ranks):
    """The compiler would do so on all but the empty rank, and the others would wait for it."""
    assert ranks.run(count_exchanges_in_the_backward_pass, world=2) == [0] * 2


def with_repeated_and_unused_losses(a, b):
    """On the empty rank, the last two calls have the very same arguments."""

    def step(a, b):
        losses.nt_xent_loss(a, b, 3.0)
        return losses.clip_loss(a, b, 3.0) + losses.clip_loss(a, -b if len(b) else b, 3.0)

    own = [own_rows(x, (4, 0, 2)).clone().requires_grad_() for x in (a, b)]
    values = step(*own), checkpoint(whole(step), *own, use_reentrant=False)
    assert_close(*[(value, torch.autograd.grad(value, own)) for value in values], 1e-6)


def test_no_call_is_dropped_or_merged(ranks):
    ranks.run(with_repeated_and_unused_losses, *torch.randn(2, 6, 4))


def test_a_call_depends_on_the_one_before_it():
    """Or else inductor may swap them, on some ranks."""
    calls = []

    def keep(module, _):
        calls.extend(x for x in module.graph.nodes if "lightning_gather" in str(x.target))
        return make_boxed_func(module)

    def step(a):
        return losses.nt_xent_loss(a, a, 3.0) + losses.clip_loss(a, -a, 3.0)

    whole(step, aot_autograd(fw_compiler=keep))(torch.ones(2, 2))
    assert calls[0] in ancestors(calls[1])


def test_a_checkpoint_in_the_graph_and_a_second_call_before_the_backward_pass():
    module, a = losses.CLIPLoss(max_logit_scale=20.0), torch.randn(4, 3, requires_grad=True)

    def step(a):
        return checkpoint(module, 2 * a, a.flip(0), use_reentrant=False)

    torch.compiler.reset()
    results = []
    for function in (step, torch.compile(step, backend="aot_eager")):
        module.log_scale.data.fill_(9)
        loss = function(a) + function(a.sin())
        results.append((module.log_scale.item(), torch.autograd.grad(loss, (a, module.log_scale))))
    assert_close(*results, 1e-5)


def ancestors(node):
    return {node}.union(*map(ancestors, node.all_input_nodes))


class Wide(torch.nn.Module):
    """Each weight fills one of DDP's buckets."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(2**14, 16) for _ in "ab")

    def forward(self, x):
        return losses.clip_loss(*[x @ weight for weight in self.weights], 3.0)


def in_a_graph_that_ddp_splits():
    model, x, results = DistributedDataParallel(Wide(), bucket_cap_mb=1), torch.randn(3, 2**14), []
    counter = CompileCounterWithBackend("aot_eager")
    for function in (model, torch.compile(model, backend=counter)):
        model.zero_grad()
        function(x).backward()
        results.append([each.grad.clone() for each in model.parameters()])
    assert_close(*results, 1e-6)
    return counter.frame_count


def test_a_graph_that_ddp_splits(ranks):
    assert ranks.run(in_a_graph_that_ddp_splits, world=2) == [2, 2]


def in_a_subgroup():
    group, rows = dist.new_group([0, 2]), torch.randn(2 + dist.get_rank(), 3)
    if dist.get_rank() != 1:
        module = losses.NTXentLoss(group=group)
        assert_same(whole(module, "eager")(rows, -rows), module(rows, -rows))
        dist.destroy_process_group(group)


def test_a_subgroup(ranks):
    ranks.run(in_a_subgroup)


class Model(L.LightningModule):
    def __init__(self, towers):
        super().__init__()
        self.towers = towers

    def training_step(self, batch):
        return self.towers(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(towers, data, batch_size):
    model = Model(whole(towers) if dist.is_initialized() else towers)
    strategy = GatherDDPStrategy(timeout=GROUP_TIMEOUT)
    make_trainer(strategy, precision="64-true").fit(model, DataLoader(data, batch_size))
    return towers.state_dict()


def test_a_compiled_model_under_the_strategy_trains_as_one_process(ranks):
    towers, data = Towers(losses.SigLIPLoss), torch.randn(11, 2, 4)
    towers.loss.max_logit_scale = 9.0
    results = ranks.run(fit, towers, data, 3)
    assert_close(results, ranks.run(fit, towers, data, 9, world=1, world_backend=None) * 3)


def test_ids_in_a_list_break_the_graph_and_work():
    a, ids = torch.randn(4, 3), ["x", "y", "x", "z"]
    torch.compiler.reset()
    compiled = torch.compile(lambda a: losses.clip_loss(2 * a, a, 5.0, ids=ids), backend="eager")
    assert_same(compiled(a), losses.clip_loss(2 * a, a, 5.0, ids=ids))
