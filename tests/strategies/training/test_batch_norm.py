"""BatchNorm layers see the rows of all ranks, with no change to the module."""

import copy
import io

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gather import GatherMismatchError
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.losses import chunked_forward, clip_loss
from tests.checks import assert_close, error_of, recorded_calls, the_same_error
from tests.strategies.training.models import SAMPLES, cut, fit, own_stream, strategy
from tests.strategies.training.test_real_models import Net, assert_as_one_device, state_after
from tests.trainers import notices


class Activated(nn.BatchNorm2d):
    """As timm's, it has its own forward around the functional call."""

    def forward(self, x):
        self.num_batches_tracked += 1
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, True
        ).tanh()


def normalised():
    return nn.Sequential(
        nn.BatchNorm1d(4, momentum=None),
        nn.Linear(4, 8),
        nn.BatchNorm1d(8, affine=False),
        nn.Unflatten(1, (2, 2, 2)),
        Activated(2),
        nn.Flatten(),
        nn.Linear(8, 6),
        nn.BatchNorm1d(6).eval(),
    )


def contrastive(module, x):
    module.net[-1].eval()
    return clip_loss(*module.net(x + 1000).chunk(2, dim=1), 5.0) + module.net(x).sin().mean()


def recomputed(module, x):
    return checkpoint(module.net, x, use_reentrant=False).sin().mean()


def penalised(module, x):
    output = module.net(x := x.requires_grad_())
    (gradient,) = torch.autograd.grad(output[:, 0].sin().sum(), x, create_graph=True)
    return gradient.square().mean() + output.mean()


def copying(module, x):
    copy.deepcopy(module.trainer.callbacks)
    torch.save(module, io.BytesIO())
    return module.net(x).sin().mean() + 0 * copy.deepcopy(module).net.eval()(x).mean().detach()


@pytest.mark.parametrize("loss", [contrastive, recomputed, penalised, copying])
def test_batch_norm_sees_the_joined_batch(ranks, loss):
    options = {"callbacks": [GatherOutputs("train", keys="loss")]} if loss is copying else {}
    rows = 15 if loss is contrastive else 14
    assert_as_one_device(ranks, lambda: Net(normalised, loss), SAMPLES[:rows], **options)


def traceable():
    return nn.Sequential(nn.BatchNorm1d(4), *normalised()[1:-1])


def compiled(module, x):
    return torch.compile(module.net, backend="aot_eager", fullgraph=True)(x).sin().mean()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="not tried with an older compiler")
def test_a_compiled_model_keeps_its_graph(ranks):
    for state in ranks.run(state_after, lambda: Net(traceable, compiled), SAMPLES[:14], world=2):
        assert_close(state, state_after(lambda: Net(traceable), SAMPLES[:14]))


def test_ranks_of_one_row_and_the_pass_of_weight_averaging(ranks):
    def options():
        return {"callbacks": [StochasticWeightAveraging(0.1, 1, device="cpu")], "size": 3}

    def make():
        return Net(lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))

    expected = state_after(make, SAMPLES[:8], **options())
    for state in ranks.run(state_after, make, SAMPLES[:8], sync_batchnorm=True, **options()):
        assert_close(state, expected)


def in_chunks():
    def loss(module, x):
        return clip_loss(*chunked_forward(module.net, x, chunk_size=2).chunk(2, dim=1), 5.0)

    fit(module := Net(normalised, loss), own_stream([4, 3, 0], 4, lambda ids: OwnRows(ids)))
    return dict(module.state_dict())


class OwnRows(torch.utils.data.IterableDataset):
    def __init__(self, ids):
        self.ids = ids

    def __iter__(self):
        return iter(SAMPLES[self.ids])


def test_the_ranks_kth_chunks_are_normalised_together(ranks):
    def loss(module, x):
        output = torch.cat([module.net(x[[0, 1, 4, 5]]), module.net(x[[2, 3, 6]])])
        return clip_loss(*output.chunk(2, dim=1), 5.0)

    expected = state_after(lambda: Net(normalised, loss), SAMPLES[:7], max_epochs=1)
    assert_close(ranks.run(in_chunks)[0], expected)


def skip_beside_batch_norm():
    """Rank 1 returns None before the layers in step 0, between them in 1, and before them in 2."""

    def loss(module, x):
        step, skips = module.global_step, module.global_rank == 1
        if skips and step != 1:
            return None
        hidden = module.net[:3](x)
        return None if skips else module.net[3:](hidden).sin().mean()

    fit(module := Net(normalised, loss), DataLoader(SAMPLES[:18], 2))
    expected = Net(normalised)
    optimizer = expected.configure_optimizers()
    for step, ids in enumerate(cut(range(18), 6)):
        x, kept = SAMPLES[ids], [0, 1, 4, 5]
        hidden = expected.net[:3](x)[kept] if step == 1 else expected.net[:3](x[kept])
        optimizer.zero_grad()
        expected.net[3:](hidden).sin().mean().backward()
        optimizer.step()
    assert_close(module.state_dict(), expected.state_dict())


def test_a_step_may_return_none_beside_joined_layers(ranks):
    ranks.run(skip_beside_batch_norm)


class Sampling(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.is_global_zero:
            module.net(batch)
            chunked_forward(module.net, batch, chunk_size=2)


def use_layers_in_other_ways():
    def branch(module, x):
        return module.net[: 1 + 2 * module.global_rank](x).mean() if module.global_rank else x.sum()

    def shuffle(module, x):
        return module.net(module.all_gather(x)[0]).mean()

    def gather_afterwards(module, x):
        output = checkpoint(module.net, x, use_reentrant=False)
        return (output @ module.all_gather(output.detach())[0].T).mean()

    loader, counts = DataLoader(SAMPLES[:12], 2), []
    fit(Net(normalised, gather_afterwards), loader)
    with notices() as told:
        fit(Net(normalised), loader, callbacks=[Sampling()])
    assert sum("sync_batchnorm=False" in each for each in told) == (dist.get_rank() == 0)
    fit(Net(normalised, shuffle), loader, using=strategy(sync_batchnorm=False))
    for joins in False, True:
        with recorded_calls() as calls:
            fit(Net(normalised), loader, using=strategy(sync_batchnorm=joins), max_steps=1)
        counts.append(len(calls))
    assert counts[1] - counts[0] <= 4 * 3 * (dist.get_world_size() - 1)
    return [error_of(fit, Net(normalised, loss), loader) for loss in (branch, shuffle)]


def test_layers_that_cannot_be_joined_get_an_error_with_the_cure(ranks):
    for errors in zip(*ranks.run(use_layers_in_other_ways, world=2), strict=True):
        assert "sync_batchnorm=False" in the_same_error(errors, GatherMismatchError)


def run_layers_that_no_rank_can_join():
    def by_sample(module, x):
        return sum(module.net(row + SAMPLES[:6]).sin().mean() for row in x) / len(x)

    def transformed(module, x):
        return torch.func.grad(lambda x: module.net(x).sum())(x).mean()

    loader, layer = DataLoader(SAMPLES[:6], 3), lambda: nn.BatchNorm1d(4, track_running_stats=False)
    return [str(error_of(fit, Net(layer, x), loader)) for x in (by_sample, transformed)]


def test_layers_that_run_for_each_sample_or_under_torch_func(ranks):
    for by_sample, transformed in ranks.run(run_layers_that_no_rank_can_join, world=2):
        assert "once for each sample" in by_sample
        assert "sync_batchnorm=False" in transformed
