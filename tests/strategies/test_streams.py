import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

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
    assert not any(warned for *_, warned in results)


def fit_and_predict():
    model, outputs = Judge(), GatherOutputs("predict")
    trainer = make_trainer(callbacks=[outputs], max_epochs=2)
    with sharding_warnings() as warned:
        trainer.fit(model, DataLoader(range(6), 2), stream(7, 0, 2))
    own = trainer.predict(model, stream(0, 3, 1))
    return model.samples, len(own), outputs.result("predict").tolist(), warned


def test_an_empty_stream_in_a_fit_and_in_prediction(ranks):
    expected = [(list(range(9)), batches, [0, 1, 2, 3], []) for batches in (0, 2, 1)]
    assert ranks.run(fit_and_predict) == expected


class Whole(IterableDataset):
    def __init__(self, rows, parts_at=None):
        self.rows, self.parts_at = rows, parts_at

    def __iter__(self):
        for row in range(self.rows):
            yield row + 100 * (row == self.parts_at) * torch.distributed.get_rank()


def evaluate_one_stream():
    outputs = GatherOutputs()
    logged, samples, _, warned = evaluate(DataLoader(Whole(22), 2), callbacks=[outputs])
    assert samples == outputs.result("test").tolist() == list(range(22))
    assert (logged[0]["mean"], warned) == (10.5, [])
    return error_of(evaluate, DataLoader(Whole(22, parts_at=9), 2))


def test_a_stream_that_is_the_same_on_all_ranks_counts_once_and_must_stay_the_same(ranks):
    assert "but now they differ" in the_same_error(ranks.run(evaluate_one_stream), RuntimeError)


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
    assert ranks.run(evaluate_own_shard_unpadded) == [pytest.approx(2 / 3)] * 3


class Communicating(Judge):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("sum", batch.sum() + 0.0, on_step=True, sync_dist=True, reduce_fx="sum")
        self.log("joined", all_gather(batch).sum() + 0.0, reduce_fx="max")

    def on_test_epoch_end(self):
        """Nothing was updated."""


def communicate_in_steps():
    (logged,) = make_trainer().test(Communicating(), stream(1, 5, 3), verbose=False)
    return logged["sum_epoch"], logged["joined"]


def test_steps_may_communicate_after_a_rank_has_run_out(ranks):
    assert ranks.run(communicate_in_steps) == [(36, 16)] * 3


class GatheringLate(Judge):
    def on_predict_batch_end(self, outputs, *_):
        all_gather(torch.ones(1))


def gather_in_a_skipped_hook():
    return error_of(make_trainer().predict, GatheringLate(), DataLoader(range(4), 1))


def test_a_gather_in_the_hook_that_a_stand_in_skips_is_an_error(ranks):
    message = the_same_error(ranks.run(gather_in_a_skipped_hook), GatherMismatchError)
    assert "gather in predict_step" in message
