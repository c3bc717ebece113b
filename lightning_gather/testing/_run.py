"""Runs a function on fresh CPU ranks."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from lightning_gather._comm import join_world
from lightning_gather.testing._pool import Call, ProcessPool

_Result = TypeVar("_Result")
_START_SECONDS = 300  # for the imports, from a slow disk


def run_on_ranks(
    function: Callable[..., _Result], *args: Any, ranks: int = 3, timeout: float = 120
) -> list[_Result]:
    """Call ``function(*args)`` in ``ranks`` new processes, and return the results in rank order.

    The processes share a gloo process group over loopback, which a Trainer with
    ``accelerator="cpu", devices=ranks`` adopts. The function may be a lambda, or come from a
    notebook or a script, and a script needs no ``__main__`` guard.

    Args:
        function: What each rank runs. It, its arguments and its result are pickled.
        args: The same for every rank.
        ranks: The number of processes.
        timeout: Seconds until a rank that has not finished counts as hanging.

    Raises:
        Exception: The first error that a rank raised itself, with that rank's traceback as its
            cause. Errors that only follow from it on other ranks are left out.
        TimeoutError: If ranks hang. It shows where each of them stands.

    Examples:
        >>> import torch
        >>> from lightning_gather import all_gather
        >>> def gather_uneven_rows():
        ...     return all_gather(torch.arange(torch.distributed.get_rank() + 1)).tolist()
        >>> run_on_ranks(gather_uneven_rows, ranks=2)
        [[0, 0, 1], [0, 0, 1]]
    """
    check_count("ranks", ranks)
    if not callable(function):
        raise TypeError(f"function must be callable, but got {function!r}.")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, but got {timeout!r}.")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ProcessPool(folder)) as pool:
        # gloo must not give up first, since its error does not say where the ranks stand.
        setting = ranks, f"file://{folder}/store", timedelta(seconds=timeout + _START_SECONDS)
        joins: list[Call] = [(_join, (rank, *setting), {}) for rank in range(ranks)]
        pool.run(joins, _START_SECONDS)
        return pool.run([(function, args, {})] * ranks, timeout)


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} must be an int of 1 or more, but got {count!r}.")


def _join(rank: int, ranks: int, store: str, timeout: timedelta) -> None:
    # With torchrun's variables, Lightning starts no processes of its own.
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)))
    join_world(store, rank, ranks, timeout)
