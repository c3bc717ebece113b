"""Each common fault is caught and named, and its mended form passes."""

import functools

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_gather import all_gather, global_mean, local_slice
from lightning_gather.testing import assert_same_on_ranks
from lightning_gather.testing._comparison import first_mismatch

ROWS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


class PastedGatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return tuple(parts)

    @staticmethod
    def backward(ctx, *gradients):
        return gradients[dist.get_rank()]


def spread(y, join):
    return join(y).std()


def contrastive(y, offset):
    queries, keys = y.chunk(2, dim=1)
    logits = queries @ all_gather(keys).T
    return F.cross_entropy(logits, (torch.arange(len(y)) + offset(len(y))) % logits.shape[1])


def over_tokens(y, x, mean):
    return mean(y[x > -0.5].square())


def mended(y, x):
    loss = spread(y, all_gather) + contrastive(y, lambda rows: local_slice(rows).start)
    return loss + over_tokens(y, x, global_mean)


class Model(L.LightningModule):
    def __init__(self, loss=lambda y, x: y.square().mean(), layers=(), sync_dist=True):
        super().__init__()
        self.loss, self.sync_dist = loss, sync_dist
        self.net = nn.Sequential(nn.Linear(4, 4), *(make() for make in layers), nn.Linear(4, 4))

    def training_step(self, x):
        loss = self.loss(self.net(x), x)
        self.log("train_loss", loss)  # a step's value, which may differ by rank
        return loss

    def validation_step(self, x):
        self.log("size", self.net(x).abs().mean(), sync_dist=self.sync_dist)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


BATCH_NORM, DROPOUT = functools.partial(nn.BatchNorm1d, 4), functools.partial(nn.Dropout, 0.5)


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.randn(4)


class CountsItsRows(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))

    def on_train_batch_start(self, x, batch_idx):
        self.seen += len(x)


class ScalesItsRate(Model):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1 * self.trainer.world_size)


FAULTS = {
    "a pasted GatherLayer": (
        lambda: Model(lambda y, x: spread(y, lambda y: torch.cat(PastedGatherLayer.apply(y)))),
        6,
        "In step 0, the gradient of 'net.0.weight' on 3 ranks is 1/3 of one process's gradient.\n"
        "Likely cause: a gather whose backward pass drops",
    ),
    "an offset of rank * n": (
        lambda: Model(lambda y, x: contrastive(y, lambda rows: dist.get_rank() * rows)),
        7,
        r"In step 0, .* by [\d.]+%.\nCause: .* local_slice",
    ),
    "a local token mean": (
        lambda: Model(lambda y, x: over_tokens(y, x, lambda rows: rows.sum() / len(rows))),
        6,
        "Likely cause: .* Use global_mean for a mean over tokens",
    ),
    "a local buffer": (
        CountsItsRows,
        6,
        r"After step 0, the buffer 'seen' on rank 0 is 2, where one process has 6 \(1/3 of that\)",
    ),
    "a scaled rate": (ScalesItsRate, 6, "After step 0, the parameter .*\n.* the optimizer"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    make_module, batch_size, message = FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        assert_same_on_ranks(make_module, ROWS, batch_size=batch_size)


def test_the_mended_forms_pass():
    assert_same_on_ranks(lambda: Model(mended, [BATCH_NORM], False), Augmented(), batch_size=8)


def test_a_module_of_pytorch_lightning():
    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4))

        def training_step(self, x):
            return self.net(x).sin().mean()

        configure_optimizers = Model.configure_optimizers

    assert_same_on_ranks(Regression, ROWS, batch_size=7)


@pytest.mark.parametrize(
    ("make_module", "dataset", "message"),
    [
        (
            lambda: Model(layers=[DROPOUT, BATCH_NORM]),
            ROWS,
            r"Cause: BatchNorm \(in net.2\).* runs agree.\n.* with dropout off \(in net.1\)",
        ),
        (
            lambda: Model(sync_dist=False),
            ROWS,
            r"After the fit, the logged value 'size' on rank 0 is [\d.]+, where one process has "
            r".*\nLikely cause: it is logged without sync",
        ),
        (Model, Augmented(), "Likely cause: random numbers"),
    ],
)
def test_a_fault_under_stock_ddp_is_named(make_module, dataset, message):
    with pytest.raises(AssertionError, match=message):
        assert_same_on_ranks(make_module, dataset, batch_size=6, ranks=2, make_strategy=DDPStrategy)


def test_a_local_mean_on_uneven_batches_needs_our_strategy():
    dropping = functools.partial(Model, layers=[DROPOUT])
    with pytest.warns(UserWarning, match="compared with dropout off"):
        assert_same_on_ranks(dropping, ROWS[:11], batch_size=5, ranks=2, accumulate_grad_batches=2)
    with pytest.raises(AssertionError, match="GatherDDPStrategy or global_mean"):
        assert_same_on_ranks(Model, ROWS[:10], batch_size=5, ranks=2, make_strategy=DDPStrategy)


def test_stock_ddp_gets_no_batch_that_leaves_a_rank_empty():
    assert_same_on_ranks(Model, ROWS[:5], batch_size=4, ranks=2, make_strategy=DDPStrategy)


@pytest.mark.parametrize(
    ("arguments", "options", "text"),
    [
        ((Model(), ROWS), {}, "make_module must make a new one"),
        ((Model, DataLoader(ROWS)), {}, "Pass a loader's dataset"),
        ((Model, ROWS), {"devices": 2}, "sets devices itself"),
        ((Model, ROWS), {"make_strategy": DDPStrategy()}, "make_strategy must make a new one"),
        ((Model, []), {}, "dataset is empty"),
        ((Model, ROWS), {"limit_train_batches": 0}, "no optimizer step"),
        ((lambda: Model(lambda y, x: y.sum() * torch.nan), ROWS), {}, "finite gradients"),
        ((Model, ROWS[:2]), {"make_strategy": DDPStrategy}, "a sample on every rank"),
    ],
)
def test_bad_arguments_are_named(arguments, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        assert_same_on_ranks(*arguments, batch_size=4, **options)


@pytest.mark.parametrize(
    ("actual", "expected", "how"),
    [
        ([1.0, 2.0], [1.0, 2.000001], None),
        ([1.0, torch.nan], [1.0, torch.nan], None),
        ([3.0, 6.0], [1.0, 2.0], "is 3 times one process's"),
        ([0.0, 0.0], [1.0, 2.0], "is 0 times one process's"),
        ([1.0, 0.0], [0.0, 1.0], "differs from one process's by 141%"),
        ([1.0, 1.0], [0.0, 0.0], "is not zero, as one process's is"),
        ([1.0, torch.nan], [1.0, 2.0], "has NaN or infinity in other places than one process's"),
        ([1.0], [1.0, 2.0], "has shape (1,), not (2,)"),
        ([10**6, 1], [10**6, 2], "differs from one process's by 0.0001%"),
    ],
)
def test_the_words_for_a_difference(actual, expected, how):
    mismatch = first_mismatch({"x": torch.tensor(actual)}, {"x": torch.tensor(expected)})
    assert (mismatch and mismatch.how) == how
