"""chunked_forward under real Trainers, with a different number of chunks on each rank."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_gather import all_gather
from lightning_gather._comm import current_step
from lightning_gather.losses import CLIPLoss, chunked_forward
from tests.checks import assert_close, error_of, own_rows, recorded_calls, the_same_error
from tests.losses.dense import dense_clip_loss
from tests.ranks import GROUP_TIMEOUT
from tests.trainers import make_trainer

SPLITS = [(7, 4, 1), (9, 0, 3), (4, 4, 4), (0, 11, 1)]
CLIP_NORM = 0.5


class Towers(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4))
        self.right = nn.Linear(6, 4)
        self.loss = CLIPLoss()

    def encode(self, rows, mask):
        return self.left(rows)

    def training_step(self, batch):
        mask = torch.arange(4) < batch[:, 0, :1].sign() + 2  # so that the padding is tried
        left = chunked_forward(self.encode, batch[:, 0], mask, chunk_size=3, chunk_mask="mask")
        return self.loss(left, chunked_forward(self.right, batch[:, 1], chunk_size=2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, foreach=False)


class ShardedTowers(Towers):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for module in (self.left[0], self.left[2], self.left, self.right):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def fit(model, batches, strategy, **options):
    own = (own_rows(batch, split) for batch, split in zip(batches, SPLITS, strict=True))
    make_trainer(strategy, accumulate_grad_batches=2, **options).fit(model, own)


def fit_densely(model, batches, clip_norm=torch.inf):
    optimizer = model.configure_optimizers()
    for step in batches.split(2):
        optimizer.zero_grad()
        for batch in step:
            left, right = model.left(batch[:, 0]), model.right(batch[:, 1])
            (dense_clip_loss(left, right, model.loss.log_scale.exp()) / 2).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), clip_norm) > CLIP_NORM
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def fit_with_ddp(model, batches):
    averaged = []

    def count(group, bucket):
        averaged.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    strategy = DDPStrategy(timeout=GROUP_TIMEOUT)
    # Lightning installs a strategy's hook on CUDA alone.
    model.on_train_start = lambda: strategy.model.register_comm_hook(None, count)
    fit(model, batches, strategy, gradient_clip_val=CLIP_NORM)
    return [parameter.detach() for parameter in model.parameters()], averaged


def test_ddp_with_clipping_and_accumulation_averages_once_a_step(ranks):
    model, batches = Towers().double(), torch.randn(4, 12, 2, 6, dtype=torch.float64)
    by_rank = ranks.run(fit_with_ddp, model, batches)
    parameters = fit_densely(model, batches, CLIP_NORM)
    assert_close(by_rank, [(parameters, [sum(map(torch.numel, parameters))] * 2)] * 3)


def fit_with_fsdp(model, batches):
    fit(model, batches, ModelParallelStrategy(data_parallel_size=3, tensor_parallel_size=1))
    *sharded, log_scale = model.parameters()
    return [parameter.detach().full_tensor() for parameter in sharded] + [log_scale.detach()]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 on a CPU needs a later torch")
def test_fsdp2_gives_one_process(ranks):
    model, batches = ShardedTowers().double(), torch.randn(4, 12, 2, 6, dtype=torch.float64)
    assert_close(ranks.run(fit_with_fsdp, model, batches), [fit_densely(model, batches)] * 3)


def chunk_sizes(batch, **options):
    sizes = []

    def encode(chunk):
        sizes.append(len(chunk))
        return chunk

    with recorded_calls() as calls:
        own = own_rows(batch, (7, 4, 0))
        assert torch.equal(chunked_forward(encode, own, chunk_size=3, **options), own)
    return sizes, len(calls)


def with_and_without_a_group(batch):
    return chunk_sizes(batch), chunk_sizes(batch, chunk_group=dist.group.WORLD)


def test_only_a_group_makes_the_ranks_agree_on_the_chunks(ranks):
    alone, agreed = zip(*ranks.run(with_and_without_a_group, torch.randn(11, 2)), strict=True)
    assert alone == (([3, 3, 1], 0), ([3, 1], 0), ([0], 0))
    assert agreed == (([3, 3, 1], 1), ([2, 1, 1], 1), ([0, 0, 0], 1))


class Centred(nn.Module):
    """It joins the ranks in both passes, and like many encoders it cannot take an empty chunk."""

    _joins_ranks = True

    def __init__(self):
        super().__init__()
        self.layer, self.runs = nn.Linear(2, 2).double(), []

    def forward(self, chunk):
        self.runs.append((len(chunk), current_step().is_stand_in))
        rows = self.layer(chunk.view(len(chunk), -1))
        return (rows - all_gather(rows).mean(0)).sin()


def encode_with_fillers(model, batch):
    output = chunked_forward(model, own_rows(batch, (5, 1, 2)), chunk_size=2)
    (gradient,) = torch.autograd.grad(output.sum(), model.layer.weight)
    dist.all_reduce(gradient)
    return (all_gather(output).detach(), gradient), model.runs


def test_a_rank_that_is_out_of_rows_stands_in_for_each_chunk_in_both_passes(ranks):
    model, batch = Centred(), torch.randn(8, 2, dtype=torch.float64)
    results, runs = zip(*ranks.run(encode_with_fillers, model, batch), strict=True)
    together = [[0, 1, 5, 6], [2, 3, 7], [4]]
    output = torch.cat([model(batch[rows]) for rows in together])
    output = output[torch.tensor([row for rows in together for row in rows]).argsort()]
    assert_close(results, [(output, *torch.autograd.grad(output.sum(), model.layer.weight))] * 3)
    first_pass = [(1, False), (1, True), (1, True)]
    assert runs[1] == first_pass + first_pass[::-1]


def refuse_on_one_rank():
    size = 0 if dist.get_rank() == 1 else 2
    return error_of(chunked_forward, nn.SyncBatchNorm(2), torch.ones(4, 2), chunk_size=size)


def test_a_refusal_reaches_every_rank(ranks):
    assert "rank 1: chunk_size must" in the_same_error(ranks.run(refuse_on_one_rank), ValueError)
