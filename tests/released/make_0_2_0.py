"""Made ``0.2.0/`` and that release's interface, as ``python -m tests.released.make_0_2_0``.

It stores what that release added. It refuses to overwrite the folder.
"""

import contextlib
import pathlib
import pickle
import shutil
import tempfile

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lightning_gather import metrics
from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from lightning_gather.samplers import GlobalBatchSampler
from lightning_gather.strategies import GatherDDPStrategy
from tests.ranks import GROUP_TIMEOUT, RankPool
from tests.released.user_code import SAMPLES, Ranker, loader
from tests.test_compatibility import public_interface
from tests.trainers import make_trainer

FOLDER = pathlib.Path(__file__).parent / "0.2.0"


def store(name, value):
    (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


def store_classes():
    model, axes = Ranker(), torch.eye(3)
    model.training_step(torch.arange(4))
    store("MatryoshkaLoss-NegativeQueue", (model.loss, model.queue))
    sampler = GlobalBatchSampler([[4, 0, 2], [1, 3]])
    list(sampler)
    store("GlobalBatchSampler", sampler)
    retrieval = metrics.EmbeddingRetrieval(1, measures=["ndcg", "hit"], missing="count")
    retrieval.update(documents=axes, document_ids=list("abc"))
    retrieval.update(axes[:1] + axes[1] / 2, relevant_ids=[{"b": 1, "z": 2}], exclude_ids=["a"])
    knn = metrics.KNNAccuracy(3, temperature=0.1)
    knn.update(axes, [0, 1, 1], bank=True)
    knn.update(axes[:1], [0])
    store("search-metrics", (retrieval, knn))
    writer = GatherPredictionWriter("predictions.parquet", resume=True)
    store("callbacks", (writer, GatherOutputs(pad_value=-1, allow_pickle=True)))


def fit(ckpt_path=None, **options):
    """Two epochs, at a global batch of 4."""
    model = Ranker()
    strategy = GatherDDPStrategy(exact_train=True, timeout=GROUP_TIMEOUT)
    trainer = make_trainer(strategy, max_epochs=2, **options)
    shuffled = DataLoader(range(len(SAMPLES)), 4 // trainer.world_size, shuffle=True)
    trainer.fit(model, shuffled, ckpt_path=ckpt_path)
    return dict(model.state_dict()) | {"rows.sum_value": model.rows.compute()}


def save_after_two_steps(trainer, *_):
    if trainer.global_step == 2:
        trainer.save_checkpoint(FOLDER / "mid-epoch.ckpt")


def store_training():
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(RankPool(scratch)) as pool:
        saving = LambdaCallback(on_train_batch_end=save_after_two_steps)
        weights, _ = pool.run(fit, callbacks=[saving], world=2)
    torch.save(weights, FOLDER / "uninterrupted.pt")


def store_interrupted_prediction():
    model, writer = Ranker(), GatherPredictionWriter(FOLDER / "predictions.parquet", resume=True)
    model.last = 9
    with contextlib.suppress(ZeroDivisionError):
        make_trainer(callbacks=[writer]).predict(model, loader(), return_predictions=False)


if __name__ == "__main__":
    FOLDER.mkdir()
    shutil.copy(FOLDER.with_name("0.1.0") / "versions.json", FOLDER)  # they were the same
    lines = (f"{line}\n" for line in public_interface())
    FOLDER.with_name("interface-0.2.0.txt").write_text("".join(lines))
    store_classes()
    store_training()
    store_interrupted_prediction()
