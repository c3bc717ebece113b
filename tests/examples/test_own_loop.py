import runpy

from tests.checks import assert_close
from tests.examples.scripts import EXAMPLES


def train_and_evaluate():
    return runpy.run_path(str(EXAMPLES / "own_loop.py"))["train_and_evaluate"]()


def test_any_number_of_ranks_gives_the_results_of_one(ranks):
    (expected,) = ranks.run(train_and_evaluate, world=1)
    assert expected["pairs"] == 97
    assert expected["recall@5"] > 0.9
    for world in 2, 3:
        for results in ranks.run(train_and_evaluate, world=world):
            assert_close(results, expected, tolerance=1e-5)
