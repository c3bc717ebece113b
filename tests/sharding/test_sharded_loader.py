"""``ShardedLoader`` in a plain loop, under Fabric and under accelerate."""

import contextlib
import copy
import itertools

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_gather import all_gather, all_reduce
from lightning_gather._comm import LOCAL, use_context
from lightning_gather.losses import clip_loss
from lightning_gather.metrics import KNNAccuracy
from lightning_gather.samplers import ShardedLoader
from tests.checks import assert_close, error_of, the_same_error
from tests.losses.grad_cache.test_wrapped_models import as_launched_by_accelerate
from tests.strategies.training.models import (
    SAMPLES,
    Stream,
    Towers,
    assert_trains_as,
    cut,
    fit,
    weights_of,
)
from tests.trainers import LiveRanks


class Augmented:
    def __len__(self):
        return 25

    def __getitem__(self, index):
        return SAMPLES[index] + torch.randn(4, dtype=torch.float64)


def prepare(host, model, optimizer):
    """The model, the optimizer and the way to go backward."""
    if host == "fabric":
        fabric = L.Fabric(
            accelerator="cpu", strategy="ddp", devices=dist.get_world_size(), plugins=LiveRanks()
        )
        fabric.launch()
        return *fabric.setup(model, optimizer), fabric.backward
    if host == "accelerate":
        from accelerate import Accelerator

        own = Accelerator(cpu=True)
        return *own.prepare(model, optimizer), own.backward
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    return wrapped, optimizer, torch.Tensor.backward


def train(host, *args):
    with as_launched_by_accelerate() if host == "accelerate" else contextlib.nullcontext():
        return train_under(host, *args)


def train_under(host, is_stream, saved=None):
    """The weights after two epochs, and a copy of the state after each step."""
    torch.manual_seed(0)
    world = dist.get_world_size() if dist.is_initialized() else 1
    layer = torch.nn.Linear(4, 6, dtype=torch.float64)
    model, optimizer, backward = prepare(host, layer, torch.optim.SGD(layer.parameters(), lr=0.1))
    data = Stream(SAMPLES[:25]) if is_stream else Augmented()
    loader, states = ShardedLoader(DataLoader(data, 6 // world, shuffle=not is_stream)), []
    if saved is not None:
        layer.load_state_dict(saved[0])
        loader.load_state_dict(saved[1])
    for _ in range(0 if saved is None else saved[1]["next"], 2):
        for batch in loader:
            a, b = model(batch).chunk(2, dim=1)
            optimizer.zero_grad()
            backward(loader.weigh(clip_loss(a, b, 5.0) + a.square().mean()))
            optimizer.step()
            states.append(copy.deepcopy((layer.state_dict(), loader.state_dict())))
    return weights_of(layer), states


@pytest.mark.filterwarnings("ignore:ShardedLoader deals out")
@pytest.mark.parametrize(
    ("host", "is_stream"),
    [("plain", False), ("plain", True), ("fabric", False), ("accelerate", False)],
)
def test_any_ranks_end_with_one_processs_weights_also_after_a_resume(ranks, host, is_stream):
    pytest.importorskip("accelerate")
    expected, _ = train("plain", is_stream)
    for weights, states in ranks.run(train, host, is_stream):
        assert_close(weights, expected)
        assert len(states) == 10
    for step in 1, 4, 6:
        weights, later = ranks.run(train, host, is_stream, states[step], world=2)[1]
        assert_close(weights, expected)
        assert len(later) == 9 - step


def evaluate():
    metric, seen = KNNAccuracy(3), [torch.zeros(0, dtype=torch.int64)]
    for ids in ShardedLoader(DataLoader(range(19), 2), stand_ins=False):
        metric.update(SAMPLES[ids], ids % 3)
        seen.append(ids)
    return metric.compute().item(), sorted(all_gather(torch.cat(seen)).tolist())


def test_evaluation_counts_each_sample_once(ranks):
    assert ranks.run(evaluate) == [(evaluate()[0], list(range(19)))] * 3


def test_the_epoch_advances_unless_it_is_set():
    loader = ShardedLoader(DataLoader(range(9), 9, shuffle=True))
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    loader.set_epoch(0)
    assert (len(loader), torch.cat(list(loader)).tolist()) == (1, first) != (1, second)
    with pytest.raises(RuntimeError, match="inside the loop"):
        loader.weigh(torch.ones(()))


def loader_of(rows, **options):
    world = dist.get_world_size() if dist.is_initialized() else 1
    return ShardedLoader(DataLoader(rows, 6 // world), **options)


def train_in_other_shapes():
    """Zipped loaders, a term in two losses, two passes a step, and an evaluation after them."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 6, dtype=torch.float64)
    model, optimizer, _ = prepare("plain", layer, torch.optim.SGD(layer.parameters(), lr=0.1))
    first, second, counts = loader_of(SAMPLES[:15]), loader_of(SAMPLES[20:35]), []
    for x, y in zip(first, second, strict=True):
        for rows in x, y:
            optimizer.zero_grad()
            output = model(rows)
            term = output[:, :4][rows > -1].square().mean()
            loss = clip_loss(*output.chunk(2, dim=1), 5.0) + term
            (first.weigh(loss) + second.weigh(term)).backward()
            optimizer.step()
        if len(counts) == 2:
            counts.append(all_reduce(12 // (dist.get_world_size() if dist.is_initialized() else 1)))
        counts.append(all_reduce(sum(map(len, loader_of(range(7), stand_ins=False)))))
    return weights_of(layer), counts, torch.rand(())


def test_other_shapes_of_a_loop(ranks):
    for result in ranks.run(train_in_other_shapes):
        assert_close(result, train_in_other_shapes())


def weigh_out_of_turn():
    def look_ahead():
        for _ in itertools.pairwise(loader := loader_of(range(13))):
            loader.weigh(torch.ones(()))

    def evaluate_first():
        for _ in (loader := loader_of(range(13))):
            list(loader_of(range(6), stand_ins=False))
            loader.weigh(torch.ones(()))

    return error_of(look_ahead), error_of(evaluate_first)


def test_a_loss_out_of_turn_is_refused_where_it_would_be_wrong(ranks):
    ahead, late = zip(*ranks.run(weigh_out_of_turn), strict=True)
    assert "no look-ahead" in the_same_error(ahead, RuntimeError)
    assert "evaluate after them" in the_same_error(late, RuntimeError)


def evaluate_after_fewer_passes(through_a_loader):
    counts, weight = [], torch.ones((), requires_grad=True)
    for at, _ in enumerate(loader := loader_of(range(13))):
        for _ in range(1 if at else 2):
            loader.weigh(weight * 2).backward()
        rows = sum(map(len, loader_of(range(12), stand_ins=False))) if through_a_loader else 4
        counts.append(all_reduce(rows))
    return counts


def test_a_step_that_waits_for_a_pass_loses_no_rows_in_silence(ranks):
    assert ranks.run(evaluate_after_fewer_passes, True) == [[12] * 3] * 3
    errors = ranks.run(lambda: error_of(evaluate_after_fewer_passes, False))
    assert "a further backward pass was due" in the_same_error(errors, RuntimeError)


def look_ahead_into_the_next_epoch():
    loader = loader_of(range(16))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(2):
        for _ in [next(batches), next(batches)]:
            loader.weigh(torch.ones(()))


def test_a_look_ahead_is_refused_across_epochs_too(ranks):
    errors = ranks.run(lambda: error_of(look_ahead_into_the_next_epoch))
    assert "no look-ahead" in the_same_error(errors, RuntimeError)


def hand_it_to_others():
    with use_context(LOCAL):  # as before the process group is made
        early = loader_of(range(19), stand_ins=False)
    assert all_reduce(sum(map(len, early))) == 19
    if dist.get_rank() == 0:
        assert early.state_dict()["next"] == 1
    fit(model := Towers(), loader_of(range(19)))
    assert_trains_as(model, [cut(range(19), 6)])
    fabric = L.Fabric(accelerator="cpu", strategy="ddp", devices=3, plugins=LiveRanks())
    fabric.launch()
    return error_of(ShardedLoader, fabric.setup_dataloaders(DataLoader(range(19))))


def test_nothing_is_sharded_twice_or_not_at_all(ranks):
    assert "do not prepare" in the_same_error(ranks.run(hand_it_to_others), TypeError)


def test_a_pass_that_is_cut_short_is_an_epoch_too():
    loader = ShardedLoader(DataLoader(range(60), 6, shuffle=True))
    assert next(iter(loader)).tolist() != next(iter(loader)).tolist()
    assert loader.state_dict()["next"] == 1  # where a job that stops here goes on
