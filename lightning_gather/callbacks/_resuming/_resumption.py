"""What one writer keeps of one prediction, and how the ranks agree on what is left to do."""

import os
import pathlib
import zlib
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_gather._comm import LOCAL, get_world_context
from lightning_gather._lightning import DrawnLoader, may_stray_from_sampler
from lightning_gather.callbacks._collecting import Selection
from lightning_gather.callbacks._files import Destination
from lightning_gather.callbacks._resuming._fingerprint import batches_checksum, weights_checksum
from lightning_gather.callbacks._resuming._journal import Journal, JournaledSpool

_JOURNAL_FORMAT = 1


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
    def __init__(self, loaders: list[DrawnLoader]) -> None:
        self._loaders = loaders
        self._journals: list[Journal] = []
        self.spools: list[JournaledSpool] = []

    def open(
        self,
        trainer: Trainer,
        destination: Destination,
        scratch_dir: pathlib.Path | None,
        selections: list[Selection],
    ) -> list[JournaledSpool]:
        """A spool for each loader, with the rows of earlier runs. It does not communicate."""
        for drawn in self._loaders:
            _check_loader(drawn.loader)
        self.folder = _journal_folder(destination, scratch_dir, trainer)
        _, keys, id_key = selections[0]
        run = {
            "another release's format": _JOURNAL_FORMAT,
            "another number of ranks": trainer.world_size,
            "another number of loaders": len(self._loaders),
            "other weights": weights_checksum(trainer.lightning_module),
            "another precision": str(trainer.precision),
            "other keys": ascii(keys),
            "another id_key": ascii(id_key),
        }
        for index, (drawn, selection) in enumerate(zip(self._loaders, selections, strict=True)):
            dataset = drawn.loader.dataset
            of_loader = {
                "another dataset length": len(dataset) if hasattr(dataset, "__len__") else None,
                "other batches (sampler, batch size or limit)": batches_checksum(drawn.batches),
            }
            path = self.folder / f"rank{trainer.global_rank}-loader{index}.steps"
            self._journals.append(journal := Journal(path, run | of_loader))
            format = destination.new_format()
            self.spools.append(spool := JournaledSpool(selection, format, journal, len(selections)))
            spool.replay()
        return self.spools

    def agree(self, call: str, trainer: Trainer) -> list[int]:
        """For each loader, the batches that this rank may skip. Every rank must call this."""
        own = [
            (spool.earlier_steps, spool.communicates, list(spool.earlier_keys))
            for spool in self.spools
        ]
        # The whole world, since a sharded model's steps communicate beyond the data-parallel ranks.
        comm, skipped = get_world_context() if trainer.world_size > 1 else LOCAL, []
        by_loader = zip(*comm.handshake(call, own), strict=True)
        for spool, by_rank in zip(self.spools, by_loader, strict=True):
            steps, communicates, keys = zip(*by_rank, strict=True)
            spool.earlier_keys = {tuple(each) for of_rank in keys for each in of_rank}
            skipped.append(min(steps) if any(communicates) else spool.earlier_steps)
        return skipped

    def close(self, *, remove: bool = False) -> None:
        for spool in self.spools:
            spool.close()
        for journal in self._journals:
            journal.close(remove=remove)


def _check_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        held = loader.dataset if isinstance(loader, DataLoader) else loader
        raise ValueError(
            "resume=True needs a DataLoader over a map-style dataset, whose finished samples it "
            f"can skip, but got a {type(held).__name__}."
        )
    if may_stray_from_sampler(loader):
        raise ValueError(
            f"resume=True cannot tell which samples are in the batches of a {type(loader).__name__}"
            ", which has its own __iter__. Use a DataLoader, and move that work to its collate_fn "
            "or to the step."
        )
    if not getattr(loader, "in_order", True):
        raise ValueError("resume=True needs a loader whose batches arrive in order: in_order=True.")
