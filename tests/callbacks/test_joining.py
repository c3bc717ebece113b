"""Outputs that need ``pad_value`` or ``allow_pickle``, and how soon they fail without."""

import fractions
import pathlib

import pytest
import torch
import torch.distributed as dist

from lightning_gather import GatherMismatchError
from lightning_gather.callbacks import GatherOutputs
from tests.callbacks.models import loader, run, write
from tests.checks import assert_same, error_of, the_same_error


def tokens(ids):
    """Each batch is padded to its own width."""
    rows = [torch.full((1 + i % 5,), i) for i in ids.tolist()]
    return {"tokens": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)}


@pytest.mark.parametrize("strategy", ["ours", "stock", None])
def test_pad_value_joins_batches_of_any_widths(ranks, strategy):
    results = ranks.run(run, loader(13), strategy, report=tokens, pad_value=-1)
    assert_same(results, [(tokens(torch.arange(13)), [])] * 3)


def wider_at_twelve(ids):
    return {"tokens": torch.ones(len(ids), 1 + (12 in ids))}


def wide_by_rank(ids):
    return {"tokens": torch.ones(len(ids), 1 + dist.get_rank())}


def fail_and_count(deliver, report, *args):
    steps = []
    error = error_of(deliver, *args, loader(10**5), report=lambda i: steps.append(i) or report(i))
    return error, len(steps)


@pytest.mark.parametrize(
    ("report", "words", "steps"),
    [(wider_at_twelve, "(2, 1) on steps 0-1 but (2, 2) on step 2", 4), (wide_by_rank, "rank 2", 1)],
)
def test_without_it_the_first_steps_that_differ_fail_and_name_the_cures(
    ranks, report, words, steps
):
    errors, taken = zip(*ranks.run(fail_and_count, run, report), strict=True)
    message = the_same_error(errors, GatherMismatchError)
    assert all(
        each in message for each in ('outputs["tokens"]', words, "pad_value", "Rows", "keys")
    )
    assert taken == (steps,) * 3


def test_one_device_fails_in_the_very_step():
    assert fail_and_count(run, wider_at_twelve)[1] == 7


def test_the_writer_compares_the_ranks_after_the_first_step(ranks, tmp_path):
    errors, taken = zip(
        *ranks.run(fail_and_count, write, wide_by_rank, tmp_path / "a.npy"), strict=True
    )
    assert "must be alike" in the_same_error(errors, ValueError)
    assert taken == (1, 1, 1)


def with_objects(ids):
    return {
        "path": [pathlib.PurePath(f"{i}.png") for i in ids.tolist()],
        "meta": [{"ratio": fractions.Fraction(i, 3)} for i in ids.tolist()],
    }


def test_objects_need_allow_pickle(ranks):
    results = ranks.run(run, loader(7), report=with_objects, allow_pickle=True)
    assert_same(results, [(with_objects(torch.arange(7)), [])] * 3)
    errors, taken = zip(*ranks.run(fail_and_count, run, with_objects), strict=True)
    assert 'outputs["path"][0] cannot be gathered' in the_same_error(errors, TypeError)
    assert taken == (1, 1, 1)


def test_an_object_that_a_step_reuses_is_copied():
    seen = set()
    outputs, _ = run(loader(2, 1), report=lambda i: seen.add(int(i)) or [seen], allow_pickle=True)
    assert outputs == [{0}, {0, 1}]


def test_pad_value_must_be_a_number():
    with pytest.raises(TypeError, match="pad_value must be a number"):
        GatherOutputs(pad_value="0")
