import pickle
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.strategies import StrategyRegistry
from lightning_utilities.core.imports import RequirementCache
from torch.utils.data import DataLoader

from lightning_gather import GatherMismatchError, all_gather
from lightning_gather._comm._groups import get_context
from lightning_gather.losses import CLIPLoss
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import assert_close, assert_same, error_of, the_same_error
from tests.strategies.models import Judge
from tests.trainers import make_trainer


class ContextProbe(Judge):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        group = get_context().header_channel.group
        assert group is not dist.group.WORLD
        assert get_context(dist.group.WORLD) is get_context()
        self.timeout = group._get_backend(torch.device("cpu")).options._timeout
        super().test_step(batch, batch_idx)
        if batch[0] >= 9:
            raise ZeroDivisionError


def run_repeatedly():
    groups, model = dist.get_pg_count(), ContextProbe()
    live = len(dist.distributed_c10d._world.pg_map)
    trainer = make_trainer(
        GatherDDPStrategy(timeout=timedelta(seconds=17)), enable_progress_bar=True
    )
    trainer.fit(model, DataLoader(range(6), 2), DataLoader(range(2), 2))
    trainer.test(model, DataLoader(range(6), 2), verbose=False)
    # The third rank fails in a stand-in step.
    assert isinstance(error_of(trainer.test, model, DataLoader([9, 10], 2)), ZeroDivisionError)
    assert dist.get_pg_count() == groups + 3
    assert len(dist.distributed_c10d._world.pg_map) == live
    assert get_context().header_channel.group is dist.group.WORLD
    assert not trainer.strategy.in_stand_in_step
    loop = trainer.test_loop
    for changed in (trainer._data_connector, trainer.progress_bar_callback, loop, loop._results):
        assert not [name for name in vars(changed) if callable(getattr(type(changed), name, None))]
    return model.timeout


def test_the_side_group_shares_the_timeout_and_nothing_leaks(ranks):
    assert ranks.run(run_repeatedly) == [timedelta(seconds=17)] * 3


def test_by_name_and_through_pickle():
    assert type(L.Trainer(strategy="ddp_gather", logger=False).strategy) is GatherDDPStrategy
    GatherDDPStrategy.register_strategies(StrategyRegistry)
    strategy = pickle.loads(pickle.dumps(GatherDDPStrategy(exact_eval=False)))
    assert (strategy.exact_eval, strategy.fuse_metrics) == (False, True)
    assert_same(strategy.all_gather(torch.ones(2)), torch.ones(2))  # as Lightning's, with no group


class Calling(Judge):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def on_fit_start(self):
        self.result = self.function(self)


def call_in_a_fit(function):
    model = Calling(function)
    make_trainer(max_epochs=0).fit(model, DataLoader(range(3)))
    return model.result


def features():
    return torch.randn(3, 4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def score(own, every):
    return torch.einsum("nc,wmc->wmn", own, every).logsumexp(-1).sum()  # a strided gradient


def stack(module):
    rank = module.global_rank
    own = features()[rank].requires_grad_()
    score(own, module.all_gather(own, sync_grads=True)).backward()
    assert not module.all_gather(own).requires_grad
    stacked = module.all_gather(
        {"rank": torch.tensor(rank), "none": torch.empty(0, 2, dtype=torch.int16)}
    )
    assert_same(stacked, {"rank": torch.arange(3), "none": torch.empty(3, 0, 2, dtype=torch.int16)})
    pair = dist.new_group([0, 2])
    if rank != 1:
        assert module.all_gather(rank, group=pair).tolist() == [0, 2]
        dist.destroy_process_group(pair)
    errors = [
        error_of(module.all_gather, torch.ones((3, 2) if rank == 2 else (2, 3))),
        error_of(module.all_gather, torch.ones(rank)),
        error_of(module.all_gather, torch.ones(1, dtype=torch.int32 if rank else torch.float32)),
        error_of(module.all_gather, own, sync_grads=rank == 0),
    ]
    return own.grad, errors


def test_self_all_gather_is_checked_and_has_one_process_gradient(ranks):
    gradients, errors = zip(*ranks.run(call_in_a_fit, stack), strict=True)
    dense = features().requires_grad_()
    sum(score(own, dense) for own in dense).backward()
    assert_close(torch.stack(gradients), dense.grad)
    shapes, sizes, dtypes, modes = (
        the_same_error(by_rank, GatherMismatchError) for by_rank in zip(*errors, strict=True)
    )
    assert "(2, 3) on ranks 0-1 but torch.float32 of shape (3, 2) on rank 2" in shapes
    assert "Use lightning_gather.all_gather" in sizes
    assert "int32" in dtypes
    assert "sync_grads=True" in modes


class LoggingEarly(L.Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.log("early", float(trainer.global_rank), sync_dist=True)


class EndingWithCollectives(Judge):
    def training_step(self, batch):
        self.accuracy.update(batch < 2, torch.ones_like(batch))
        options = {"on_step": False, "on_epoch": True, "prog_bar": True}
        self.log("accuracy", self.accuracy, **options)
        self.log("mean", batch.float().mean(), sync_dist=True, **options)
        return super().training_step(batch)

    def on_train_epoch_end(self):
        self.ended_with = [
            all_gather(self.global_rank).tolist(),
            self.trained.compute().item(),
            self.accuracy.compute().item(),
        ]


def fit_with_a_bar(bar):
    model = EndingWithCollectives()
    trainer = make_trainer(callbacks=[LoggingEarly(), bar()], enable_progress_bar=True)
    trainer.fit(model, DataLoader(range(12), 2))
    return *model.ended_with, *(trainer.callback_metrics[key].item() for key in ("mean", "early"))


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_collectives_at_the_end_of_a_training_epoch(ranks, bar):
    if bar is RichProgressBar:
        pytest.importorskip("rich")
        if RequirementCache("rich>=14.1") and not RequirementCache("lightning>=2.6"):
            pytest.skip("an older Lightning's bar fails with this rich")
    assert ranks.run(fit_with_a_bar, bar) == [([0, 1, 2], 12, pytest.approx(1 / 6), 5.5, 1)] * 3


class Contrasting(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.loss = torch.nn.Linear(5, 5), CLIPLoss()
        self.double()

    def training_step(self, batch):
        return self.loss(self.encoder(batch), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def train(epochs, save=None, resume=None):
    model, trainer = Contrasting(), make_trainer(max_epochs=epochs)
    trainer.fit(model, DataLoader(features().view(12, 5), 12), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return model.state_dict()


def test_a_checkpoint_of_three_ranks_resumes_on_two(ranks, tmp_path):
    halfway = ranks.run(train, 2, save=tmp_path / "run.ckpt")[0]
    assert halfway["loss.log_scale"] != Contrasting().loss.log_scale
    expected = train(4)
    for resumed in ranks.run(train, 4, resume=tmp_path / "run.ckpt", world=2):
        assert_close(resumed, expected)
