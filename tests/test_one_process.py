"""The promise from end to end: the same model on 1, 2 and 3 ranks."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gather.callbacks import GatherOutputs
from lightning_gather.losses import CLIPLoss
from lightning_gather.metrics import EmbeddingRetrieval
from tests.checks import assert_close, own_rows
from tests.losses.dense import dense_clip_loss
from tests.trainers import make_trainer

EPOCHS, GLOBAL_BATCH = 3, 12
SPLITS = {1: [(12,)], 2: [(6, 6), (11, 1), (0, 12)], 3: [(4, 4, 4), (6, 4, 2), (9, 0, 3)]}


class Towers(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
        self.right = nn.Linear(6, 4)
        self.loss, self.retrieval = CLIPLoss(), EmbeddingRetrieval()

    def training_step(self, batch):
        return self.loss(self.left(batch[:, 0]), self.right(batch[:, 1]))

    def validation_step(self, batch):
        left, right = self.left(batch[0][:, 0]), self.right(batch[0][:, 1])
        self.retrieval.update(left, right)
        self.log("distance", (left - right).norm(dim=1).mean(), sync_dist=True)
        return {"left": left, "right": right}

    def on_validation_epoch_end(self):
        self.log_dict(self.retrieval.compute(), sync_dist=True)
        self.retrieval.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def train(model, batches, validation):
    splits = SPLITS[dist.get_world_size()]
    own = [own_rows(batch, splits[step % len(splits)]) for step, batch in enumerate(batches)]
    outputs = GatherOutputs()
    trainer = make_trainer(callbacks=[outputs], max_epochs=EPOCHS, precision="64-true")
    # An iterable that is no DataLoader gets no sampler, so each rank keeps its uneven share.
    trainer.fit(model, Batches(own), DataLoader(TensorDataset(validation), 3))
    return dict(model.state_dict()), trainer.callback_metrics, outputs.result("validate")


class Batches:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def train_densely(model, batches, validation):
    optimizer = model.configure_optimizers()
    for batch in list(batches) * EPOCHS:
        optimizer.zero_grad()
        left, right = model.left(batch[:, 0]), model.right(batch[:, 1])
        dense_clip_loss(left, right, model.loss.log_scale.exp()).backward()
        optimizer.step()
    with torch.no_grad():
        left, right = model.left(validation[:, 0]), model.right(validation[:, 1])
    model.retrieval.update(left, right)
    metrics = model.retrieval.compute() | {"distance": (left - right).norm(dim=1).mean()}
    return dict(model.state_dict()), metrics, {"left": left, "right": right}


@pytest.mark.parametrize("world", [1, 2, 3])
def test_weights_temperature_metrics_and_outputs_are_those_of_one_process(ranks, world):
    model = Towers().double()
    start = model.loss.temperature
    pairs = torch.randn(5 * GLOBAL_BATCH + 19, 1, 6, dtype=torch.float64).repeat(1, 2, 1)
    pairs += 0.5 * torch.randn_like(pairs)
    batches, validation = pairs[:-19].split(GLOBAL_BATCH), pairs[-19:]
    by_rank = ranks.run(train, model, batches, validation, world=world)
    assert_close(by_rank, [train_densely(model, batches, validation)] * world)
    assert abs(model.loss.temperature / start - 1) > 0.1
