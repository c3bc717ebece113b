"""A value is delivered whole or refused by name: never cut, rounded or retyped."""

import enum
import functools
import math
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_gather.callbacks import GatherOutputs, GatherPredictionWriter
from tests.callbacks.models import Reporter, loader, read, run, write
from tests.checks import assert_same, error_of
from tests.trainers import make_trainer


class Animal(str, enum.Enum):  # whose str() is not its value
    CAT = "cat"
    ELEPHANT = "elephant"


class Level(enum.IntEnum):
    HIGH = 7


def text(draw):
    return "".join(draw.choices("ab\0é😀", k=draw.choice([0, 1, 3, 40]))) + "z"


def one_of(*makers):
    return lambda draw: draw.choice(makers)(draw)


def constant(*values):
    return lambda draw: draw.choice(values)


def near(number):
    return lambda draw: number + draw.randrange(-3, 3)


MISSING = constant(None, math.nan)
# What a sample is, how a batch of them is returned, and the targets that may refuse it.
CASES = {
    "text": (text, list, ""),
    "text array": (text, np.array, ""),
    "text ends in NUL": (one_of(text, constant("a\0")), list, "npy"),
    "hashes": (lambda draw: draw.randbytes(7) + b"\0" + draw.randbytes(7) + b"!", np.array, ""),
    "enums": (constant(*Animal, "dog"), list, ""),
    "int enums": (constant(Level.HIGH, 1), tuple, ""),
    "missing text": (one_of(text, MISSING), list, "npy"),
    "missing objects": (one_of(text, MISSING), functools.partial(np.array, dtype=object), "npy"),
    "missing flags": (one_of(constant(True, False), MISSING), list, "npy"),
    "missing integers": (one_of(near(2**63 - 3), constant(None)), list, "npy"),
    "large integers": (near(2**63), list, ""),
    "large arrays": (near(2**63 + 3), np.array, ""),
    "signed and large": (constant(-1, 2**63), list, "npy parquet"),
    "integers and floats": (constant(3, 2**53, 0.5, math.nan), list, ""),
    "floats would round": (constant(2**53 + 1, 0.5), list, "npy parquet"),
    "small floats": (constant(np.float32(0.1), 2**24 + 1), list, "npy"),
    "text and bytes": (constant("a", b"a"), list, "npy parquet"),
    "flags and numbers": (constant(True, 2), list, "npy parquet"),
    "widening arrays": (
        constant(1, 300, 2**40),
        lambda values: np.array(values, np.min_scalar_type(max(values))),
        "memory npy",
    ),
    "int64 and uint64": (
        constant(1, 2**63 + 1),
        lambda values: np.array(values, np.uint64 if max(values) > 1 else np.int64),
        "memory",
    ),
    "lists": (lambda draw: [near(2**63)(draw) for _ in range(5)], list, ""),
    "ragged": (lambda draw: draw.choices([1, 0.5, None], k=draw.randrange(4)), list, "npy"),
    "records": (
        lambda draw: {"name": one_of(text, MISSING)(draw), "ids": [near(2**63)(draw)] * 5},
        list,
        "npy",
    ),
}


def is_same(actual, expected):
    """Python compares integers with floats exactly. A file may hold null for NaN."""
    if isinstance(expected, dict):
        return is_same(list(actual.items()), list(expected.items()))
    if isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(map(is_same, actual, expected))
    if expected != expected:
        return actual is None or actual != actual
    expected = expected.value if isinstance(expected, enum.Enum) else expected
    expected, actual = (x.item() if isinstance(x, np.generic) else x for x in (expected, actual))
    if type(expected) in (int, float):
        return type(actual) in (int, float) and actual == expected
    return type(actual) is type(expected) and actual == expected


def deliver_drawn_outputs(folder, seed):
    """The cases that went wrong. Those that no target refuses share a run, to save time."""
    draw, wrong = random.Random(seed), []
    size, batch_size = draw.randint(7, 12), draw.randint(1, 3)
    samples = {name: [make(draw) for _ in range(size)] for name, (make, *_) in CASES.items()}

    def attempt(target, names):
        def report(ids):
            return {name: CASES[name][1]([samples[name][i] for i in ids]) for name in names}

        path = folder / f"{seed}.{target}"
        callback = GatherOutputs() if target == "memory" else GatherPredictionWriter(path)
        trainer = make_trainer(callbacks=[callback])
        trainer.predict(Reporter(report), loader(size, batch_size), return_predictions=False)
        found = callback.result("predict") if target == "memory" else read(path)
        return {names[0]: found} if target == "npy" else found

    for target in "memory", "parquet", "npy":
        apart = [name for name, case in CASES.items() if target in case[2] or target == "npy"]
        together = [name for name in CASES if name not in apart]
        for names in filter(None, [together, *([name] for name in apart)]):
            try:
                found = attempt(target, names)
            except (TypeError, ValueError, RuntimeError) as error:
                is_named = names[0] in str(error) or ".npy file" in str(error)
                if not (target in CASES[names[0]][2] and is_named):
                    wrong.append((target, names, str(error)))
            else:
                wrong += [
                    (target, name, found[name], samples[name])
                    for name in names
                    if not is_same(
                        found[name].tolist()
                        if isinstance(found[name], np.ndarray)
                        else found[name],
                        samples[name],
                    )
                ]
    return wrong


@pytest.mark.parametrize("world", [1, 2, 3])
def test_drawn_outputs_arrive_whole_or_are_refused_by_name(ranks, tmp_path, world):
    assert ranks.run(deliver_drawn_outputs, tmp_path, world, world=world) == [[]] * world


def animals(ids):
    return [["cat", "horse", "dog", "elephant"][i] for i in ids]


def test_ranks_with_shorter_strings_do_not_cut_the_others(ranks, tmp_path):
    ranks.run(write, tmp_path / "a.npy", loader(4), report=animals, world=2)
    assert_same(read(tmp_path / "a.npy"), np.array(["cat", "horse", "dog", "elephant"]))


def ids_of_two_types(indices):
    is_unsigned = (dist.get_rank() + indices[0] // 30) % 2
    ids = np.array(
        [2**63 - 1 - i for i in indices.tolist()], np.uint64 if is_unsigned else np.int64
    )
    return {"id": ids, "index": indices}


def test_ids_that_are_signed_in_some_batches_stay_apart(ranks, tmp_path):
    options = {"report": ids_of_two_types, "id_key": "id"}
    ranks.run(write, tmp_path / "a.parquet", loader(100, 10), **options)
    backwards = list(range(99, -1, -1))
    assert read(tmp_path / "a.parquet") == {
        "id": [2**63 - 1 - i for i in backwards],
        "index": backwards,
    }
    outputs, _ = ranks.run(run, loader(100, 10), keys="index", **options)[0]
    assert outputs["index"].tolist() == backwards


def test_ids_of_text_and_of_numbers_are_refused():
    error = error_of(run, loader(2, 1), report=lambda i: {"id": ["a"] if i else [1]}, id_key="id")
    assert "id_key must hold ids of one sortable type" in str(error)


def test_enums_serve_as_ids_and_as_keys(tmp_path):
    def report(ids):
        return {"id": [[Animal.ELEPHANT, Animal.CAT][i] for i in ids], Animal.CAT: ids}

    write(tmp_path / "a.parquet", loader(2), report=report, id_key="id")
    assert read(tmp_path / "a.parquet") == {"id": ["cat", "elephant"], "cat": [1, 0]}


def test_nested_values_widen_and_may_be_missing(tmp_path):
    steps = [
        {"a": None, "b": [{"x": np.int8([1])}], "c": torch.tensor([math.nan]).double(), "d": [{}]},
        {"a": torch.ones(1, 2), "b": [None], "c": ["text"], "d": [{}]},
        {"a": None, "b": [{"x": np.float32([0.5]), "y": "new"}], "c": [math.nan], "d": [{}]},
    ]
    write(tmp_path / "a.parquet", loader(3, 1), report=lambda ids: steps[ids])
    assert read(tmp_path / "a.parquet") == {
        "a": [None, [1, 1], None],
        "b": [{"x": [1], "y": None}, None, {"x": [0.5], "y": "new"}],
        "c": [None, "text", None],
        "d": [None] * 3,
    }


def test_a_masked_array_is_refused_in_any_step(tmp_path):
    def report(ids):
        return {"a": np.ma.masked_equal(ids.numpy(), 5) if 5 in ids else ids.numpy()}

    error = error_of(write, tmp_path / "a.npy", loader(8), report=report)
    assert 'outputs["a"] cannot be gathered' in str(error)


def test_a_tensordict_is_a_mapping(tmp_path):
    tensordict = pytest.importorskip("tensordict")

    def report(ids):
        return tensordict.TensorDict({"id": ids, "inner": {"twice": 2 * ids}}, [len(ids)])

    assert run(loader(5), report=report, id_key="id")[0]["inner"]["twice"].tolist() == [
        0,
        2,
        4,
        6,
        8,
    ]
    write(tmp_path / "a.parquet", loader(3), report=report)
    assert read(tmp_path / "a.parquet") == {"id": [0, 1, 2], "inner.twice": [0, 2, 4]}


def test_one_long_text_widens_the_file_and_not_the_memory(tmp_path):
    texts = ["x" * 20_000, *map(str, range(999))]

    def report(ids):
        return {"id": [texts[i] for i in ids]}

    write(tmp_path / "a.npy", loader(1), report=abs)  # so that no import is counted
    tracemalloc.start()
    try:
        write(tmp_path / "a.npy", loader(1000, 500), report=report, id_key="id")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * 2**20  # of 76 MiB in the file
    assert read(tmp_path / "a.npy").tolist() == sorted(texts)
