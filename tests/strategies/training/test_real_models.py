"""Augmentation, dropout and means over tokens, with no change to the module."""

import functools
import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, get_worker_info

from lightning_gather import all_gather
from lightning_gather.losses import clip_loss
from tests.checks import assert_close
from tests.strategies.training.models import SAMPLES, fit, strategy
from tests.trainers import make_trainer


class Net(L.LightningModule):
    def __init__(self, make_net, loss=lambda module, x: module.net(x).sin().mean()):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss = make_net().double(), loss

    def training_step(self, batch):
        return self.loss(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def state_after(make_module, dataset, size=12, **options):
    """On these ranks, or on one device under Lightning's own strategy."""
    module, world = make_module(), dist.get_world_size() if dist.is_initialized() else 1
    loader = options.pop("kind", DataLoader)(dataset, size // world, **options.pop("loading", {}))
    make_trainer(**{"max_epochs": 2} | options).fit(module, loader)
    assert not any("_joins_ranks" in vars(x) or "forward" in vars(x) for x in module.net.modules())
    return dict(module.state_dict())


def assert_as_one_device(ranks, *args, **options):
    expected = state_after(*args, **options)
    for state in ranks.run(state_after, *args, **options):
        assert_close(state, expected)


class Augmented:
    def __len__(self):
        return 25

    def __getitem__(self, index):
        info = get_worker_info()
        assert info is None or type(info.dataset) in (Subset, Augmented)
        return SAMPLES[index] + torch.randn(4) + np.random.rand() + random.random()


class Batched(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class OwnIterator(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def linear():
    return Net(lambda: nn.Linear(4, 3))


def test_a_samples_augmentation_is_the_same_on_any_ranks_and_workers(ranks):
    nested = Subset(Subset(Augmented(), range(25)), range(25))
    (expected,) = ranks.run(state_after, linear, nested, loading={"shuffle": True}, world=1)
    for dataset, workers in (nested, 0), (Subset(Batched(), range(25)), 1):
        loading = {"shuffle": True, "num_workers": workers, "persistent_workers": bool(workers)}
        assert_close(ranks.run(state_after, linear, dataset, loading=loading)[0], expected)
        states = ranks.run(state_after, linear, Augmented(), loading=loading, kind=OwnIterator)
        assert_close(states[0], expected)


def fit_twice():
    model, loader = Drawing(), DataLoader(Augmented(), 4)
    fit(model, loader)
    fit(model, loader)
    return model.own


def test_a_second_fit_draws_other_numbers(ranks):
    assert len(set(ranks.run(fit_twice)[0])) == 2 * 6


class Drawing(Net):
    def __init__(self, is_manual=False):
        super().__init__(lambda: nn.Linear(4, 3))
        self.automatic_optimization, self.own, self.shared = not is_manual, [], []
        random.seed(0)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.own.append(torch.rand(()).item())
        return batch

    def training_step(self, batch):
        self.own.append(torch.rand(()).item())
        self.shared.append(random.random())
        loss = self.net(batch).mean()
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        return self.optimizers().step()

    def on_before_optimizer_step(self, optimizer):
        self.shared.append(torch.rand(()).item())

    def predict_step(self, batch):
        return torch.rand(len(batch))


def draw(is_manual, **options):
    fit(model := Drawing(is_manual), DataLoader(Augmented(), 4), using=strategy(**options))
    return model.own, model.shared


@pytest.mark.parametrize("is_manual", [False, True])
def test_steps_draw_apart_and_optimizers_alike(ranks, is_manual):
    own, shared = zip(*ranks.run(draw, is_manual), strict=True)
    assert len({number for numbers in own for number in numbers}) == 3 * 6
    assert shared[0] == shared[1] == shared[2]
    assert len(set(shared[0])) == 6
    assert len({numbers[0] for numbers, _ in ranks.run(draw, is_manual, seed_draws=False)}) == 1


def predict_thrice():
    model, trainer, results = Drawing(), make_trainer(), []
    for seed in 1, None, 1:
        if seed:
            torch.manual_seed(seed + dist.get_rank())
        results.append(all_gather(torch.cat(trainer.predict(model, DataLoader(range(6), 2)))))
    assert torch.equal(results[0], results[2])
    assert len(torch.cat(results[:2]).unique()) == 12


def test_predictions_differ_unless_the_user_seeds(ranks):
    ranks.run(predict_thrice)


def over_tokens(module, x):
    logits, labels = module.net(x).view(-1, 3), (x.flatten() * 3).long().clamp(-1, 2)
    weights = torch.tensor([1.0, 3.0, 9.0], dtype=torch.float64)
    return (
        F.cross_entropy(logits, labels, ignore_index=-1)
        + 0.5 * F.cross_entropy(logits, labels.abs(), weights)
        + F.cross_entropy(logits, labels, ignore_index=-1, label_smoothing=0.2)
        - logits[labels > 0].sin().mean() / 3
        + F.mse_loss(logits[labels < 1], logits[labels < 1].detach() * 2)
        + F.kl_div(logits[labels > 0], logits[labels > 0].detach().exp(), reduction="batchmean")
        + logits.view(len(x), -1).mean(0).mean()
        + clip_loss(*module.net(x).chunk(2, dim=1), 5.0)
    )


def test_each_mean_is_weighted_by_its_own_count(ranks):
    options = {"accumulate_grad_batches": 2}
    assert_as_one_device(
        ranks, lambda: Net(lambda: nn.Linear(4, 12), over_tokens), SAMPLES[:28], **options
    )


def token_loss(logits, x):
    """Each row has another number of tokens."""
    labels = torch.where(x > 0, 1, -100)
    labels[..., 0] = 2
    return F.cross_entropy(logits.reshape(-1, 3), labels.flatten())


def by_head(net, x):
    logits = net(x)
    return [token_loss(logits * (head + 1), x) for head in range(4)]


def by_view(net, x):
    return [token_loss(net(x * (view + 1)), x) for view in range(4)]


def by_codebook(net, x):
    logits = torch.stack([net(x), net(-x), net(x.sin()), net(x.cos())], dim=1)
    return [token_loss(logits[:, at], x) for at in range(4)]


def by_row(net, x):
    logits = net(x).view(len(x), 4, 3)
    return [token_loss(logits[at].tanh(), x[at]) for at in range(len(x))]


def by_unbound_row(net, x):
    return [token_loss(*pair) for pair in zip(net(x), x, strict=True)]


def by_forward_pass(net, x):
    return [
        F.cross_entropy(net(row).view(4, 3)[row >= row[0]], (row > 0)[row >= row[0]].long())
        for row in x
    ]


def averaged(make_terms, is_stacked):
    def loss(module, x):
        terms = make_terms(module.net, x)
        return torch.stack(terms).mean() if is_stacked else sum(terms) / len(terms)

    return Net(lambda: nn.Linear(4, 12), loss)


@pytest.mark.parametrize(
    "make_terms", [by_head, by_view, by_codebook, by_row, by_unbound_row, by_forward_pass]
)
def test_as_many_terms_as_rows_may_be_of_the_batch_or_of_its_samples(ranks, make_terms):
    for is_stacked, size in (False, 6), (False, 12), (True, 12):
        make_module = functools.partial(averaged, make_terms, is_stacked)
        assert_as_one_device(ranks, make_module, SAMPLES[:24], size, max_epochs=1)
