"""A small model for a Trainer on ranks, and the plain loop in one process that it must match."""

import itertools

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather import all_gather, global_mean, local_slice
from lightning_gather.losses import chunked_forward, clip_loss
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import assert_close
from tests.ranks import GROUP_TIMEOUT
from tests.trainers import make_trainer

SAMPLES = torch.randn(64, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
KINDS = ["mean", "fused", "gathered", "sliced", "global_mean"]


def dense_loss(kind, a, b, scale):
    logits, labels = scale * F.normalize(a) @ F.normalize(b).T, torch.arange(len(a))
    return {
        "mean": (a - b).square().mean() * scale,
        "fused": (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2,
        "gathered": (logits - 0.5).square().mean(),
        "sliced": F.cross_entropy(logits, labels),
        "global_mean": (a * b).mean().exp() * scale,
    }[kind]


def loss_on_a_rank(kind, a, b, scale):
    if kind == "fused":
        return clip_loss(a, b, scale)
    if kind == "gathered":
        return dense_loss(kind, *all_gather((a, b)), scale)
    if kind == "sliced":
        logits = scale * F.normalize(a) @ F.normalize(all_gather(b)).T
        own = local_slice(len(a))
        return F.cross_entropy(logits, torch.arange(own.start, own.stop))
    if kind == "global_mean":
        return global_mean(a * b).exp() * scale
    return dense_loss(kind, a, b, scale)


class Towers(L.LightningModule):
    """Its batches are indices into ``SAMPLES``, and its loss is the sum of ``kinds``."""

    def __init__(self, kinds=("mean",), chunk_size=None):
        super().__init__()
        self.kinds, self.chunk_size, self.seen = kinds, chunk_size, []
        torch.manual_seed(0)  # which is also the seed of a fit's order
        self.layer = torch.nn.Linear(4, 6, dtype=torch.float64)
        self.scale = torch.nn.Parameter(torch.full((1,), 0.5, dtype=torch.float64))

    def loss(self, ids, loss_of=loss_on_a_rank):
        rows = SAMPLES[ids.cpu()].to(self.scale)
        if self.chunk_size is None:
            a, b = self.layer(rows).chunk(2, dim=1)
        else:
            a, b = chunked_forward(self.layer, rows, chunk_size=self.chunk_size).chunk(2, dim=1)
        return sum(loss_of(kind, a, b, self.scale.sum().exp()) for kind in self.kinds)

    def note(self, ids):
        if not getattr(self.trainer.strategy, "in_stand_in_step", False):
            self.seen.append((self.current_epoch, self.trainer.fit_loop.batch_idx, ids.tolist()))

    def training_step(self, ids, batch_idx):
        self.note(ids)
        return self.loss(ids)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Sharded(Towers):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])
        self.scale.requires_grad_(False)  # no strategy would average its gradient


def plain_loop(epochs, model=None, accumulate=1, clip=None, loss_of=None):
    """The weights after ``epochs``, each a list of batches. An empty batch gives no gradient."""
    model = model or Towers()
    loss_of = loss_of or (lambda batch: model.loss(torch.tensor(batch), dense_loss))
    (optimizer,), (schedule,) = model.configure_optimizers()
    for batches in epochs:
        for first in range(0, len(batches), accumulate):
            optimizer.zero_grad()
            for batch in filter(None, batches[first : first + accumulate]):
                (loss_of(batch) / accumulate).backward()
            if clip is not None:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            schedule["scheduler"].step()
    return weights_of(model)


def weights_of(model):
    whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]
    return torch.cat([each.detach().flatten().cpu() for each in whole])


def strategy(**options):
    return GatherDDPStrategy(timeout=GROUP_TIMEOUT, **options)


def fit(model, loader, ckpt_path=None, val=None, using=None, **options):
    trainer = make_trainer(using or strategy(), num_sanity_val_steps=0, **options)
    trainer.fit(model, loader, val, ckpt_path=ckpt_path)
    return trainer


def assert_trains_as(model, epochs, reference=None, **options):
    """On every rank: the joined batches are ``epochs``, and the weights are the plain loop's."""
    assert joined_batches(model) == [[batch for batch in each if batch] for each in epochs]
    expected = plain_loop(epochs, reference or Towers(model.kinds), **options)
    assert_close(weights_of(model), expected)


def joined_batches(model):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, model.seen)
    epochs = {}
    for epoch, step, ids in sorted(itertools.chain(*by_rank), key=lambda seen: seen[:2]):
        epochs.setdefault(epoch, {}).setdefault(step, []).extend(ids)
    return [list(steps.values()) for steps in epochs.values()]


def cut(order, size):
    return [list(order[first : first + size]) for first in range(0, len(order), size)]


def shuffled(samples, seed):
    return torch.randperm(samples, generator=torch.Generator().manual_seed(seed)).tolist()


class Stream(IterableDataset):
    def __init__(self, ids):
        self.ids = ids

    def __iter__(self):
        return iter(self.ids)


class SizedStream(Stream):
    def __len__(self):
        return len(self.ids)


def shares(lengths):
    """Each rank's ids, for streams of these lengths."""
    ends = itertools.accumulate(lengths)
    return [range(end - length, end) for end, length in zip(ends, lengths, strict=True)]


def own_stream(lengths, batch_size, kind=Stream):
    return DataLoader(kind(shares(lengths)[dist.get_rank()]), batch_size)


def join_streams(ids_by_rank, batch_size):
    steps = itertools.zip_longest(*(cut(ids, batch_size) for ids in ids_by_rank), fillvalue=[])
    return [list(itertools.chain(*parts)) for parts in steps]
