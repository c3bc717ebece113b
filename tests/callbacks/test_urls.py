import io
import os
import pathlib
import re
from unittest import mock

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from lightning_gather.callbacks import GatherPredictionWriter
from lightning_gather.callbacks._files import _final_write
from tests.callbacks.models import loader, read, write
from tests.checks import error_of


def stored(folder):
    """The files in this process's ``memory://``, by name."""
    system = fsspec.filesystem("memory")
    return {os.path.basename(path): system.cat(path) for path in system.find(folder)}


def in_pairs(ids):
    return {"id": ids // 2, "index": ids}


def write_to_memory(folder):
    write(f"{folder}/a.parquet", [loader(7), loader(3)], keys="id")
    write(f"{folder}/b.npy", loader(7), keys="id")
    write(f"{folder}/c.npy", loader(7), report=in_pairs, keys="index", id_key="id")
    return stored(folder)


def test_only_the_first_rank_touches_the_store(ranks, tmp_path):
    files, *others = ranks.run(write_to_memory, f"memory://{tmp_path.name}")
    assert (sorted(files), others) == (["a_0.parquet", "a_1.parquet", "b.npy", "c.npy"], [{}, {}])
    assert pq.read_table(io.BytesIO(files["a_0.parquet"]))["id"].to_pylist() == list(range(7))
    assert np.load(io.BytesIO(files["b.npy"])).tolist() == list(range(7))
    assert np.load(io.BytesIO(files["c.npy"])).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("name", "id_key"), [("a.npy", None), ("a.npy", "id"), ("a.parquet", "id")]
)
def test_an_upload_never_seeks(tmp_path, name, id_key):
    """An object store's files cannot."""

    def seek(file, *position):
        assert not file.path.endswith(".partial")
        return io.BytesIO.seek(file, *position)

    folder = f"memory://{tmp_path.name}"
    with mock.patch.object(MemoryFile, "seek", seek):
        write(f"{folder}/{name}", loader(7), report=in_pairs, keys="id", id_key=id_key)
    assert list(stored(folder)) == [name]


def test_a_failure_leaves_the_earlier_object_and_nothing_else(tmp_path, monkeypatch):
    folder = f"memory://{tmp_path.name}"
    write(f"{folder}/a.npy", loader(2), keys="id")
    earlier = stored(folder)
    monkeypatch.setattr(_final_write, "sort", mock.Mock(side_effect=OSError("gone")))
    assert "gone" in str(error_of(write, f"{folder}/a.npy", loader(7), keys="id"))
    assert stored(folder) == earlier


def test_a_file_url_is_a_local_path(ranks, tmp_path):
    ranks.run(write, f"file://{tmp_path}/new/a.npy", loader(7), keys="id")
    assert read(tmp_path / "new/a.npy").tolist() == list(range(7))
    assert os.listdir(tmp_path / "new") == ["a.npy"]


def test_an_unknown_protocol_is_refused_before_the_first_batch():
    error = error_of(write, "no-such-protocol://a.npy", loader(2), report=lambda ids: 1 / 0)
    assert "no-such-protocol" in str(error)


@pytest.mark.parametrize("url", ["s3://b/a.npy", "simplecache::gs://b/a.npy"])
def test_a_url_never_becomes_a_local_folder(url):
    for path in (pathlib.Path(url), pathlib.Path(url).absolute()):
        with pytest.raises(ValueError, match="Pass the URL as a string"):
            GatherPredictionWriter(path)
    with pytest.raises(ValueError, match=r"scratch_dir .* made from a URL"):
        GatherPredictionWriter("a.npy", scratch_dir=url)


def test_a_store_that_cannot_move_is_refused_before_the_first_batch(tmp_path):
    folder = f"memory://{tmp_path.name}"
    with mock.patch.object(MemoryFileSystem, "cp_file", side_effect=PermissionError("no reading")):
        error = error_of(write, f"{folder}/a.npy", loader(2), report=lambda ids: 1 / 0)
    assert (str(error), stored(folder)) == (f"Cannot write {folder}/a.npy: no reading.", {})


@pytest.mark.parametrize(
    ("protocol", "owner", "name"), [("memory", MemoryFileSystem, "mv"), ("file", os, "replace")]
)
def test_a_failed_move_keeps_its_file_and_stops_no_other(tmp_path, protocol, owner, name):
    move = getattr(owner, name)

    def refuse_the_first(*args):
        if str(args[-1]).endswith("a_0.npy"):
            raise PermissionError("refused")
        move(*args)

    folder = f"{protocol}://{tmp_path}"
    with mock.patch.object(owner, name, refuse_the_first):
        error = error_of(write, f"{folder}/a.npy", [loader(7), loader(3)], keys="id")
    (kept,) = re.findall(r"kept as (\S+), .*refused", str(error))
    for url, rows in ((kept, 7), (f"{folder}/a_1.npy", 3)):
        with fsspec.open(url) as file:
            assert np.load(file).tolist() == list(range(rows))
