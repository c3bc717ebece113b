"""Ranks that take different numbers of steps, or none."""

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_gather import GatherMismatchError, all_gather
from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from tests.callbacks.models import Reporter, Stream, loader, read, run
from tests.checks import error_of, recorded_calls, the_same_error
from tests.trainers import make_trainer, sharding_warnings

STRATEGIES = pytest.mark.parametrize("strategy", ["ours", "stock"])


def run_three_callbacks(strategy, path):
    first, second = GatherOutputs(id_key="id"), GatherOutputs(id_key="name", dst=1)
    callbacks = [first, GatherPredictionWriter(path, id_key="id"), second]
    make_trainer(strategy, callbacks=callbacks).predict(Reporter(), DataLoader(Stream(), 2))
    return first.result("predict")["id"].tolist(), second.result("predict") is None


@STRATEGIES
def test_several_callbacks_with_an_empty_stream_on_one_rank(ranks, tmp_path, strategy):
    results = ranks.run(run_three_callbacks, strategy, tmp_path / "a.parquet")
    assert results == [(list(range(7)), rank != 1) for rank in range(3)]
    assert read(tmp_path / "a.parquet")["id"] == list(range(7))


class GathersInTheSecondLoader(Reporter):
    def test_step(self, batch, batch_idx, dataloader_idx):
        if dataloader_idx == 1:
            all_gather(batch)
        return {"id": batch}


def run_a_stream_and_then_a_collective(strategy):
    callback = GatherOutputs(id_key="id")
    loaders = [DataLoader(Stream(), 2), loader(7)]
    make_trainer(strategy, callbacks=[callback]).test(GathersInTheSecondLoader(), loaders)
    return [callback.result("test", index)["id"].tolist() for index in (0, 1)]


@STRATEGIES
def test_a_rank_with_no_batch_in_one_loader_stays_in_step_for_the_next(ranks, strategy):
    assert ranks.run(run_a_stream_and_then_a_collective, strategy) == [[list(range(7))] * 2] * 3


def run_own_shards(strategy, stage, path):
    model, callback = Reporter(), GatherOutputs(id_key="id")
    model.allow_zero_length_dataloader_with_multiple_devices = True
    callbacks = [callback, GatherPredictionWriter(path, keys="id", id_key="id")]
    trainer = make_trainer(strategy, callbacks=callbacks, use_distributed_sampler=False)
    own = DataLoader([[], [2, 0, 3], [1]][dist.get_rank()], 2)
    getattr(trainer, stage)(model, *([loader(2), own] if stage == "fit" else [own]))
    assert "setup_data" not in vars(trainer.test_loop)
    return model.delivered[-1][-1]["id"].tolist()


@STRATEGIES
@pytest.mark.parametrize("stage", ["fit", "test", "predict"])
def test_a_rank_whose_loader_has_length_zero_still_takes_part(ranks, tmp_path, strategy, stage):
    assert ranks.run(run_own_shards, strategy, stage, tmp_path / "a.npy") == [[0, 1, 2, 3]] * 3
    if stage == "predict":
        assert read(tmp_path / "a.npy").tolist() == [0, 1, 2, 3]


def gathering(ids):
    return all_gather(ids)[: len(ids)]


def test_a_collective_in_unequal_steps_is_an_error_and_not_a_hang(ranks):
    errors = ranks.run(error_of, run, loader(7), "stock", "predict", gathering)
    message = the_same_error(errors, GatherMismatchError)
    assert "all_gather on rank 0 but GatherOutputs(predict, end of loader 0" in message


@STRATEGIES
def test_a_wrong_key_stops_an_endless_stream_on_all_ranks(ranks, strategy):
    endless = DataLoader(Stream([range(10**9), [], range(10**9)]), 2)
    errors = ranks.run(error_of, run, endless, strategy, keys="nome")
    assert "keys names ['nome']" in the_same_error(errors, ValueError)


def without_id_at_two(ids):
    return {"other" if 2 in ids else "id": ids}


def fail_late_in_a_stream():
    trainer = make_trainer("stock", callbacks=[GatherOutputs(keys="id")])
    with sharding_warnings() as warned:
        error = error_of(trainer.test, Reporter(without_id_at_two), DataLoader(Stream(), 2))
    return error, ["an error will be raised" in text for text in warned]


def test_a_late_fault_in_a_stream_is_announced_at_once_and_raised_at_the_end(ranks):
    errors, warned = zip(*ranks.run(fail_late_in_a_stream), strict=True)
    assert "failed on rank 0: keys names ['id']" in the_same_error(errors, ValueError)
    assert warned == ([True], [], [])


def count_collectives(size):
    with recorded_calls() as calls:
        run(loader(size, 1), "stock", report=abs)
    return calls.count("all_to_all_single")


def test_twice_the_steps_cost_one_more_collective(ranks):
    assert ranks.run(count_collectives, 3 * 16)[0] == ranks.run(count_collectives, 3 * 8)[0] + 1


def run_limited():
    return run(loader(10, 1), "stock", "predict", trainer_options={"limit_predict_batches": 0.5})


def test_a_fractional_limit_may_give_the_ranks_different_steps(ranks):
    assert [outputs["id"].tolist() for outputs, _ in ranks.run(run_limited)] == [[0, 1, 2, 3]] * 3
