"""Merges the spools of all ranks into one file on the first, a bounded round at a time.

All work on a disk is done as the ``produce`` of an exchange, so that every rank raises its errors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from lightning_gather._comm import CommContext, Options, exchange
from lightning_gather.callbacks._formats import Table
from lightning_gather.callbacks._merging import Block, Cursor, Keys, concat, least, sort
from lightning_gather.callbacks._replacement import Replacement
from lightning_gather.callbacks._spool import Spool, in_arrival_order

_ROUND_BYTES = 2**23  # from all ranks together
_KEYS_PER_RANK = 2**44


class Written(NamedTuple):
    has_rows: bool
    doubt: str | None = None  # why the rows are in rank order


def write_file(
    route: CommContext,
    call: str,
    spool: Spool,
    open_target: Callable[[], Replacement],
    report: Callable[[int, int], None],
) -> Written:
    """Every rank must call this. If there are rows, the first leaves a target whole but unnamed.

    It also calls ``report(done, total)``, in rows, after each round.
    """
    format = spool.format
    blocks: Iterable[Block] = ()

    def describe() -> Any:
        nonlocal blocks
        blocks = spool.read()
        empty = None if spool.empty is None else [format.dump(spool.empty)]
        return {"empty": empty, "rows": [spool.rows], "doubt": [spool.doubt]}

    by_rank = exchange(route, call, describe, Options(concat=False))
    tables = [format.load(rank["empty"][0]) for rank in by_rank if rank["empty"]]
    if not tables:
        return Written(has_rows=False)
    empty = functools.reduce(format.widen, tables, None)
    total, done = sum(rank["rows"][0] for rank in by_rank), 0
    if doubt := next(filter(None, (rank["doubt"][0] for rank in by_rank)), None):
        blocks = in_arrival_order(blocks, route.rank * _KEYS_PER_RANK)
    cursor = Cursor(blocks, _ROUND_BYTES // route.size)
    received: list[Any] = []
    targets: list[Replacement] = []
    under_way: list[Future[None]] = []

    # A thread encodes and writes one round while the next is fetched and merged.
    with contextlib.ExitStack() as writing, ThreadPoolExecutor(1) as thread:

        @functools.cache
        def open_file() -> Callable[[Table], None]:
            targets.append(open_target())
            return writing.enter_context(format.writing(targets[0].file, empty))

        def wait_for_thread() -> None:
            if under_way:
                under_way.pop().result()

        def write_received() -> None:
            nonlocal done
            if parts := [Block.load(format, part) for part in received if part is not None]:
                received.clear()
                table = sort(format, concat(format, parts)).table
                wait_for_thread()
                under_way.append(thread.submit(open_file(), table))
                done += sum(map(len, parts))
                report(done, total)

        def write_and_reach() -> Keys | None:
            write_received()  # meanwhile the other ranks read ahead
            return cursor.reach()

        def give(reaches: Keys | None) -> Any:
            taken = cursor.take(least(reaches))
            return concat(format, taken).dump(format) if taken else None

        def finish() -> None:
            write_received()
            wait_for_thread()
            writing.close()
            for target in targets:
                target.finish()

        to_first = Options(concat=False, dst=route.ranks[0])
        while True:
            reaches = exchange(route, call, write_and_reach, Options(root="id_key"))
            received += exchange(route, call, functools.partial(give, reaches), to_first) or []
            if reaches is None:
                break
        exchange(route, call, finish, Options())
    return Written(has_rows=True, doubt=doubt if route.size > 1 else None)
