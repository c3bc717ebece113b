"""What one writer keeps of one prediction, and what must be as it was for that to hold."""

import os
import pathlib
import zlib
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather._comm import get_context
from lightning_gather._sharding import Dealer, Epoch, GlobalBatches, follows_its_sampler, length_of
from lightning_gather.callbacks._collecting import Selection
from lightning_gather.callbacks._files import Destination
from lightning_gather.callbacks._resuming._fingerprint import weights_checksum
from lightning_gather.callbacks._resuming._first_format import FirstFormat
from lightning_gather.callbacks._resuming._journal import FORMAT, Journal, JournaledSpool
from lightning_gather.callbacks._resuming._kept import Kept, journal_name

_JOURNAL_FORMAT = 2


def _journal_folder(
    destination: Destination, scratch_dir: pathlib.Path | None, trainer: Trainer
) -> pathlib.Path:
    """The same in every run. Never the temporary folder, which a restart may empty."""
    name = os.path.basename(destination.path)[:200]
    if scratch_dir is None and destination.folder is not None:
        return destination.folder / f"{name}.resume"
    root = trainer.default_root_dir
    folder = scratch_dir or pathlib.Path("." if "://" in root else root)
    # Files of one name in different folders may share this one.
    place = str(destination) if destination.folder is None else os.path.abspath(destination.path)
    return folder / f"{name}.{zlib.crc32(os.fsencode(place)):08x}.resume"


class Resumption:
    def __init__(self, dealers: list[Dealer], epochs: list[Epoch]) -> None:
        self._dealers, self._epochs = dealers, epochs
        self.kept: list[Kept] = []  # by loader

    def open(
        self,
        trainer: Trainer,
        destination: Destination,
        scratch_dir: pathlib.Path | None,
        selections: list[Selection],
    ) -> list[JournaledSpool]:
        """A spool for each loader, still empty. It does not communicate."""
        for dealer in self._dealers:
            _check_loader(dealer.original)
        self.folder = _journal_folder(destination, scratch_dir, trainer)
        keys, id_key = selections[0]
        rank, ranks = trainer.global_rank, trainer.world_size
        is_model_split = ranks > 1 and get_context().size < ranks
        weights, is_sharded = weights_checksum(trainer.lightning_module)
        run = {
            FORMAT: _JOURNAL_FORMAT,
            "another number of loaders": len(self._dealers),
            "other weights": weights,
            "another precision": str(trainer.precision),
            "other keys": ascii(keys),
            "another id_key": ascii(id_key),
        }
        for index, (dealer, epoch) in enumerate(zip(self._dealers, self._epochs, strict=True)):
            (start,), plan = epoch.cursors(0, False), epoch.passes[0].plan
            needs_ranks = plan is None or is_sharded or is_model_split
            of_loader = {
                "another number of ranks": ranks if needs_ranks else None,
                "another dataset length": length_of(dealer.original.dataset),
                "other batches (sampler or limit)": [
                    start.checksum if plan is None else plan.order.checksum_of_indices(),
                    repr(trainer.limit_predict_batches),
                ],
            }
            is_global = isinstance(dealer.original.batch_sampler, GlobalBatches)
            old = FirstFormat(plan, epoch.length, is_global, rank, ranks)
            journal = Journal(self.folder / journal_name(rank, index), run | of_loader, old)
            goes_by_rows = plan is not None and not is_model_split
            place = None if goes_by_rows else (rank, ranks)
            format = destination.new_format()
            spool = JournaledSpool(selections[index], format, journal, len(selections), place)
            self.kept.append(Kept(spool, journal, index, start, rank, goes_by_rows))
        return [each.spool for each in self.kept]

    def close(self, *, remove: bool = False) -> None:
        for each in self.kept:
            each.spool.close()
            for journal in each.journals:
                journal.close(remove=remove)


def _check_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        held = loader.dataset if isinstance(loader, DataLoader) else loader
        raise ValueError(
            "resume=True needs a DataLoader over a map-style dataset, whose finished samples it "
            f"can skip, but got a {type(held).__name__}."
        )
    if not follows_its_sampler(loader):
        raise ValueError(
            f"resume=True cannot tell which samples are in the batches of a {type(loader).__name__}"
            ", which has its own __iter__. Use a DataLoader, and move that work to its collate_fn "
            "or to the step."
        )
