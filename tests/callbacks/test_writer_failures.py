import contextlib
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_gather.callbacks import GatherPredictionWriter
from lightning_gather.callbacks._files import _final_write
from tests.callbacks.models import Reporter, loader, read, write
from tests.checks import error_of, the_same_error
from tests.trainers import make_trainer

resource = pytest.importorskip("resource")


def never(ids):
    raise AssertionError("a batch ran")


@pytest.mark.parametrize(
    ("path", "words"), [("a.csv", "must end in .parquet or .npy"), ("memory://*.npy", "pattern")]
)
def test_a_path_of_the_wrong_kind_is_refused(path, words):
    with pytest.raises(ValueError, match=words):
        GatherPredictionWriter(path)


@pytest.mark.parametrize(
    ("path", "loaders", "scratch", "words"),
    [
        ("file/a.npy", 1, ".", "Cannot write"),
        ("folder_1.npy", 1, ".", "is a folder or a device"),
        ("folder.npy", 2, ".", "is a folder or a device"),
        ("a.npy", 1, "file/below", "Not a directory"),
    ],
)
def test_paths_are_checked_before_the_first_batch(ranks, tmp_path, path, loaders, scratch, words):
    (tmp_path / "file").touch()
    (tmp_path / "folder_1.npy").mkdir()
    arguments = write, tmp_path / path, [loader(7)] * loaders
    errors = ranks.run(error_of, *arguments, report=never, scratch_dir=tmp_path / scratch)
    assert words in the_same_error(errors, (ValueError, OSError))


def test_a_fit_does_not_run_ahead_of_a_path_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    trainer = make_trainer(callbacks=[GatherPredictionWriter(tmp_path / "file" / "a.npy")])
    with pytest.raises(OSError, match="Cannot write"):
        trainer.fit(Reporter(), loader(2))
    assert trainer.global_step == 0


def write_without_pyarrow_on_rank_two(folder):
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 2:
            stack.enter_context(mock.patch.dict(sys.modules, pyarrow=None))
            sys.modules.pop("lightning_gather.callbacks._files._parquet", None)
        write(folder / "a.npy", loader(7), keys="id")
        return error_of(write, folder / "a.parquet", loader(7), report=never)


def test_only_parquet_needs_the_extra_and_asks_before_the_first_batch(ranks, tmp_path):
    errors = ranks.run(write_without_pyarrow_on_rank_two, tmp_path)
    assert 'pip install "lightning-gather[parquet]"' in the_same_error(errors, ImportError)
    assert os.listdir(tmp_path) == ["a.npy"]


def wide(ids):
    return torch.rand(len(ids), 2**14)  # 64 KiB a row


def write_to_a_small_disk(path, sizes, rank, room):
    """The system refuses a real write, once a file of one rank passes ``room`` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    steps = []
    try:
        if dist.get_rank() == rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        loaders = [loader(size) for size in sizes]
        error = error_of(write, path, loaders, report=lambda ids: steps.append(1) or wide(ids))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return error, len(steps)


@pytest.mark.parametrize("suffix", [".npy", ".parquet"])
@pytest.mark.parametrize(
    ("sizes", "rank", "words", "steps"),
    [([6, 6000], 1, "Choose another folder with scratch_dir=", 33), ([6, 60], 0, "too large", 11)],
    ids=["while predicting", "in the final write"],
)
def test_a_full_disk_fails_on_all_ranks_and_keeps_the_earlier_files(
    ranks, tmp_path, suffix, sizes, rank, words, steps
):
    path = tmp_path / f"a{suffix}"
    write(path, [loader(2), loader(3)], report=abs)
    earlier = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    errors, taken = zip(*ranks.run(write_to_a_small_disk, path, sizes, rank, 2**21), strict=True)
    message = the_same_error(errors, OSError)
    assert f"failed on rank {rank}" in message
    assert words in message
    assert max(taken) <= steps
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == earlier


def crashing(ids):
    return 1 / 0 if 4 in ids else ids


def test_a_crash_in_a_step_keeps_the_earlier_file_and_the_writer_works_again(tmp_path):
    trainer = make_trainer(callbacks=[GatherPredictionWriter(tmp_path / "a.npy")])
    trainer.predict(Reporter(abs), loader(2))
    with pytest.raises(ZeroDivisionError):
        trainer.predict(Reporter(crashing), loader(9))
    assert (read(tmp_path / "a.npy").tolist(), os.listdir(tmp_path)) == ([0, 1], ["a.npy"])
    trainer.predict(Reporter(abs), loader(3))
    assert read(tmp_path / "a.npy").tolist() == [0, 1, 2]


def die_in_the_final_write(path, rank):
    """The rank's process ends in the third round, when part of the file is written."""
    rounds, least = [], _final_write.least

    def count(reaches):
        rounds.append(reaches)
        if len(rounds) == 3 and dist.get_rank() == rank:
            os._exit(1)
        return least(reaches)

    with mock.patch.multiple(_final_write, least=count, _ROUND_BYTES=2**18):
        return error_of(write, path, loader(30), report=wide)


@pytest.mark.parametrize(("rank", "left_over"), [(0, [".partial"]), (2, [])])
def test_a_rank_that_dies_fails_the_others_and_keeps_the_earlier_file(
    ranks, tmp_path, rank, left_over
):
    path = tmp_path / "a.npy"
    write(path, loader(2), report=abs)
    errors = ranks.run(die_in_the_final_write, path, rank, dying=rank)
    assert ["A rank has died" in str(error) for error in errors if error] == [True, True]
    assert read(path).tolist() == [0, 1]
    assert [file.suffix for file in tmp_path.iterdir() if file != path] == left_over


def of_a_width_by_rank(ids):
    return torch.ones(len(ids), dist.get_rank() + 1)


def test_ranks_that_disagree_on_a_shape_all_raise(ranks, tmp_path):
    errors = ranks.run(error_of, write, tmp_path / "a.npy", loader(7), report=of_a_width_by_rank)
    assert "of shape (1,) and others float32 of shape (2,)" in the_same_error(errors, ValueError)
    assert os.listdir(tmp_path) == []
