"""Gives metrics their updates, on a rank or as one process would."""

import contextlib
from unittest import mock

from lightning_gather.metrics._ranking import _search, _search_metric
from tests.checks import own_rows, recorded_calls


def never():
    return False


LOCAL = {"distributed_available_fn": never}  # makes a metric the one-process oracle on a rank


def feed(metric, batches):
    for batch in batches:
        metric.update(*batch)
    return metric


def own(batches, split=(3, 0, 1)):
    return own_rows(batches, split)


def counted(function):
    """The result, and the number of collectives that it took."""
    with recorded_calls() as calls:
        return function(), len(calls)


@contextlib.contextmanager
def small_tiles():
    """Make a small search span several blocks and tiles."""
    with (
        mock.patch.multiple(_search, _TILE_COLUMNS=32, _TILE_ROWS={"cpu": 3}, _LANE_DEPTH=2),
        mock.patch.object(_search_metric, "_BLOCK_QUERIES", 7),
    ):
        yield
