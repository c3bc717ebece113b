import enum
import math

import numpy as np
import pytest
import torch

from lightning_gather._tree import copy_ids, first_of_each_id, read_ids
from tests.checks import assert_same

CPU = torch.device("cpu")
GRID = torch.arange(4).view(2, 2)


class Animal(str, enum.Enum):
    CAT = "cat"


@pytest.mark.parametrize(
    "ids",
    [GRID, GRID.int().numpy(), GRID.tolist(), list(GRID), list(GRID.numpy()), range(4)],
    ids=lambda ids: type(ids).__name__,
)
def test_integers_in_every_form(ids):
    assert_same(read_ids(ids, "ids", (2, 2), CPU), torch.arange(4))


def test_strings_keep_their_value():
    for ids in ([Animal.CAT, "a\0"], np.array(["cat", "a\0"], dtype=object)):
        assert_same(read_ids(ids, "ids", (2,), CPU, strings=True), ["cat", "a\0"])


def test_no_ids_need_no_dtype():
    assert_same(read_ids(torch.empty(0), "ids", (0, 3), CPU), torch.arange(0))
    assert read_ids((), "ids", (0,), CPU, strings=True) == []


@pytest.mark.parametrize(
    ("ids", "kind", "words"),
    [
        (None, TypeError, "ids must hold integers, but got a NoneType"),
        (["x", "y"], TypeError, "ids must hold integers, all of one kind, but got str"),
        (torch.ones(2), TypeError, "but got torch.float32"),
        (np.ones(2), TypeError, "but got float"),
        ([1, 2**63], ValueError, "must fit in int64"),
        ([1], ValueError, r"ids has 1 entries for 2 rows. ids must have shape \(2,\)"),
        ([[1], [2]], ValueError, r"but got shape \(2, 1\)"),
    ],
)
def test_bad_ids(ids, kind, words):
    with pytest.raises(kind, match=words):
        read_ids(ids, "ids", (2,), CPU)


def test_sorting_rounds_nothing():
    assert first_of_each_id([2**63 + 1, -1, 2**63, -1], "ids").tolist() == [1, 2, 0]
    assert first_of_each_id(torch.tensor([2.5, 1, 2.5]).bfloat16(), "ids").tolist() == [1, 0]


@pytest.mark.parametrize("check", [copy_ids, first_of_each_id])
def test_ids_that_cannot_be_sorted(check):
    for ids, kind, words in [
        ([1, None], ValueError, "holds NaN or None"),
        (torch.tensor([math.nan]), ValueError, "holds NaN or None"),
        ([1, "a"], TypeError, "one sortable type"),
        (GRID, ValueError, "one number or string for each row"),
    ]:
        with pytest.raises(kind, match=words):
            check(ids, "ids")
