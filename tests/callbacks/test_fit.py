import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar

from lightning_gather import all_gather
from lightning_gather.callbacks import GatherOutputs
from tests.callbacks.models import Reporter, loader
from tests.trainers import make_trainer


def fit(strategy):
    callback, model = GatherOutputs(("train", "validate"), keys=["id"]), Reporter()
    trainer = make_trainer(
        strategy,
        callbacks=[TQDMProgressBar(), callback],
        enable_progress_bar=True,
        max_epochs=2,
        num_sanity_val_steps=1,
    )
    trainer.fit(model, loader(7), {"a": loader(10), "b": loader(4)})
    return [entry[:3] for entry in model.delivered], [
        callback.result(*where)["id"].tolist()
        for where in [("train",), ("validate",), ("validate", 1)]
    ]


@pytest.mark.parametrize("strategy", ["ours", "stock"])
def test_a_fit_with_several_loaders_and_the_progress_bar(ranks, strategy):
    sanity = [("validate", 0, True), ("validate", 1, True)]
    epoch = [("validate", 0, False), ("validate", 1, False), ("train", 0, False)]
    for delivered, (training, first, second) in ranks.run(fit, strategy):
        assert delivered == sanity + 2 * epoch
        assert (sorted(training), first, second) == (list(range(7)), list(range(10)), [0, 1, 2, 3])


class Scored(Reporter):
    def on_outputs_gathered(self, outputs, stage, dataloader_idx):
        score = outputs["id"].sum() - abs(self.current_epoch - 1.0)  # at its best in epoch 1
        self.log("score", score, sync_dist=True, prog_bar=True)

    def on_train_epoch_end(self):
        assert len(all_gather(0)) == 3


def fit_until_stopped(strategy, stage, folder):
    checkpoint = ModelCheckpoint(folder, "{epoch}", monitor="score", mode="max")
    stopping = EarlyStopping("score", patience=1, mode="max")
    trainer = make_trainer(
        strategy,
        callbacks=[stopping, checkpoint, GatherOutputs(stage), TQDMProgressBar()],
        enable_checkpointing=True,
        enable_progress_bar=True,
        max_epochs=9,
    )
    trainer.fit(Scored(), loader(7), loader(7))
    return trainer.current_epoch, checkpoint.best_model_score.item()


@pytest.mark.parametrize("strategy", ["ours", "stock"])
@pytest.mark.parametrize("stage", ["train", "validate"])
def test_a_value_logged_in_the_hook_feeds_checkpoints_and_early_stopping(
    ranks, tmp_path, strategy, stage
):
    assert ranks.run(fit_until_stopped, strategy, stage, tmp_path) == [(3, 21)] * 3
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=1.ckpt"]


class Skipping(Reporter):
    def training_step(self, batch):
        return None if 2 in batch else super().training_step(batch)


def test_a_training_step_may_be_skipped_and_its_loss_leaves_the_graph():
    callback = GatherOutputs("train", keys=["id", "loss"])
    make_trainer(callbacks=[callback]).fit(Skipping(), loader(6))
    outputs = callback.result("train")
    assert (outputs["id"].tolist(), outputs["loss"].shape) == ([0, 1, 4, 5], (2,))
    assert not outputs["loss"].requires_grad


def validate_in_mid_epoch(strategy, folder):
    saving = ModelCheckpoint(folder, "{step}", monitor="count", save_top_k=-1)
    runs = []
    for checkpoint in None, folder / "step=2.ckpt":
        model, callbacks = Reporter(), [GatherOutputs(("train", "validate"), keys="id"), saving]
        options = {"enable_checkpointing": True, "num_sanity_val_steps": 0}
        trainer = make_trainer(strategy, callbacks=callbacks, val_check_interval=2, **options)
        trainer.fit(model, loader(22), loader(7, 1), ckpt_path=checkpoint)
        runs.append([(stage, sorted(each["id"].tolist())) for stage, *_, each in model.delivered])
    return runs


@pytest.mark.parametrize("strategy", ["ours", "stock"])
def test_validation_in_mid_epoch_and_a_run_that_resumes_there(ranks, tmp_path, strategy):
    validation = "validate", list(range(7))
    for whole, (*_, resumed, _) in ranks.run(validate_in_mid_epoch, strategy, tmp_path):
        assert whole == [validation, validation, ("train", list(range(22)))]
        assert resumed == validation


class Remembering(Reporter):
    def __init__(self):
        super().__init__()
        self.trained = {}

    def training_step(self, batch):
        self.trained.setdefault(self.current_epoch, []).extend(all_gather(batch).tolist())
        return super().training_step(batch)


def resume(folder):
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    make_trainer(callbacks=[saving], enable_checkpointing=True).fit(Reporter(), loader(18))
    for step in 2, 3:
        model = Remembering()
        trainer = make_trainer(callbacks=[GatherOutputs("train")], max_epochs=2)
        trainer.fit(model, loader(18), ckpt_path=folder / f"step={step}.ckpt")
        delivered = [sorted(outputs["id"].tolist()) for *_, outputs in model.delivered]
        assert delivered == [sorted(ids) for ids in model.trained.values()]
        assert step == 3 or len(delivered[0]) < len(delivered[1]) == 18


def test_a_resumed_epoch_gives_the_steps_that_ran(ranks, tmp_path):
    ranks.run(resume, tmp_path)
