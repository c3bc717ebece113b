import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gather import GatherMismatchError, all_gather
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.strategies import GatherDDPStrategy
from tests.checks import error_of, the_same_error
from tests.strategies.models import (
    BOTH_GRAD_MODES,
    Judge,
    Scripted,
    Stream,
    evaluate,
    numbers,
    stream,
)
from tests.trainers import make_trainer, sharding_warnings

SPLITS = [(5, 1, 3), (0, 7, 0), (0, 0, 0), (2, 2, 0)]


@BOTH_GRAD_MODES
def test_streams_of_unequal_length_are_exact(ranks, backend):
    expected, samples, *_ = evaluate([DataLoader(range(sum(split)), 2) for split in SPLITS])
    results = ranks.run(
        evaluate,
        [stream(*split) for split in SPLITS],
        enable_progress_bar=True,
        world_backend=backend,
    )
    for logged, seen, _, _ in results:
        assert (logged, seen) == ([pytest.approx(values) for values in expected], samples)
    assert [len(warned) for *_, warned in results] == [1, 0, 0]


def fit_and_predict():
    model, outputs = Judge(), GatherOutputs("predict")
    trainer = make_trainer(callbacks=[outputs], max_epochs=2)
    with sharding_warnings() as warned:
        trainer.fit(model, DataLoader(range(6), 2), stream(7, 0, 2))
    own = trainer.predict(model, stream(0, 3, 1))
    return model.samples, len(own), outputs.result("predict").tolist(), len(warned)


def test_an_empty_stream_in_a_fit_and_in_prediction(ranks):
    assert ranks.run(fit_and_predict) == [
        (list(range(9)), batches, [0, 1, 2, 3], warnings)
        for batches, warnings in [(0, 1), (2, 0), (1, 0)]
    ]


class Lenient(Judge):
    def __init__(self):
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True


def evaluate_own_shard(split):
    loader, outputs = DataLoader(Stream(split).own(), 2), GatherOutputs()
    options = {"model": Lenient, "use_distributed_sampler": False}
    result = evaluate(loader, **options)[:2]
    assert evaluate(loader, callbacks=[outputs], **options)[:2] == result
    assert outputs.result("test").tolist() == list(range(sum(split)))
    return result


def test_a_rank_whose_loader_has_length_zero_joins_in(ranks):
    (expected,), samples, *_ = evaluate(DataLoader(range(4), 2))
    assert ranks.run(evaluate_own_shard, (3, 0, 1)) == [([pytest.approx(expected)], samples)] * 3


def evaluate_own_shard_unpadded():
    model = Scripted(lambda module, batch: module.log("max", batch.max()))
    model.allow_zero_length_dataloader_with_multiple_devices = True
    trainer = make_trainer(GatherDDPStrategy(exact_eval=False), use_distributed_sampler=False)
    trainer.test(model, numbers(len(Stream((2, 0, 1)).own()), 2), verbose=False)
    return trainer.callback_metrics["max"].item()


def test_it_joins_the_exchange_of_logs_without_exact_evaluation_too(ranks):
    assert ranks.run(evaluate_own_shard_unpadded) == [1, pytest.approx(2 / 3), 0]


class Communicating(Judge):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        if self.call == "all_gather":
            all_gather(batch)
        elif self.call == "self.all_gather":
            self.all_gather(batch.sum())
        else:
            self.log("sum", batch.sum() + 0.0, on_step=True, sync_dist=True)
        return batch

    predict_step = test_step

    def on_test_epoch_end(self):
        """Nothing was updated."""


def communicate_in_steps(stage, call):
    run = getattr(make_trainer(), stage)
    error = error_of(run, Communicating(call), [stream(2, 2, 1), stream(5, 1, 3), stream(1, 1, 1)])
    run(
        Communicating(call), [stream(4, 3, 3), stream(1, 2, 2)]
    )  # equal steps; the group still works
    return error


@pytest.mark.parametrize(
    ("stage", "call"),
    [("test", "self.all_gather"), ("test", "self.log"), ("predict", "all_gather")],
)
def test_a_collective_in_unequal_steps_is_an_error(ranks, stage, call):
    message = the_same_error(ranks.run(communicate_in_steps, stage, call), GatherMismatchError)
    assert f"different calls: {call}" in message
    assert "on ranks 0, 2 but the end of dataloader 1 on rank 1" in message
    assert "Give every rank the same number of batches" in message


class GatheringLate(Judge):
    def on_predict_batch_end(self, outputs, *_):
        all_gather(torch.ones(1))


def gather_in_a_skipped_hook():
    return error_of(make_trainer().predict, GatheringLate(), DataLoader(range(4), 1))


def test_a_gather_in_the_hook_that_a_stand_in_skips_is_an_error(ranks):
    message = the_same_error(ranks.run(gather_in_a_skipped_hook), GatherMismatchError)
    assert "gather in predict_step" in message
