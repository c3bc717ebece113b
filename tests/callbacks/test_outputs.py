from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader

from lightning_gather import GatherMismatchError
from lightning_gather.callbacks import GatherOutputs
from lightning_gather.callbacks._collecting import _in_memory
from tests.callbacks.models import (
    Dropping,
    Reporter,
    Stream,
    loader,
    per_sample,
    ready_batches,
    run,
)
from tests.checks import algorithms_of, assert_same, error_of, recorded_calls, the_same_error
from tests.trainers import make_trainer


@pytest.mark.parametrize("strategy", ["ours", "stock"])
@pytest.mark.parametrize(
    ("stage", "size", "batch_size"),
    [("validate", 13, 4), ("test", 7, 1), ("test", 6, 50), ("predict", 7, 2), ("predict", 7, 1)],
)
def test_each_sample_once_and_in_order(ranks, strategy, stage, size, batch_size):
    results = ranks.run(run, loader(size, batch_size), strategy, stage)
    assert_same(results, [(per_sample(torch.arange(size)), [])] * 3)


@pytest.mark.parametrize(
    ("strategy", "stage"), [("ours", "predict"), ("ours", "test"), ("stock", "test")]
)
def test_fewer_samples_than_ranks(ranks, strategy, stage):
    assert_same(ranks.run(run, loader(2), strategy, stage), [(per_sample(torch.arange(2)), [])] * 3)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_one_device(stage):
    outputs, warned = run(loader(7), stage=stage)
    assert_same((outputs, warned), (per_sample(torch.arange(7)), []))
    assert not outputs["id"].is_inference()


def run_on_rank_zero_alone():
    return run(loader(7), strategy=None)[0] if dist.get_rank() == 0 else None


def test_one_device_beside_a_live_process_group(ranks):
    assert_same(ranks.run(run_on_rank_zero_alone)[0], per_sample(torch.arange(7)))


@pytest.mark.parametrize("strategy", ["ours", "stock"])
def test_a_custom_sampler_gives_its_own_order(ranks, strategy):
    order = [6, 2, 2, 5, 0, 1, 4]
    outputs, _ = ranks.run(run, loader(7, sampler=order), strategy)[0]
    assert outputs["id"].tolist() == order


def test_under_inference_mode(ranks):
    results = ranks.run(run, loader(7), world_backend="cpu:gloo")
    assert_same(results, [(per_sample(torch.arange(7)), [])] * 3)


def run_with_nccl_alone():
    with algorithms_of("nccl"), mock.patch.object(_in_memory, "_STAGED_BYTES", 2**14):
        with recorded_calls() as calls:
            outputs, _ = run(loader(7), "stock", report=lambda ids: ids[:, None].repeat(1, 2**11))
        return outputs[:, -1].tolist(), max(call.nbytes for call in calls)


def test_outputs_pass_through_the_accelerator_in_pieces(ranks):
    for ids, largest in ranks.run(run_with_nccl_alone):
        assert ids == list(range(7))
        assert largest <= 2**15


def test_a_batch_limit_counts_per_rank(ranks):
    outputs, _ = ranks.run(run, loader(20), trainer_options={"limit_test_batches": 2})[0]
    assert outputs["id"].tolist() == list(range(12))


def test_keys_and_dst(ranks):
    results = ranks.run(run, loader(3), keys="name", dst=1)
    assert [outputs for outputs, _ in results] == [None, {"name": ["n0", "n1", "n2"]}, None]


def with_a_loss(ids):
    return {"id": ids, "first": ids[0], "size": len(ids)}


def test_a_value_per_batch_is_kept_per_batch_without_the_padded_ones(ranks):
    outputs, warned = ranks.run(run, loader(7), "stock", report=with_a_loss)[0]
    assert (outputs["first"].tolist(), outputs["size"].tolist()) == ([0, 1, 2, 6], [2, 2, 2, 1])
    assert not warned


def with_scalars(ids):
    return {"id": 6 - ids, "squeezed": (6 - ids).squeeze(), "number": 6 - ids.item()}


def test_a_scalar_of_a_batch_of_one_follows_its_id(ranks):
    outputs, warned = ranks.run(run, loader(7, 1), report=with_scalars, id_key="id")[0]
    assert ([column.tolist() for column in outputs.values()], warned) == ([list(range(7))] * 3, [])


def test_a_squeeze_survives_the_batches_of_one_that_sharding_makes(ranks):
    outputs, warned = ranks.run(run, loader(14, 2), report=torch.squeeze)[0]
    assert (outputs.tolist(), warned) == (list(range(14)), [])


def squeezed_list(ids):
    return ids.squeeze().tolist()


def test_so_does_a_list_made_of_a_squeezed_tensor(ranks):
    assert ranks.run(run, loader(14, 2), report=squeezed_list)[0] == (list(range(14)), [])


@pytest.mark.parametrize("strategy", ["ours", "stock"])
def test_a_loader_that_drops_a_batch_gets_a_warning_on_that_rank(ranks, strategy):
    results = ranks.run(run, Dropping(range(9)), strategy)
    first, (warning,), last = (warned for _, warned in results)
    assert (first, last, "fewer batches than its sampler" in warning) == ([], [], True)


def doubled(ids):
    return {"id": ids, "twice": ids.repeat(2)}


def sometimes_nothing(ids):
    return None if 1 in ids else ids


def test_rows_that_match_no_samples_are_not_ordered_silently(ranks):
    outputs, (warning,) = ranks.run(run, loader(6), report=doubled)[0]
    assert outputs["id"].tolist() == list(range(6))
    assert outputs["twice"].tolist() == [0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 4, 5]
    assert 'outputs["twice"] do not match the samples' in warning


def test_a_step_may_return_nothing(ranks):
    outputs, _ = ranks.run(run, loader(9), report=sometimes_nothing)[0]
    assert outputs.tolist() == list(range(2, 9))


@pytest.mark.parametrize(("strategy", "stage"), [("ours", "predict"), ("stock", "test")])
def test_a_dataset_of_whole_batches_keeps_its_order(ranks, strategy, stage):
    results = ranks.run(run, ready_batches(), strategy, stage)
    assert_same(results, [(per_sample(torch.arange(10)), [])] * 3)


def predict_shuffled(strategy, seeds):
    torch.manual_seed(seeds[dist.get_rank()])
    outputs, warned = run(loader(7, shuffle=True), strategy, "predict")
    return sorted(outputs["id"].tolist()), warned


def test_ranks_that_shuffle_apart_get_a_warning(ranks):
    (_, (warning,)), *_ = ranks.run(predict_shuffled, "stock", [0, 1, 2])
    assert "each rank shuffles the loader in its own way" in warning
    for strategy, seeds in ("stock", [0, 0, 0]), ("ours", [0, 1, 2]):
        assert ranks.run(predict_shuffled, strategy, seeds) == [(list(range(7)), [])] * 3


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def backwards_loader():
    return DataLoader(range(7), batch_sampler=Backwards(range(7), 2, False))


@pytest.mark.parametrize(
    ("make_loader", "strategy"),
    [(lambda: DataLoader(Stream(), 2), "ours"), (backwards_loader, "stock")],
)
def test_an_unknown_order_warns_unless_ids_decide(ranks, make_loader, strategy):
    (outputs, warned), *others = ranks.run(run, make_loader(), strategy)
    assert outputs["id"].tolist() in ([4, 0, 3, 1, 2, 6, 5, 0], [6, 0, 3, 0, 1, 4, 1, 2, 5])
    assert ["order cannot be known" in text for text in warned] == [True]
    assert [warned for _, warned in others] == [[], []]
    results = ranks.run(run, make_loader(), strategy, id_key="name")
    assert_same(results, [(per_sample(torch.arange(7)), [])] * 3)


def of_both(batch):
    return torch.stack(batch, 1)


def run_combined(sizes, strategy="ours"):
    combined = CombinedLoader([loader(size) for size in sizes], "min_size")
    return run(combined, strategy, report=of_both)


def test_combined_loaders_have_an_order_if_their_layouts_are_equal(ranks):
    outputs, warned = ranks.run(run_combined, [7, 7])[0]
    assert (outputs[:, 0].tolist(), warned) == (list(range(7)), [])
    outputs, (warning,) = ranks.run(run_combined, [6, 12], "stock")[0]
    assert outputs[:, 0].tolist() == [0, 3, 1, 4, 2, 5]
    assert "order cannot be known" in warning


def in_pairs(ids):
    return {"pair": ids // 2, "id": ids}


@pytest.mark.parametrize("strategy", ["ours", "stock", None])
def test_the_first_of_each_id_is_the_one_that_one_process_meets_first(ranks, strategy):
    outputs, _ = ranks.run(run, loader(7), strategy, report=in_pairs, id_key="pair")[0]
    assert outputs["id"].tolist() == [0, 2, 4, 6]


def test_outputs_are_copied_as_they_arrive():
    tensor, array = torch.zeros(2, dtype=torch.int64), np.zeros(2)

    def reuse(ids):
        array[:] = tensor.copy_(ids).numpy()
        return tensor, array

    outputs, _ = run(loader(4), report=reuse)
    assert outputs[0].tolist() == outputs[1].tolist() == [0, 1, 2, 3]


def unpackable_at_four(ids):
    return {"id": ids, "extra": object() if 4 in ids else None}


def ragged(ids):
    return torch.ones(len(ids), int(ids[0]) // 6 + 1)


def ids_of_nan(ids):
    return {"id": ids * torch.nan}


def ids_of_tensors(ids):
    return {"id": list(ids)}


def later_no_id(ids):
    return {"other" if 14 in ids else "id": ids}


def fail(size, report, **options):
    error = error_of(run, loader(size), report=report, **options)
    assert_same(run(loader(4))[0], per_sample(torch.arange(4)))
    return error


@pytest.mark.parametrize(
    ("size", "report", "options", "kind", "words"),
    [
        (10**5, per_sample, {"keys": ["nome"]}, ValueError, "keys names ['nome'], but the step"),
        (10**5, with_a_loss, {"id_key": "first"}, ValueError, "one number or string for each row"),
        (10**5, ragged, {"id_key": "id"}, TypeError, "id_key needs the step to return a dict"),
        (10**5, unpackable_at_four, {}, TypeError, 'rank 2: outputs["extra"] cannot be gathered'),
        (10**5, ids_of_nan, {"id_key": "id"}, ValueError, "holds NaN or None"),
        (10**5, ids_of_tensors, {"id_key": "id"}, TypeError, "a list of numbers or strings"),
        (10**5, later_no_id, {"id_key": "id"}, ValueError, "rank 1: id_key names ['id']"),
        (7, per_sample, {"dst": 3}, ValueError, "dst must be a rank below 3"),
        (12, ragged, {}, GatherMismatchError, "wrap samples of different sizes in Rows"),
    ],
)
def test_bad_outputs_raise_on_every_rank(ranks, size, report, options, kind, words):
    assert words in the_same_error(ranks.run(fail, size, report, **options), kind)


def test_result_says_why_it_has_nothing():
    with pytest.raises(RuntimeError, match="on_outputs_gathered"):
        GatherOutputs().result("test")
    with pytest.raises(ValueError, match="stage must be one of"):
        GatherOutputs().result("train")
    with pytest.raises(ValueError, match="stages must be among"):
        GatherOutputs("val")
    with pytest.raises(ValueError, match="keys must name at least one"):
        GatherOutputs(keys=[])


def test_a_run_with_no_batch_leaves_no_stale_result():
    callback = GatherOutputs()
    trainer = make_trainer(callbacks=[callback])
    trainer.test(Reporter(), loader(3))
    trainer.test(Reporter(), loader(0))
    with pytest.raises(RuntimeError, match="No test epoch has finished"):
        callback.result("test")
