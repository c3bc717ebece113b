"""Merges the spools of all ranks into one file on the first rank, a bounded round at a time.

In a round, each rank reports the last key of its next chunk. All ranks then send their rows up to
the smallest of those keys. Work on a disk precedes a checked call, so every rank raises its errors.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lightning_gather._comm import CommContext
from lightning_gather.callbacks._files._atomic import Target
from lightning_gather.callbacks._files._formats import Table
from lightning_gather.callbacks._files._merging import Chunk, Cursor, concat, least, sort
from lightning_gather.callbacks._files._spool import Spool
from lightning_gather.callbacks._files._types import ColumnType
from lightning_gather.callbacks._files._worker import Worker

_ROUND_BYTES = 2**23  # from all ranks together
_KEYS_PER_RANK = 2**44


class Written(NamedTuple):
    has_rows: bool
    order_warning: str | None = None  # why the rows are in rank order


def write_file(
    comm: CommContext,
    call: str,
    spool: Spool,
    target: Target | None,
    report: Callable[[int, int], None],
) -> Written:
    """Every rank must call this, and the first with a ``target``, which it leaves uncommitted.

    That rank also calls ``report(done, total)``, in rows, after each round.
    """
    spool.compare(comm, call)
    with comm.preparing(call):
        chunks, format = spool.read(), spool.format
    own = [format.type, spool.rows, spool.order_warning]
    types, rows, order_warnings = zip(*comm.handshake(call, own), strict=True)
    total, done = sum(rows), 0
    if not total:
        return Written(has_rows=False)
    format.widen(*(ColumnType.from_json(each) for each in types if each))
    if order_warning := next(filter(None, order_warnings), None):
        chunks = _in_arrival_order(chunks, comm.rank * _KEYS_PER_RANK)
    cursor = Cursor(chunks, _ROUND_BYTES // comm.size)

    worker = Worker()  # encodes and writes one round while the next is fetched and merged
    with contextlib.ExitStack() as writing:
        with comm.preparing(call):
            if target is not None:
                write = writing.enter_context(format.writing(target.file, total))
                writing.callback(worker.close)
        is_last_round = False
        while not is_last_round:
            with comm.preparing(call):
                own_last_key = cursor.last_key()
            bound = least(comm.all_gather(call, own_last_key, root="id_key"))
            is_last_round = bound is None
            with comm.preparing(call):
                taken = cursor.take(bound)
                sent = concat(format, taken).dump(format) if taken and target is None else None
            received = comm.gather(call, sent, dst=comm.ranks[0], concat=False) or []
            with comm.preparing(call):
                taken += [Chunk.load(format, part) for part in received if part is not None]
                if target is not None and taken:
                    worker.start(_write_out, write, sort(format, taken).table, target)
                    done += sum(map(len, taken))
                    report(done, total)
        with comm.raise_together(call):
            worker.wait()
            writing.close()
            if target is not None:
                target.finish()
    return Written(has_rows=True, order_warning=order_warning if comm.size > 1 else None)


def _in_arrival_order(chunks: Iterable[Chunk], first_key: int) -> Iterator[Chunk]:
    for chunk in chunks:
        yield dataclasses.replace(chunk, keys=first_key + np.arange(len(chunk), dtype=np.int64))
        first_key += len(chunk)


def _write_out(write: Callable[[Table], None], table: Table, target: Target) -> None:
    write(table)
    target.start_syncing()
