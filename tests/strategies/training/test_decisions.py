"""All ranks see one process's logged values, and take each decision alike."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BackboneFinetuning, LearningRateFinder, ModelCheckpoint
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, SumMetric

from lightning_gather import GatherMismatchError
from lightning_gather.metrics import EmbeddingRetrieval
from tests.checks import assert_close, error_of, the_same_error
from tests.strategies.training.models import SAMPLES, Towers, fit, strategy, weights_of
from tests.trainers import make_trainer, sharding_warnings


def loader(rows, size=6):
    return DataLoader(range(rows), size // (dist.get_world_size() if dist.is_initialized() else 1))


class Summing(Towers):
    def __init__(self):
        super().__init__()
        self.rows = SumMetric()

    def training_step(self, ids, batch_idx):
        self.rows.update(len(ids))
        self.log("rows", self.rows, on_step=False, on_epoch=True)
        self.log("mean", ids.double().mean(), on_step=False, on_epoch=True, sync_dist=True)
        return self.loss(ids)

    def on_train_epoch_end(self):
        self.log("first", 30.0 * self.trainer.is_global_zero)
        self.log("global", 12.0, reduce_fx="sum")
        if self.trainer.is_global_zero:
            self.read = [self.trainer.callback_metrics[key].item() for key in ("rows", "mean")]
        self.trainer.strategy.barrier()


def log_at_the_end():
    with sharding_warnings() as warned:
        logged = fit(model := Summing(), loader(23)).callback_metrics
    assert (logged["first"], logged["global"]) == (30, 12)
    return getattr(model, "read", None), warned


def test_what_is_logged_once_is_rank_0s_and_a_read_does_not_communicate(ranks):
    (read, (warning,)), *others = ranks.run(log_at_the_end)
    assert (read, others) == ([23, pytest.approx(11)], [(None, [])] * 2)
    assert "rank 0's value of 'first'" in warning


class Stopping(Towers):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def stop(self, hook):
        if hook == self.hook and self.global_rank == 1 and self.global_step >= 2:
            self.trainer.should_stop = True

    def training_step(self, ids, batch_idx):
        self.stop("step")
        return self.loss(ids)

    def validation_step(self, ids):
        """Nothing to do."""

    def on_train_batch_end(self, *args):
        self.stop("batch")

    def on_validation_end(self):
        self.stop("validation")

    def on_train_epoch_end(self):
        self.stop("epoch")


def stop_on_one_rank():
    options = {"val": loader(3), "val_check_interval": 4, "max_epochs": 3}
    hooks = "step", "batch", "validation", "epoch"
    return [fit(Stopping(hook), loader(30), **options).global_step for hook in hooks]


def test_one_rank_may_ask_to_stop(ranks):
    assert ranks.run(stop_on_one_rank) == [[3, 2, 4, 5]] * 3


class Monitored(Towers):
    def __init__(self):
        super().__init__()
        self.metric = MeanMetric()

    def training_step(self, ids, batch_idx):
        self.metric(ids.float())
        self.log_dict({"metric": self.metric, "plain": ids.double().square().mean()})
        return self.loss(ids)


def monitor_steps(folder):
    callbacks = [
        ModelCheckpoint(folder / key, monitor=key, every_n_train_steps=2, save_top_k=-1)
        for key in ("metric", "plain")
    ]
    make_trainer(callbacks=callbacks, enable_checkpointing=True).fit(Monitored(), loader(30))
    return [value.item() for each in callbacks for value in each.best_k_models.values()]


def test_a_checkpoint_may_go_by_a_steps_value(ranks, tmp_path):
    expected = monitor_steps(tmp_path / "one")
    assert ranks.run(monitor_steps, tmp_path / "three") == [pytest.approx(expected)] * 3


class Unfreezing(Towers):
    backbone = property(lambda self: self.layer)

    def configure_optimizers(self):
        return torch.optim.SGD([self.scale], lr=0.1)


def unfreeze():
    trainer = make_trainer(callbacks=[BackboneFinetuning(1)], max_epochs=2)
    trainer.fit(model := Unfreezing(), loader(16))
    return weights_of(model)


def test_parameters_that_a_callback_unfreezes_are_averaged_too(ranks):
    for weights in ranks.run(unfreeze):
        assert_close(weights, unfreeze())


class Redrawing(Towers):
    def training_step(self, ids, batch_idx):
        self.layer.bias.data[0] = torch.randn(())
        return self.loss(ids)


def test_replicas_that_part_are_an_error(ranks):
    errors = ranks.run(lambda: error_of(fit, Redrawing(), loader(6)))
    assert "copies of layer.bias differ" in the_same_error(errors, GatherMismatchError)


class Hooked(Redrawing):
    def on_train_start(self):
        self.trainer.strategy.model.register_comm_hook(None, allreduce_hook)


def let_replicas_part():
    fit(hooked := Hooked(), loader(6))
    fit(unseeded := Redrawing(), loader(6), using=strategy(seed_draws=False))
    return hooked.layer.bias[0].item(), unseeded.layer.bias[0].item()


def test_replicas_may_part_under_a_hook_and_do_not_with_shared_draws(ranks):
    hooked, unseeded = zip(*ranks.run(let_replicas_part), strict=True)
    assert (len(set(hooked)), len(set(unseeded))) == (3, 1)


class Searching(Towers):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def search_lines():
    make_trainer().fit(model := Searching(), loader(16))
    return weights_of(model)


def test_a_line_search_sees_the_joined_loss(ranks):
    for weights in ranks.run(search_lines):
        assert_close(weights, search_lines(), 1e-7)


class FindingAgain(LearningRateFinder):
    def on_fit_start(self, *args):
        """It searches later."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch < 2:
            self.lr_find(trainer, module)


def find_rates(folder):
    model, finder = Towers(), FindingAgain(num_training_steps=3, update_attr=False)
    return fit(
        model, loader(60), callbacks=[finder], max_epochs=3, default_root_dir=folder
    ).global_step


def test_a_tuner_may_search_again_within_the_fit(ranks, tmp_path):
    assert ranks.run(find_rates, tmp_path, world=2) == [30, 30]


class Retrieving(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.retrieval = EmbeddingRetrieval(2, measures=["mrr"])

    def test_step(self, ids, batch_idx, dataloader_idx):
        if dataloader_idx:
            self.retrieval.update(documents=SAMPLES[ids], document_ids=ids)
        else:
            self.retrieval.update(
                SAMPLES[ids] + SAMPLES[ids + 20], relevant_ids=ids[:, None].tolist()
            )
        self.log_dict(self.retrieval)


def retrieve():
    return make_trainer().test(Retrieving(), [loader(7), loader(16)], verbose=False)


def test_a_metric_may_get_its_queries_and_its_corpus_from_two_loaders(ranks):
    metric = Retrieving().retrieval
    metric.update(SAMPLES[:7] + SAMPLES[20:27], relevant_ids=[[each] for each in range(7)])
    metric.update(documents=SAMPLES[:16], document_ids=torch.arange(16))
    value = pytest.approx(metric.compute()["mrr@2"].item())
    assert ranks.run(retrieve) == [[{f"mrr@2/dataloader_idx_{at}": value} for at in (0, 1)]] * 3


class Persisting(Summing):
    def __init__(self):
        super().__init__()
        self.rows.persistent(True)

    def test_step(self, ids):
        self.rows.update(len(ids))


def test_loaded_metric_states_count_once(ranks):
    def load_and_test():
        (model := Persisting()).load_state_dict({"rows.sum_value": torch.tensor(24.0)}, False)
        make_trainer().test(model, loader(7), verbose=False)
        return model.rows.compute().item()

    assert ranks.run(load_and_test) == [31] * 3
