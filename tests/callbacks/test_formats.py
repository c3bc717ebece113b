"""The files are a stored format: these names and types must not change."""

import collections
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_gather import Rows
from lightning_gather.callbacks._files import _parquet
from tests.callbacks.models import loader, read, write
from tests.checks import assert_same

Pair = collections.namedtuple("Pair", "left right")
FLOATS, INTEGERS = pa.list_(pa.float32()), pa.list_(pa.int64())


def by_step(*outputs):
    """Batches of one sample, and what each step returns."""
    return {"loaders": loader(len(outputs), 1), "report": lambda ids: outputs[int(ids)]}


def test_the_columns_of_parquet(tmp_path):
    detections = {"boxes": torch.ones(2, 1), "labels": ["a", "b"], "score": torch.tensor(0.5)}
    nothing = {"boxes": torch.empty(0), "labels": [], "score": None}
    columns = {  # name: the output of two steps, the type, the values
        "flag": ([torch.tensor([True]), torch.tensor([False])], pa.bool_(), [True, False]),
        "small": ([np.int8([1]), np.int8([2])], pa.int8(), [1, 2]),
        "half": ([torch.ones(1).half()] * 2, pa.float32(), [1, 1]),
        "brain": ([torch.ones(1, 1).bfloat16()] * 2, pa.list_(pa.float32(), 1), [[1], [1]]),
        "image": (
            [torch.arange(4).view(1, 2, 2).mT] * 2,
            pa.list_(pa.list_(pa.int64(), 2), 2),
            [[[0, 2], [1, 3]]] * 2,
        ),
        "padded": ([torch.ones(1, 1), torch.ones(1, 2)], FLOATS, [[1], [1, 1]]),
        "no_width": ([torch.ones(1, 0), torch.ones(1, 1)], FLOATS, [[], [1]]),
        "text": ([("é",), np.array(["long"])], pa.string(), ["é", "long"]),
        "raw": ([[b"\0"], [b""]], pa.binary(), [b"\0", b""]),
        "widened": ([[1], [0.5]], pa.float64(), [1, 0.5]),
        "late": ([None, ["x"]], pa.string(), [None, "x"]),
        "tokens": ([Rows([[]]), Rows([[1, 2]])], INTEGERS, [[], [1, 2]]),
        "found": (
            [Rows([nothing]), Rows([detections])],
            pa.struct(
                {"boxes": pa.list_(FLOATS), "labels": pa.list_(pa.string()), "score": pa.float32()}
            ),
            [
                {"boxes": [], "labels": [], "score": None},
                {"boxes": [[1], [1]], "labels": ["a", "b"], "score": 0.5},
            ],
        ),
    }
    steps = [{name: column[0][step] for name, column in columns.items()} for step in (0, 1)]
    write(tmp_path / "a.parquet", **by_step(*steps))
    table = pq.read_table(tmp_path / "a.parquet")
    assert {name: (table[name].type, table[name].to_pylist()) for name in table.column_names} == {
        name: column[1:] for name, column in columns.items()
    }
    group = pq.read_metadata(tmp_path / "a.parquet").row_group(0).to_dict()
    packing = {(leaf["physical_type"], leaf["compression"]) for leaf in group["columns"]}
    assert {kind for kind, codec in packing if codec != "SNAPPY"} == {"FLOAT", "DOUBLE"}
    assert ("FLOAT", "SNAPPY") not in packing


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (lambda ids: ids, {"prediction": [0, 1, 2]}),
        (lambda ids: (ids, [ids]), {"prediction.0": [0, 1, 2], "prediction.1.0": [0, 1, 2]}),
        (lambda ids: Pair(ids, {7: ids}), {"left": [0, 1, 2], "right.7": [0, 1, 2]}),
        (lambda ids: {"id": ids, "sum": ids.sum()}, {"id": [0, 1, 2], "sum": [1, 1, 2]}),
        (lambda ids: {"id": ids, "model": "v1"}, {"id": [0, 1, 2], "model": ["v1"] * 3}),
        (lambda ids: ids.squeeze(), {"prediction": [0, 1, 2]}),
        (
            lambda ids: Rows(np.ones((1, i), int) if i else None for i in ids.tolist()),
            {"prediction": [None, [[1]], [[1, 1]]]},
        ),
    ],
)
def test_names_and_values_per_batch(tmp_path, report, expected):
    write(tmp_path / "a.parquet", loader(3), report=report)
    assert read(tmp_path / "a.parquet") == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([torch.ones(1, 2, 3).half()] * 2, np.ones((2, 2, 3), np.float16)),
        ([torch.ones(1).bfloat16()] * 2, np.ones(2, np.float32)),
        ([torch.tensor([1j]).conj()] * 2, np.complex64([-1j, -1j])),
        ([{"name": ["a"]}, {"name": ["long"]}], np.array(["a", "long"])),
        ([torch.ones(1, 0)] * 2, np.ones((2, 0), np.float32)),
    ],
)
def test_the_array_of_npy(tmp_path, steps, expected):
    write(tmp_path / "a.npy", **by_step(*steps))
    assert_same(np.load(tmp_path / "a.npy", allow_pickle=False), expected)


@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
def test_outputs_are_copied_as_they_arrive(tmp_path, name):
    reused = torch.zeros(2, dtype=torch.int64)
    write(tmp_path / name, loader(4), report=lambda ids: {"id": reused.copy_(ids)}, id_key="id")
    written = read(tmp_path / name)
    assert list(written["id"] if name == "a.parquet" else written) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "steps", "words"),
    [
        ("a.npy", [{"a": [1], "b": [1]}], "holds one array, but the step returned ['a', 'b']"),
        ("a.npy", [Rows([torch.ones(2)])], "is a Rows or holds other values"),
        ("a.npy", [[None]], "is a Rows or holds other values"),
        ("a.npy", [[1, "a"]], "is a Rows or holds other values"),
        ("a.npy", [torch.ones(1), np.ones(1)], "float32 of shape () and others float64"),
        ("a.parquet", [{"a": [1], "b": [1, 2]}], "there are 1 in a, 2 in b"),
        ("a.parquet", [{"a": {"b": [1]}, "a.b": [1]}], "both be the column 'a.b'"),
        ("a.parquet", [{"a": torch.tensor([1j])}], "cannot hold the column 'a': it is complex"),
        ("a.parquet", [{"a": [1, "x"]}], "cannot hold the column 'a'"),
        ("a.parquet", [{"a": [1]}, {"a": ["x"]}], "must keep its type"),
        ("a.parquet", [Rows([torch.ones(1), torch.ones(1, 1)])], "number of dimensions"),
        ("a.parquet", [{"a": object()}], 'outputs["a"] cannot be gathered'),
    ],
)
def test_what_a_file_cannot_hold_is_named(tmp_path, name, steps, words):
    with pytest.raises((TypeError, ValueError)) as caught:
        write(tmp_path / name, **by_step(*steps))
    assert words in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def real_tokens(ids):
    states = ids[:, None, None] + torch.arange(12.0).view(4, 3)
    return Rows(row[: i % 5].bfloat16() for i, row in zip(ids.tolist(), states, strict=True))


def test_embeddings_for_each_token_are_stored_without_padding(ranks, tmp_path):
    ranks.run(write, tmp_path / "a.parquet", loader(11), "ours", real_tokens)
    column = pq.read_table(tmp_path / "a.parquet")["prediction"]
    assert column.type == pa.list_(FLOATS)
    assert column.to_pylist() == [row.tolist() for row in real_tokens(torch.arange(11))]


@pytest.mark.parametrize(("most", "groups"), [(_parquet._MOST_ROW_GROUPS, 100), (8, 8)])
def test_row_groups_grow_so_that_their_number_fits_in_16_bits(monkeypatch, most, groups):
    assert most < 2**15
    monkeypatch.setattr(_parquet, "_ROW_GROUP_BYTES", 1)
    monkeypatch.setattr(_parquet, "_MOST_ROW_GROUPS", most)
    format, file = _parquet.Parquet(), io.BytesIO()
    table = format.encode({"id": np.arange(100)})
    with format.writing(file, len(table)) as append:
        for row in range(len(table)):
            append(table[row : row + 1])
    assert (pq.read_metadata(file).num_row_groups, pq.read_table(file)) == (groups, table)
