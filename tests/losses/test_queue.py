import copy
import pickle
import random

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_gather._comm import StepState, use_step
from lightning_gather.losses import NegativeQueue
from tests.accelerator.pool import own_device
from tests.checks import assert_close, assert_same, error_of, own_rows, the_same_error
from tests.simulator import counting
from tests.trainers import make_trainer


def push_all(size, batches, splits):
    queue, seen = NegativeQueue(size, 2).double(), []
    for batch, split in zip(batches, splits, strict=True):
        own = own_rows(batch, split).requires_grad_()
        queue.push(own if len(own) else torch.empty(0))
        seen.append(queue.keys)  # later pushes must leave these alone
    return seen


@pytest.mark.parametrize("size", [1, 7, 100])
def test_every_rank_holds_the_last_keys_of_all(ranks, size):
    draw = random.Random(size)
    splits = [(0, 0, 0), (5, 0, 3), *([draw.randint(0, 4) for _ in range(3)] for _ in range(8))]
    batches = [torch.randn(sum(split), 2, dtype=torch.float64) for split in splits]
    expected = [torch.cat(batches[: step + 1])[-size:] for step in range(len(batches))]
    results = ranks.run(push_all, size, batches, splits)
    assert_same(results, [expected] * 3)
    assert not results[0][-1].requires_grad


def test_once_full_it_holds_the_keys_of_lightlys_memory_bank(ranks):
    from lightly.models.modules.memory_bank import MemoryBankModule

    batches, bank = torch.randn(5, 8, 2), MemoryBankModule((24, 2), feature_dim_first=False)
    for batch in batches:
        bank(batch, update=True)
    keys = ranks.run(push_all, 24, batches.double(), [(5, 0, 3)] * 5)[0][-1]
    assert_close(keys.float(), bank(batch)[1].roll(-int(bank.bank_ptr), 0), 0)


class Contrast(L.LightningModule):
    """Its dense loss saves the queue's keys for a backward pass that comes after the push."""

    def __init__(self):
        super().__init__()
        self.encoder, self.queue = nn.Linear(3, 2), NegativeQueue(10, 2)

    def training_step(self, batch):
        queries = self.encoder(batch)
        loss = (queries @ self.queue.keys.T).sin().sum(1).mean()
        self.queue.push(queries)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_and_resume(model, batches, path):
    first, second = copy.deepcopy(model), copy.deepcopy(model)
    if dist.is_initialized():
        batches = [own_rows(batch, (2, 2, 2)) for batch in batches]
    halves = [DataLoader(half, batch_size=None) for half in (batches[:2], batches[2:])]
    trainer = make_trainer("stock", use_distributed_sampler=False)
    trainer.fit(first, halves[0])
    trainer.save_checkpoint(path)
    assert len(second.queue.keys) == 0
    trainer = make_trainer("stock", max_epochs=2, use_distributed_sampler=False)
    trainer.fit(second, halves[1], ckpt_path=path)
    return dict(second.state_dict())


def test_under_ddp_and_across_a_checkpoint_it_gives_one_process(ranks, tmp_path):
    model, batches = Contrast().double(), torch.randn(4, 6, 3, dtype=torch.float64)
    expected, optimizer = (dense := copy.deepcopy(model)), dense.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        dense.training_step(batch).backward()
        optimizer.step()
    results = ranks.run(fit_and_resume, model, batches, tmp_path / "queue.ckpt")
    assert_close(results, [dict(expected.state_dict())] * 3)


def load_on_rank_0_alone(state):
    model = Contrast()
    if dist.get_rank() == 0:
        model.load_state_dict(state)
    nn.parallel.DistributedDataParallel(model)
    return model.queue.keys


def test_ddps_first_broadcast_brings_the_count_too(ranks):
    model = Contrast()
    model.queue.push(torch.randn(3, 2))
    assert_same(ranks.run(load_on_rank_0_alone, model.state_dict()), [model.queue.keys] * 3)


def push_with_a_stand_in_and_a_fault():
    queue, rank = NegativeQueue(9, 1), dist.get_rank()
    with use_step(StepState(is_stand_in=rank == 1)):
        queue.push(torch.full((1, 1), float(rank)))
    error = error_of(queue.push, torch.ones(1, 2 if rank == 2 else 1))
    return queue.keys.tolist(), error


def test_a_stand_in_step_and_a_bad_push_add_nothing(ranks):
    keys, errors = zip(*ranks.run(push_with_a_stand_in_and_a_fault), strict=True)
    assert keys == ([[0], [2]],) * 3
    assert "rank 2: keys must have shape (rows, 1), but got (1, 2)" in the_same_error(
        errors, ValueError
    )


def push_on_the_device(batches):
    queue, seen, waits = NegativeQueue(5, 2).to(own_device()), [], []
    for batch in batches:
        own = batch.tensor_split(2)[dist.get_rank()].to(own_device())
        with counting() as counts:
            queue.push(own)
            keys = queue.keys
        seen.append(keys.cpu())
        waits.append(len(counts.waits))
    return seen, waits


def test_keys_that_are_not_finite_are_left_out_and_a_full_queue_never_waits(simulated):
    batches = [torch.randn(rows, 2) for rows in (3, 9, 4, 0, 1, 12, 3)]
    for batch in batches:
        batch[::3, 0], batch[4:5, 1] = torch.nan, torch.inf
    so_far = [torch.cat(batches[: step + 1]) for step in range(len(batches))]
    expected = [keys[keys.isfinite().all(1)][-5:] for keys in so_far]
    for seen, waits in simulated.run(push_on_the_device, batches):
        assert_same(seen, expected)
        assert waits[2:] == [0] * 5


def test_the_copy_in_an_averaged_model_stays_current():
    model = Contrast()
    model.queue.push(torch.randn(1, 2))
    averaged = torch.optim.swa_utils.AveragedModel(model)
    for rows in (3, 0, 9, 2):
        model.queue.push(torch.randn(rows, 2))
        averaged.update_parameters(model)
        assert_same(averaged.module.queue.keys, model.queue.keys)


def test_it_survives_inference_mode_autocast_pickling_and_the_meta_device():
    with torch.device("meta"):
        queue = NegativeQueue(4, 2)
    queue.to_empty(device="cpu").half().reset_parameters()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        queue.push(torch.ones(3, 2))
    assert not queue.keys.is_inference()
    queue = pickle.loads(pickle.dumps(queue))
    assert_same(queue.keys, torch.ones(3, 2).half())
    queue.load_state_dict(NegativeQueue(4, 2).state_dict())
    assert queue.keys.shape == (0, 2)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="size must be a positive int"):
        NegativeQueue(0, 2)
    with pytest.raises(TypeError, match="keys must be a floating-point Tensor"):
        NegativeQueue(2, 2).push(torch.ones(1, 2).long())
