"""Steps that return None, that state their rows, or that cannot be made exact."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loops.optimization.automatic import Closure
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from lightning_gather import GatherMismatchError
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import assert_close, error_of, the_same_error
from tests.strategies.training.models import (
    KINDS,
    Stream,
    Towers,
    cut,
    dense_loss,
    fit,
    join_streams,
    own_stream,
    plain_loop,
    shares,
    strategy,
    weights_of,
)


class Skipping(Towers):
    """Returns None for a batch with a bad id: at once, or after a loss without its rows."""

    def __init__(self, kinds, bad, moment="at once"):
        super().__init__(kinds)
        self.bad, self.moment, self.empty_outputs = set(bad), moment, 0

    def training_step(self, ids, batch_idx):
        if self.bad.isdisjoint(ids.tolist()):
            return self.loss(ids)
        if self.moment != "at once":
            self.loss(ids if self.moment == "too late" else ids[:0])
        return None

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.empty_outputs += outputs == {}


def without(bad, samples=24):
    parts = [part if set(bad).isdisjoint(part) else [] for part in cut(range(samples), 2)]
    return [sum(parts[first : first + 3], []) for first in range(0, len(parts), 3)]  # noqa: RUF017


def skip_steps():
    everyone = [6, 8, 10]
    cases = [
        (["mean"], [0, 14, 16], "at once", 1),
        (["mean"], [0, 2, 4, 20], "at once", 1),
        (["mean"], [2, *everyone], "at once", 2),
        (KINDS, [8, 12, 16], "at once", 1),
        (["mean", "fused"], everyone, "at once", 1),
        (["mean", "fused", "gathered"], [2, 18], "after the loss", 2),
        (["fused"], everyone, "too late", 1),
    ]
    for kinds, bad, moment, accumulate in cases:
        model = Skipping(kinds, bad, moment)
        fit(model, DataLoader(range(24), 2), accumulate_grad_batches=accumulate)
        expected = plain_loop([without(bad)], Towers(kinds), accumulate)
        assert_close(weights_of(model), expected)
        assert model.empty_outputs == sum(each // 2 % 3 == dist.get_rank() for each in bad)

    model = Skipping(["mean"], [2])
    model.unused = torch.nn.Parameter(torch.ones(1))
    fit(model, DataLoader(range(24), 2), using=strategy(find_unused_parameters=True))
    assert model.unused == 1  # weight decay would have changed it, had it a gradient
    del model.unused
    assert_close(weights_of(model), plain_loop([without([2])]))

    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
    model = Skipping(["mean"], [2, *everyone]).float()
    fit(model, DataLoader(range(24), 2), using=strategy(precision_plugin=scaling))
    assert_close(weights_of(model), plain_loop([without([2, *everyone])]).float(), 0.003)


def test_a_step_that_returns_none_on_some_ranks_is_the_other_ranks_step(ranks):
    ranks.run(skip_steps)


class Stating(Towers):
    """Its batches are ambiguous, and its mean leaves out the ids that 3 divides."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def training_step(self, batch, batch_idx):
        kept = batch["ids"][batch["ids"] % 3 > 0]
        if self.how == "log":
            self.log("rows", 1.0, batch_size=len(kept))
        elif self.how == "call":
            self.trainer.strategy.set_batch_size(len(kept))
        self.kinds = ["mean"]
        loss = self.loss(kept) if len(kept) else 0
        self.kinds = ["fused"]
        return loss + self.loss(batch["ids"])


def state_rows():
    def collate(ids):
        return {"table": torch.ones(7), "ids": torch.tensor(ids)}

    def loss_of(ids):
        ids = torch.tensor(ids)
        reference.kinds = ["mean"]
        loss = reference.loss(ids[ids % 3 > 0])
        reference.kinds = ["fused"]
        return loss + reference.loss(ids, dense_loss)

    loader = DataLoader(
        Stream(cut(shares([4, 5, 1])[dist.get_rank()], 3)), None, collate_fn=collate
    )
    for how in "call", "log", "never":
        fit(model := Stating(how), loader)
        reference = Towers()
        expected = plain_loop([join_streams(shares([4, 5, 1]), 3)], reference, loss_of=loss_of)
        assert torch.allclose(weights_of(model), expected, 1e-9, 1e-9) == (how != "never")


def test_a_step_states_the_rows_of_a_ready_made_batch(ranks):
    ranks.run(state_rows)


class Listing(Towers):
    def training_step(self, images, batch_idx):
        return self.loss(torch.stack(images)[:, 0]).square().sqrt()  # no mean shows its count


def train_on_lists_of_images():
    """Each image has 3 channels, which are not the batch's rows."""

    def collate(ids):
        return [torch.full((3,), each) for each in ids]

    loader = DataLoader(Stream(shares([8, 5, 6])[dist.get_rank()]), 4, collate_fn=collate)
    fit(model := Listing(), loader)
    assert_close(weights_of(model), plain_loop([join_streams(shares([8, 5, 6]), 4)]))
    fit(model := Listing(), DataLoader(range(19), 4, collate_fn=collate))
    assert_close(weights_of(model), plain_loop([cut(range(19), 12)]))


def test_the_rows_are_the_samples_that_went_into_the_batch(ranks):
    ranks.run(train_on_lists_of_images)


def train_with_gaps():
    bad = [0, 10, 12, 14, 16]

    def collate(ids):
        return torch.tensor(ids) if set(bad).isdisjoint(ids) else None

    own = [each for each in range(24) if each // 2 % 3 == dist.get_rank()]
    for dataset, kinds in (range(24), ["mean", "fused"]), (Stream(own), KINDS):
        fit(model := Towers(kinds), DataLoader(dataset, 2, collate_fn=collate))
        assert_close(weights_of(model), plain_loop([without(bad)], Towers(kinds)))


def test_a_batch_of_none_on_some_ranks_is_the_other_ranks_step(ranks):
    ranks.run(train_with_gaps)


@pytest.mark.parametrize(("rows", "kind"), [(-1, ValueError), (2.5, TypeError)])
def test_bad_rows(rows, kind):
    with pytest.raises(kind, match="rows must be"):
        GatherDDPStrategy().set_batch_size(rows)


class Manual(Towers):
    def __init__(self, how):
        super().__init__()
        self.automatic_optimization, self.how = False, how

    def training_step(self, ids, batch_idx):
        self.optimizers().zero_grad()
        if self.how == "by hand":
            gradients = torch.autograd.grad(self.loss(ids), list(self.parameters()))
            for parameter, gradient in zip(self.parameters(), gradients, strict=True):
                parameter.grad = self.trainer.strategy.reduce(gradient.contiguous())
        elif self.how == "plain backward" and batch_idx:
            self.loss(ids).backward()
        elif self.global_rank != 1 or self.how != "some":
            self.manual_backward(self.loss(ids))
        self.optimizers().step()
        self.lr_schedulers().step()


class Fetching(Towers):
    def __init__(self, fetches):
        super().__init__(KINDS)
        self.fetches = fetches

    def training_step(self, dataloader_iter):
        return self.loss(torch.cat([next(dataloader_iter)[0] for _ in range(self.fetches)]))


class Opaque(Towers):
    def training_step(self, batch, batch_idx):
        return self.loss(torch.tensor(batch.start))


class Forgetful(Towers):
    def training_step(self, ids, batch_idx):
        self.loss(ids)


def take_unusual_steps():
    world = dist.get_world_size()
    opaque = DataLoader(Stream(range(14)), 6 // world, collate_fn=lambda ids: slice(ids, None))
    for model, loader, batches in [
        (Fetching(1), DataLoader(range(14), 6 // world), cut(range(14), 6)),
        (Fetching(2), DataLoader(range(23), 6 // world), cut(range(23), 12)),
        (Manual("by hand"), DataLoader(range(12), 6 // world), cut(range(12), 6)),
        (Opaque(), opaque, cut(range(14), 6)),
    ]:
        fit(model, loader)
        assert_close(weights_of(model), plain_loop([batches], Towers(model.kinds)))
    Closure.warning_cache.clear()
    with pytest.warns(UserWarning, match="`training_step` returned `None`"):
        fit(Forgetful(), DataLoader(range(6)))
    if world == 1:
        fit(Manual("plain backward"), DataLoader(range(4), 2))


@pytest.mark.parametrize("world", [1, 3])
def test_steps_that_stock_ddp_runs(ranks, world):
    ranks.run(take_unusual_steps, world=world)


class Gathering(Towers):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def training_step(self, ids, batch_idx):
        if self.how == "self.all_gather":
            self.all_gather(ids)
        else:
            dist.all_gather([torch.empty_like(ids) for _ in range(dist.get_world_size())], ids)
        self.all_gather(ids.sum())
        return self.loss(ids)


class Normalising(Towers):
    """Divides its sum by the mean count over the ranks, as DETR does."""

    def __init__(self, states):
        super().__init__()
        self.states = states

    def training_step(self, ids, batch_idx):
        dist.all_reduce(count := torch.tensor(float(len(ids))))
        if self.states:
            self.trainer.strategy.set_batch_size(1)
        return self.loss(ids) * len(ids) / (count.double() / dist.get_world_size())


def ragged():
    return DataLoader(
        Stream(torch.arange(18).view(2, 9).split([1, 6, 2], 1)[dist.get_rank()]), None
    )


def refuse():
    loader, uneven = DataLoader(range(24), 2), DataLoader(range(23), 2)
    cases = {
        "after it gave its rows": (Skipping(["fused"], [8], "too late"), loader),
        "has returned on some ranks": (Skipping(["fused"], [2]), loader),
        "rank 1, training_step did not call manual_backward": (Manual("some"), loader),
        "in place of loss.backward": (Manual("plain backward"), loader),
        "fetches several batches": (Fetching(2), DataLoader(range(7), 2)),
        "use_distributed_sampler=False": (Towers(), own_stream([2, 3, 4], 2, list)),
        "by self.all_gather, but step 3": (Gathering("self.all_gather"), uneven),
        "allgather, but step 3": (Gathering("dist"), uneven),
        "set_batch_size(1) to leave it": (Normalising(False), ragged()),
    }
    errors = {text: error_of(fit, *case) for text, case in cases.items()}
    assert [cases[text][0].global_step for text in cases if "but step" in text] == [0, 0]
    fit(Gathering("dist"), DataLoader(range(23), 2, drop_last=True))
    fit(Gathering("dist"), uneven, max_steps=3)
    fit(model := Normalising(True), ragged())
    assert_close(weights_of(model), plain_loop([cut(range(18), 9)]))
    return errors


def test_what_cannot_be_exact_is_refused_on_every_rank(ranks):
    by_rank = ranks.run(refuse)
    for text in by_rank[0]:
        kinds = GatherMismatchError, RuntimeError, ValueError
        assert text in the_same_error([errors[text] for errors in by_rank], kinds)
