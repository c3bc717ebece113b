"""Lists and tuples that hold samples, and those that hold batched columns."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gather import Rows
from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from tests.callbacks.models import Reporter, Stream, loader, read, write
from tests.checks import assert_same, error_of
from tests.trainers import make_trainer, sharding_warnings


def deliver(path, report, loaders, **options):
    """The outputs in memory, the file, and the callbacks' warnings."""
    callbacks = [GatherOutputs(**options), GatherPredictionWriter(path, **options)]
    with sharding_warnings() as warned:
        make_trainer(callbacks=callbacks).predict(Reporter(report), loaders)
    ours = [text for text in warned if text.startswith(("GatherOutputs", "GatherPrediction"))]
    return callbacks[0].result("predict"), read(path), ours


def on_1_and_3_ranks(ranks, tmp_path, *args):
    yield deliver(tmp_path / "one.parquet", *args)
    yield ranks.run(deliver, tmp_path / "three.parquet", *args)[0]


def top_four(ids):
    return {"top": (10 * ids[:, None] + torch.arange(4)).tolist()}


def test_a_square_list_of_lists_holds_samples_and_warns_once(ranks, tmp_path):
    expected = top_four(torch.arange(24))
    for outputs, file, warned in on_1_and_3_ranks(ranks, tmp_path, top_four, loader(24, 4)):
        assert_same([outputs, file], [expected] * 2)
        assert [text.split(":")[0] for text in warned] == [
            "GatherOutputs",
            "GatherPredictionWriter",
        ]
        assert all('outputs["top"] could be samples' in text and "Rows" in text for text in warned)


def settled(ids):
    return {"top": Rows(top_four(ids)["top"]), "views": tuple([ids] * 4)}


def test_rows_and_tuples_settle_it(tmp_path):
    outputs, _, warned = deliver(tmp_path / "a.parquet", settled, loader(8, 4))
    assert_same((outputs, warned), (settled(torch.arange(8)), []))


def as_people_return_them(ids):
    numbers = ids.tolist()
    return {
        "label": tuple(10 * i for i in numbers),
        "maybe": tuple(None if i % 3 == 1 else f"s{i}" for i in numbers),
        "found": [{"boxes": torch.full((i % 3, 4), 1.0 * i), "id": i} for i in numbers],
        "targets": tuple({"id": i} for i in numbers),
        "pipeline": [[{"label": "cat", "score": i / 8}] * (1 + i % 2) for i in numbers],
        "tokens": [torch.arange(i) for i in numbers],
        "rare": [[i] * 3 if i == 5 else None for i in numbers],
    }


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_entry_for_each_sample_is_that_sample(ranks, tmp_path, batch_size):
    expected, batches = as_people_return_them(torch.arange(7)), loader(7, batch_size)
    for outputs, file, warned in on_1_and_3_ranks(ranks, tmp_path, as_people_return_them, batches):
        assert_same((outputs, warned), (expected, []))
        assert file["found"] == [{"boxes": [[i] * 4] * (i % 3), "id": i} for i in range(7)]
        assert file["tokens"] == [list(range(i)) for i in range(7)]
        for name in "label", "maybe", "targets", "pipeline", "rare":
            assert file[name] == list(expected[name])


def batched_columns(ids):
    return {"both": [ids.tolist(), (-ids).tolist()], "heads": [{"x": ids}, {"x": 2 * ids}]}


def test_one_step_on_one_rank_settles_it_for_all(ranks, tmp_path):
    """On three ranks, only the first has a batch whose size is not the lists' length."""
    expected = batched_columns(torch.arange(7))
    for outputs, file, warned in on_1_and_3_ranks(ranks, tmp_path, batched_columns, loader(7, 5)):
        assert_same((outputs, warned), (expected, []))
        assert (list(file), file["both.1"]) == (
            ["both.0", "both.1", "heads.0.x", "heads.1.x"],
            expected["both"][1],
        )


@pytest.mark.parametrize(
    ("report", "warnings"),
    [
        (lambda ids: [ids, -ids], 2),
        (lambda ids: [ids, ids[:, None]], 0),
        (lambda ids: [ids.tolist(), list(map(str, ids))], 0),
    ],
)
def test_two_columns_of_two_samples_stay_columns(tmp_path, report, warnings):
    outputs, file, warned = deliver(tmp_path / "a.parquet", report, loader(4))
    assert_same(outputs, report(torch.arange(4)))
    assert (list(file), len(warned)) == (["prediction.0", "prediction.1"], warnings)


def test_values_of_a_whole_batch_stay_apart(tmp_path):
    def report(ids):
        return {"id": ids, "range": (min(ids).item(), max(ids).item())}

    _, file, _ = deliver(tmp_path / "a.parquet", report, loader(5, 3))
    assert file == {"id": [0, 1, 2, 3, 4], "range.0": [0, 0, 0, 3, 3], "range.1": [2, 2, 2, 4, 4]}


def only_lists(ids):
    return [[i] * 3 for i in ids.tolist()]


def test_a_stream_tells_its_sizes_through_the_batch(ranks, tmp_path):
    stream = DataLoader(Stream(), 2)
    outputs, file, _ = ranks.run(deliver, tmp_path / "a.parquet", only_lists, stream)[0]
    assert outputs == file["prediction"] == [[i] * 3 for i in (4, 0, 3, 1, 2, 6, 5, 0)]


def test_lists_of_one_length_make_an_array(tmp_path):
    write(tmp_path / "a.npy", loader(6, 4), report=top_four)
    assert_same(read(tmp_path / "a.npy"), np.array(top_four(torch.arange(6))["top"]))


def found_objects(ids):
    return [{"image": i} for i in ids.tolist() for _ in range(i)]


def test_a_list_whose_length_varies_is_not_spread_over_columns(ranks, tmp_path):
    arguments = write, tmp_path / "a.parquet", loader(12), "ours", found_objects
    errors = [error_of(*arguments), *ranks.run(error_of, *arguments)]
    assert all("Wrap a list of rows in Rows" in str(error) for error in errors)
