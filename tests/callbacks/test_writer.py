import contextlib
import os
import random
import stat
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_gather.callbacks import GatherPredictionWriter, _writer
from lightning_gather.callbacks._files import _final_write, _runs, _spool
from tests.callbacks.models import Reporter, Stream, loader, read, ready_batches, write
from tests.checks import algorithms_of, assert_same
from tests.trainers import make_trainer


def table(ids):
    """What a Parquet file of ``per_sample`` holds."""
    return {
        "id": list(ids),
        "name": [f"n{i}" for i in ids],
        "nested.0": [i * 0.5 for i in ids],
        "nested.1": [[1.0] * i for i in ids],
    }


@pytest.mark.parametrize(
    ("strategy", "size", "batch_size"),
    [("stock", 7, 2), ("stock", 7, 1), ("ours", 7, 2), ("ours", 7, 1), ("ours", 2, 4)],
)
def test_each_sample_once_and_in_order(ranks, tmp_path, strategy, size, batch_size):
    assert ranks.run(write, tmp_path / "a.parquet", loader(size, batch_size), strategy) == [[]] * 3
    assert read(tmp_path / "a.parquet") == table(range(size))
    assert os.listdir(tmp_path) == ["a.parquet"]


def test_one_device_and_a_new_folder(tmp_path):
    assert write(tmp_path / "new" / "a.parquet", loader(7)) == []
    assert read(tmp_path / "new" / "a.parquet") == table(range(7))


def write_with_a_padding_sampler(path):
    return write(
        path, loader(7, sampler=torch.utils.data.DistributedSampler(range(7), shuffle=False))
    )


def test_the_padding_of_a_users_sampler_is_dropped(ranks, tmp_path):
    ranks.run(write_with_a_padding_sampler, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == table(range(7))


@pytest.mark.parametrize("strategy", ["ours", "stock"])
def test_a_dataset_of_whole_batches_keeps_its_order(ranks, tmp_path, strategy):
    assert ranks.run(write, tmp_path / "a.parquet", ready_batches(), strategy) == [[]] * 3
    assert read(tmp_path / "a.parquet") == table(range(10))


def write_apart(folder):
    """Only rank 0 can see the path's folder, and each rank has a scratch folder of its own."""
    own = folder / str(dist.get_rank())
    write(own / "out" / "a.parquet", loader(7))
    write(own / "out" / "b.npy", loader(7), keys="id", scratch_dir=own / "scratch")
    return sorted(str(path.relative_to(own)) for path in own.rglob("*"))


def test_no_shared_file_system_is_needed(ranks, tmp_path):
    first, *others = ranks.run(write_apart, tmp_path)
    assert (first, others) == (["out", "out/a.parquet", "out/b.npy", "scratch"], [["scratch"]] * 2)
    assert read(tmp_path / "0/out/a.parquet") == table(range(7))
    assert_same(read(tmp_path / "0/out/b.npy"), np.arange(7))


def write_as_on_gpus(path):
    with algorithms_of("nccl"):
        write(path, [loader(7), loader(4)])


def test_each_loader_gets_a_file(ranks, tmp_path):
    ranks.run(write_as_on_gpus, tmp_path / "a.parquet", world_backend="cpu:gloo")
    assert sorted(os.listdir(tmp_path)) == ["a_0.parquet", "a_1.parquet"]
    assert [read(tmp_path / f"a_{i}.parquet") for i in (0, 1)] == [table(range(n)) for n in (7, 4)]


def test_an_unknown_order_warns_unless_ids_decide(ranks, tmp_path):
    path, stream = tmp_path / "a.parquet", DataLoader(Stream(), 2)
    (warning,), *others = ranks.run(write, path, stream)
    assert ("order cannot be known" in warning, others) == (True, [[], []])
    assert read(path) == table([4, 0, 3, 1, 2, 6, 5, 0])
    assert ranks.run(write, path, stream, id_key="name") == [[]] * 3
    assert read(path) == table(range(7))


def without_ten(ids):
    return {"id": ids[ids != 10]}


def test_rows_that_match_no_samples_are_not_ordered_silently(ranks, tmp_path):
    path = tmp_path / "a.npy"
    (warning,), *_ = ranks.run(write, path, loader(12), report=without_ten)
    assert "do not match the samples" in warning
    assert read(path).tolist() == [0, 3, 6, 9, 1, 4, 7, 2, 5, 8, 11]
    assert ranks.run(write, path, loader(12), report=without_ten, id_key="id") == [[]] * 3
    assert read(path).tolist() == [*range(10), 11]


@pytest.mark.parametrize(
    ("size", "report"), [(0, abs), (3, lambda ids: None), (3, lambda i: i[:0])]
)
def test_without_rows_an_earlier_file_stays_and_a_warning_says_so(tmp_path, size, report):
    write(tmp_path / "a.npy", loader(2), report=abs)
    (warning,) = write(tmp_path / "a.npy", loader(size), report=report)
    assert "no step returned a row" in warning
    assert (read(tmp_path / "a.npy").tolist(), os.listdir(tmp_path)) == ([0, 1], ["a.npy"])


def test_a_replaced_file_keeps_its_mode_and_the_link_to_it(tmp_path):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    write(tmp_path / "link.npy", loader(2), report=abs)
    assert read(tmp_path / "real.npy").tolist() == [0, 1]
    assert stat.S_IMODE((tmp_path / "real.npy").stat().st_mode) == 0o600


@contextlib.contextmanager
def tiny_buffers(chunk_bytes, runs):
    """A few rows then take every path that terabytes would."""
    with (
        mock.patch.object(_spool, "_SORTED_AT_ONCE_BYTES", 1),
        mock.patch.multiple(_runs, _CHUNK_BYTES=chunk_bytes, _RUNS_IN_A_MERGE=runs),
    ):
        yield


def write_random_cases(folder):
    draw, wrong = random.Random(0), []
    for case in range(8):
        size = draw.randint(3, 60)
        labels = [draw.randrange(draw.choice([3, size, 10**6])) for _ in range(size)]
        if case % 8 == 7:
            labels.sort()
        labels = [f"k{label}" for label in labels] if case % 3 == 0 else labels
        id_key, suffix = "label" if case % 4 else None, draw.choice(["npy", "parquet"])
        path = folder / f"{case}.{suffix}"

        def report(ids, labels=labels):
            return {"label": [labels[i] for i in ids], "id": ids}

        with (
            tiny_buffers(draw.choice([1, 100, 1000]), runs=draw.randint(2, 4)),
            mock.patch.object(_final_write, "_ROUND_BYTES", draw.choice([300, 2000])),
        ):
            write(path, loader(size, draw.randint(1, 7)), report=report, keys="id", id_key=id_key)
        expected = [labels.index(label) for label in sorted(set(labels))] if id_key else range(size)
        written = read(path)
        if list(written["id"] if isinstance(written, dict) else written) != list(expected):
            wrong.append(case)
    return wrong


def test_random_cases_with_many_runs_levels_and_rounds(ranks, tmp_path):
    assert ranks.run(write_random_cases, tmp_path) == [[]] * 3


def test_memory_is_bounded_even_for_the_ids(tmp_path, monkeypatch):
    """In one process, since stopping tracemalloc beside gloo's threads can crash Python."""

    def report(steps):  # 16 MiB in all, of which the ids are half
        ids = (np.arange(2**14) + 2**14 * int(steps)) * 7919 % 2**20
        return {"id": ids, "value": ids}

    monkeypatch.setattr(_spool, "_SORTED_AT_ONCE_BYTES", 2**19)
    monkeypatch.setattr(_runs, "_CHUNK_BYTES", 2**15)
    monkeypatch.setattr(_runs, "_RUNS_IN_A_MERGE", 8)
    monkeypatch.setattr(_final_write, "_ROUND_BYTES", 2**20)
    write(tmp_path / "a.npy", loader(1), report=abs)  # so that no import is counted
    tracemalloc.start()
    try:
        write(tmp_path / "a.npy", loader(64, 1), report=report, keys="value", id_key="id")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**23
    assert np.array_equal(read(tmp_path / "a.npy"), np.arange(2**20))


@pytest.mark.parametrize("has_bar", [False, True])
def test_a_long_write_shows_progress(tmp_path, monkeypatch, capsys, has_bar):
    writer = GatherPredictionWriter(tmp_path / "a.npy")
    trainer = make_trainer(callbacks=[writer], enable_progress_bar=has_bar)
    trainer.predict(Reporter(abs), loader(10))
    assert "Writing" not in "".join(capsys.readouterr())
    monkeypatch.setattr(_writer, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(_final_write, "_ROUND_BYTES", 100)
    trainer.predict(Reporter(abs), loader(10))
    shown = "".join(capsys.readouterr()).replace("\n", "")
    assert "50% of 10 rows" in shown
    assert "100% of 10 rows" in shown


def test_a_large_prediction_that_lightning_keeps_too_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "_WORTH_A_WARNING_BYTES", 50)
    assert write(tmp_path / "a.parquet", loader(9)) == []
    trainer = make_trainer(callbacks=[GatherPredictionWriter(tmp_path / "a.npy")])
    with pytest.warns(UserWarning, match="return_predictions=False"):
        assert len(trainer.predict(Reporter(abs), loader(9))) == 5
