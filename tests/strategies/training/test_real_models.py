"""Augmentation, dropout and means over tokens, with no change to the module."""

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
