"""Merges the spools of all ranks into one file on the first, a bounded round at a time.

All work on a disk is done as the ``produce`` of an exchange, so that every rank raises its errors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lightning_gather.callbacks._merging import Block, Cursor, Keys, concat, least, sort
from lightning_gather.callbacks._replacement import Replacement
from lightning_gather.callbacks._spool import Spool, in_arrival_order
from lightning_gather.collectives._exchange import Options, exchange
from lightning_gather.collectives._routing import Route

_ROUND_BYTES = 2**23  # from all ranks together
_KEYS_PER_RANK = 2**44


class Written(NamedTuple):
    has_rows: bool
    doubt: str | None = None  # why the rows are in rank order


def write_file(
    route: Route,
    call: str,
    spool: Spool,
    target: Replacement | None,
    report: Callable[[int, int], None],
) -> Written:
    """Every rank must call this, the first with a ``target``, which is left whole but unnamed.

    The first rank calls ``report(done, total)``, in rows, after each round.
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

    with contextlib.ExitStack() as writing:

        @functools.cache
        def open_file() -> Callable[[Any], None]:
            assert target is not None
            return writing.enter_context(format.writing(target.file, empty))

        def write_received() -> None:
            nonlocal done
            if parts := [Block.load(format, part) for part in received if part is not None]:
                received.clear()
                open_file()(sort(format, concat(format, parts)).table)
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
            writing.close()
            if target is not None:
                target.finish()

        to_first = Options(concat=False, dst=route.ranks[0])
        while True:
            reaches = exchange(route, call, write_and_reach, Options(root="id_key"))
            received += exchange(route, call, functools.partial(give, reaches), to_first) or []
            if reaches is None:
                break
        exchange(route, call, finish, Options())
    return Written(has_rows=True, doubt=doubt if route.size > 1 else None)
