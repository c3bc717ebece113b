import io
import os
from unittest import mock

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFile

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
