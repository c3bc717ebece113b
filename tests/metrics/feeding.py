"""Gives metrics their updates, on a rank or as one process would."""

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
