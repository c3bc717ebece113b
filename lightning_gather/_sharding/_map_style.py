"""Deals a map-style loader. It draws the sampler once an epoch, and compares the ranks' draws."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from lightning_gather._sharding._checksums import check_lengths, check_same_dataset, checksum
from lightning_gather._sharding._cursor import Cursor
from lightning_gather._sharding._dealer import Dealer, Pass, Settings, Start
from lightning_gather._sharding._global_batches import set_epoch_within
from lightning_gather._sharding._objects import broadcast_object
from lightning_gather._sharding._order import Order, length_of
from lightning_gather._sharding._padding import without_padding
from lightning_gather._sharding._passes import OwnPass, PlannedPass
from lightning_gather._sharding._plan import EpochPlan
from lightning_gather._sharding._reading import (
    Reader,
    SeedingIndices,
    follows_its_sampler,
    request_maker,
    seeded_batches,
)
from lightning_gather._sharding._rounds import Item, Sameness
from lightning_gather._sharding._sampling import Sampling
from lightning_gather._sharding._shares import Shares
from lightning_gather._sharding._shown import show_share
from lightning_gather._sharding._step import Share
from lightning_gather._sharding._streams import StreamDealer

_CALL = "the draw of a sampler"


class MapDealer(Dealer):
    def __init__(self, loader: Any, sampling: Sampling, settings: Settings) -> None:
        self.original, self._sampling = loader, sampling
        self._settings, self._comm = settings, settings.comm
        self._shares = Shares(sampling, self._comm.rank, self._comm.size)
        self._follows = follows_its_sampler(loader)
        # A loader with its own __iter__ can be led only through its samplers.
        self._led = show_share(loader, self._shares)
        self.shown = loader if sampling.is_kept else self._led
        self._reader = Reader(settings.seeds_samples)
        self._sameness = Sameness(settings, "sampler")
        self._first_batch_rows = self._batch_rows
        self._draws, self._has_checked_dataset = 0, self._comm.size == 1
        self._drawn: tuple[tuple[Any, ...], Order] | None = None  # for the next start to use
        self._by_host: StreamDealer | None = None

    def set_epoch(self, epoch: int) -> None:
        self._shares.set_epoch(epoch)

    def count_steps(self, start: Start, may_read: bool) -> int | None:
        shares, sampling = self._shares, self._sampling
        shares.seed = start.seed
        if may_read and not (sampling.is_own or sampling.draws_all_rows or sampling.is_lazy):
            own = self._draw(self._batch_rows)
            shares.plan, self._drawn = self._agree(start, own), (self._key(), own)
        with self._comm.preparing(_CALL):
            length = length_of(self._led)
        lengths = self._comm.handshake(_CALL, length)
        return None if None in lengths else max(lengths)

    def start(self, start: Start) -> Pass:
        shares, sampling, cursor = self._shares, self._sampling, start.cursor
        shares.seed = start.seed
        if self._by_host is not None:
            set_epoch_within(self._by_host.original, shares.epoch)
            return self._by_host.start(start)
        if cursor is not None:
            cursor.check_ranks(self._comm.size)
            self._restore_epoch(cursor)
        if sampling.is_lazy:
            return self._start_lazily(start)
        batch_rows = self._batch_rows
        own = self._draw(batch_rows) if cursor is None else self._draw_again(cursor)
        plan = self._agree(start, own)
        if not self._settings.is_training:
            self._drawn = self._key(), own  # a prediction that resumes starts a second time
        if cursor is not None and batch_rows is not None:
            if cursor.first_batch_rows == self._first_batch_rows:
                batch_rows = cursor.batch_rows  # a hook may have changed it for this epoch
            elif cursor.rows is not None and not shares.is_own:
                own = own.cut(batch_rows, sampling.source.drop_last)
        shares.plan = plan = plan if cursor is None else self._resumed(plan, cursor, batch_rows)
        place = self._place(start, own.checksum(), batch_rows)
        if batch_rows is None and not shares.is_own:  # a batch sampler may get another size
            place.checksum_of_indices = own.checksum_of_indices()
        if not shares.is_own and self._follows:
            planned = PlannedPass(plan, self._load, self._comm, start, place)
            if type(self.original).__len__ is not DataLoader.__len__:  # Lightning goes by that
                planned.length = min(len(plan), length_of(self._led) or len(plan))
            return planned
        return self._start_own(plan, start, place)

    def catch_up(self, start: Start) -> None:
        sampling, cursor = self._sampling, start.cursor
        assert cursor is not None
        self._shares.seed = start.seed
        if not (sampling.draws_all_rows or sampling.is_lazy or cursor.checksum is None):
            self._restore_epoch(cursor)
            self._draw_again(cursor)

    def close(self) -> None:
        self._reader.close()
        self._shares.plan = self._drawn = None
        if self._by_host is not None:
            self._by_host.close()

    @property
    def _batch_rows(self) -> int | None:
        return self._sampling.batch_rows(1 if self._sampling.is_own else self._comm.size)

    @property
    def _owner(self) -> int | None:
        return self._comm.rank if self._shares.is_own and self._comm.size > 1 else None

    def _restore_epoch(self, cursor: Cursor) -> None:
        """A hook may have set it, and does not run again in an epoch that resumes."""
        if cursor.epoch not in (None, self._shares.epoch):
            self.set_epoch(cursor.epoch or 0)

    def _key(self) -> tuple[Any, ...]:
        return self._shares.seed, self._shares.epoch, self._batch_rows

    def _draw(self, batch_rows: int | None, anew: bool = False) -> Order:
        drawn, self._drawn = self._drawn, None
        if drawn is not None and drawn[0] == self._key() and not anew:
            return drawn[1]
        self._draws += 1
        with self._comm.preparing(_CALL):
            return self._sampling.draw(self._shares.seed, self._shares.epoch, batch_rows, anew)

    def _draw_again(self, cursor: Cursor) -> Order:
        """A sampler with a generator of its own must repeat all its draws to get there."""
        batch_rows = self._batch_rows and (cursor.batch_rows or self._batch_rows)
        order = self._draw(batch_rows)
        if not _is_as_saved(order, cursor) and not self._sampling.draws_all_rows:
            for epochs_ago in reversed(range(cursor.draws - self._draws)):
                self.set_epoch(max(0, (cursor.epoch or 0) - epochs_ago))
                order = self._draw(batch_rows, anew=True)
        self._draws = cursor.draws
        is_comparable = cursor.rows is not None or self._sampling.splits
        if is_comparable and not cursor.is_complete and not _is_as_saved(order, cursor):
            self._settings.warn(
                "resumes in mid-epoch, but cannot draw the batches of the saved run again, so this "
                "epoch may repeat some samples and miss others. That needs a checkpoint of exact "
                "training, the same data, and a seed for any generator that the sampler owns"
            )
        return order

    def _agree(self, start: Start, own: Order) -> EpochPlan:
        comm, shares, sampling, order = self._comm, self._shares, self._sampling, own
        if comm.size > 1 and not sampling.is_own:
            sent = [own.checksum(), length_of(sampling.dataset)]
            checksums, lengths = zip(*comm.handshake(_CALL, sent), strict=True)
            is_alike = len(set(checksums)) == 1
            shares.is_own = not (is_alike or self._are_whole_passes(own))
            if not shares.is_own:
                self._check_dataset(lengths)
                order = own if is_alike else broadcast_object(comm, _CALL, own)
            elif sampling.is_plain:  # it was cut for all ranks
                whole = Order(own.indices[: len(sampling.sampler)], ())
                order = whole.cut(sampling.source.batch_size, sampling.source.drop_last)
        if start.cursor is not None and shares.is_own:
            dataclasses.replace(start.cursor, is_own=True).check_ranks(comm.size)
        return shares.make_plan(order, start.is_combined)

    def _are_whole_passes(self, own: Order) -> bool:
        """Whether draws that differ each cover all the data, as those of a private generator do."""
        sampling = self._sampling
        if sampling.is_global or sampling.draws_all_rows:
            return True
        drawn = len(sampling.sampler) if sampling.is_plain else len(own.indices)
        drops = getattr(sampling.source, "drop_last", False) and not sampling.is_plain
        missing = (length_of(sampling.dataset) or 0) - drawn
        sent = [own.sorted_checksum(), 0 <= missing < (own.longest_batch() if drops else 1)]
        checksums, are_full = zip(*self._comm.handshake(_CALL, sent), strict=True)
        return len(set(checksums)) == 1 or all(are_full)

    def _check_dataset(self, lengths: tuple[int | None, ...]) -> None:
        check_lengths(self._comm, lengths)
        if not self._has_checked_dataset:
            check_same_dataset(self._comm, self._sampling.dataset)
            self._has_checked_dataset = True

    def _resumed(self, plan: EpochPlan, cursor: Cursor, batch_rows: int | None) -> EpochPlan:
        """The rows that are left are cut anew, since the global batch size may have changed."""
        order, full_rows = plan.order, plan.full_rows and (batch_rows or plan.full_rows)
        if cursor.rows is None or self._shares.is_own:
            batches = plan.batches_before(cursor.steps)
        elif batch_rows is not None:
            done = min(cursor.rows, len(order.indices))  # the dataset may have shrunk
            order, batches = order.cut(batch_rows, self._sampling.source.drop_last, done), 0
        else:
            order, batches = order.after(cursor.rows), 0
        return dataclasses.replace(
            plan, order=order, full_rows=full_rows, first_step=cursor.steps, first_batch=batches
        )

    def _place(self, start: Start, drawn: int | None, batch_rows: int | None) -> Cursor:
        return Cursor(
            cycle=start.cycle,
            ranks=self._comm.size,
            is_own=self._shares.is_own and self._comm.size > 1,
            epoch=self._shares.epoch,
            draws=self._draws,
            checksum=drawn,
            batch_rows=batch_rows,
            first_batch_rows=self._first_batch_rows,
        )

    def _load(self, shares: Iterator[tuple[Share, Any]], start: Start) -> Iterator[Any]:
        return self._reader.read(self.shown, shares, start, self._comm.rank, self._owner)

    def _seeding_indices(self, shares: Iterator[Share], start: Start) -> Iterator[Any]:
        if not (self._settings.seeds_samples and self._sampling.is_batched):
            return (share.indices for share in shares)
        request = request_maker(start, self._comm.rank, self._owner)
        return (SeedingIndices(share.indices, request(share)) for share in shares)

    def _start_own(self, plan: EpochPlan, start: Start, place: Cursor) -> Pass:
        """Each rank knows only its own batches: from its own draw, or from a loader's __iter__."""
        is_shard, positions = self._shares.is_own and self._comm.size > 1, None
        may_pad = self._settings.may_shard or self._sampling.is_distributed
        if is_shard and may_pad and not self._settings.is_training:
            order, positions = without_padding(plan.order, self._comm)
            plan = dataclasses.replace(plan, order=order)
        steps = (plan.step(at, self._shares.rank) for at in range(plan.first_step, len(plan)))
        shares = (step.share for step in steps if not step.is_stand_in)
        placed = ((x, _placed(x, positions) if is_shard else x) for x in shares)
        if not self._follows:
            return self._start_led(list(placed), plan, start, place)
        items = (Item(*each) for each in self._load(placed, start))
        return OwnPass(items, len(plan), self._settings, start, self._sameness, place)

    def _start_led(
        self, placed: list[tuple[Share, Share]], plan: EpochPlan, start: Start, place: Cursor
    ) -> Pass:
        """Its __iter__ may drop or remake batches, so they count as ready-made."""
        shares = [share for _, share in placed]
        self._shares.leading = self._seeding_indices((share for share, _ in placed), start)
        seed = start.seed_for("own __iter__", self._comm.rank)
        seeds = itertools.count(seed + plan.first_step) if self._settings.seeds_samples else None
        told = itertools.chain(shares, itertools.repeat(Share()))
        pairs = zip(seeded_batches(self._led, seeds), told, strict=False)
        items = (Item(batch, share._replace(rows=None)) for batch, share in pairs)
        with self._comm.preparing(_CALL):
            first = list(itertools.islice(items, 1))
        is_led = all(self._comm.handshake(_CALL, self._shares.leading is None))
        self._shares.leading = None
        if not is_led:
            shard = self._settings.shard_by_host
            loader = self.original if shard is None else shard(self.original)
            self._by_host = StreamDealer(loader, self._settings)
            return self.start(start)
        rest = self._settings, start, self._sameness, place, plan, len(shares)
        return OwnPass(itertools.chain(first, items), length_of(self._led), *rest)

    def _start_lazily(self, start: Start) -> Pass:
        """The ranks compare their batches' indices, as they compare a stream's batches."""
        shares, sameness, cursor = self._shares, self._sameness, start.cursor
        with self._comm.preparing(_CALL):
            turns = shares.draw_lazily()
            first = list(itertools.islice(turns, 1))
        if sameness.is_same is not False:
            sent = [checksum(first), length_of(self._sampling.dataset)]
            checksums, lengths = zip(*self._comm.handshake(_CALL, sent), strict=True)
            if len(set(checksums)) == 1 and not self._sampling.is_own:
                self._check_dataset(lengths)
                sameness.is_same = sameness.has_dealt = True
            else:
                sameness.part()
        shares.is_own, used = not sameness.is_same, 0
        if cursor is not None:
            used = cursor.steps * shares.ranks if cursor.batches is None else cursor.batches
        dealt = shares.deal_lazily(
            itertools.chain(first, turns), used, lambda: not sameness.is_same
        )
        is_shard = shares.is_own and self._comm.size > 1
        tagged = ((x, (_placed(x, None) if is_shard else x, check)) for x, check in dealt)
        items = (Item(batch, *tag) for batch, tag in self._load(tagged, start))
        place = dataclasses.replace(self._place(start, None, None), batches=used)
        return OwnPass(items, shares.count_steps(), self._settings, start, sameness, place)


def _is_as_saved(order: Order, cursor: Cursor) -> bool:
    has_same_rows = cursor.checksum_of_indices == order.checksum_of_indices()
    return order.checksum() == cursor.checksum or (has_same_rows and cursor.rows is not None)


def _placed(share: Share, positions: Any) -> Share:
    """A share of this rank's own draw, with its place among all ranks' rows if that is known."""
    if positions is None:
        return Share(share.indices, share.rows)
    if share.positions is None:
        return share._replace(item=int(positions[share.item]))
    return share._replace(positions=positions[share.positions])
