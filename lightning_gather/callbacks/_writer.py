"""The callback that writes the predictions of all ranks to one file."""

import contextlib
import functools
import os
import pathlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_gather._comm import CommContext, get_world_context
from lightning_gather._lightning import keeps_predictions
from lightning_gather.callbacks._collecting import Selection, context_of
from lightning_gather.callbacks._files import Destination, Spool, commit_all, local_path, write_file
from lightning_gather.callbacks._resuming import ResumableCallback

_REPORT_SECONDS = 3.0
_WORTH_A_WARNING_BYTES = 2**27


class GatherPredictionWriter(ResumableCallback):
    """Writes what ``predict_step`` returns to one file: once per sample, in one process's order.

    It works with any strategy and an unchanged dataset. Each rank keeps its rows on its own disk,
    and global rank 0 merges them into the file at the end, so memory stays bounded and no shared
    file system is needed. The file appears whole or not at all. Call
    ``trainer.predict(..., return_predictions=False)``, or Lightning keeps every batch in memory.

    Args:
        path: A ``.parquet`` file, with a column for each output, or a ``.npy`` file for one array.
            It may be an fsspec URL. With several loaders, ``name.parquet`` stands for
            ``name_0.parquet`` and so on.
        keys: Write only these entries of the dict that a step returns.
        id_key: An entry with an id for each sample. The rows are then sorted by it, with the
            first row of each id, whatever the loader.
        scratch_dir: Where each rank keeps its rows until the end. By default the folder of
            ``path`` where the rank can write to it, and else the system's temporary folder.
        resume: Keep each finished step in a folder ``<name>.resume``, so that the same script
            computes only what is missing after a crash. It needs map-style data, and one device
            or this package's strategy.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        keys: str | Sequence[str] | None = None,
        id_key: str | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
    ) -> None:
        super().__init__(["predict"], keys, id_key)
        self.path = Destination.parse(path).path
        self.scratch_dir: pathlib.Path | None = None
        if scratch_dir is not None:
            self.scratch_dir = local_path("scratch_dir", scratch_dir, "Choose a folder on a disk.")
        self.resume = resume
        self._has_started = self._watches_memory = False
        self._is_replica = False  # a tensor-parallel one, whose rows rank 0's peers also hold

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check now, so that even a fit that precedes the prediction is not lost to a typo."""
        super().setup(trainer, pl_module, stage)
        self._has_started = False
        with context_of(trainer).raise_together(self._call(stage, "setup")):
            Destination(self.path).new_format()
            if trainer.is_global_zero:
                Destination(self.path).check()

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        outputs = None if self._is_replica else outputs
        super().on_predict_batch_end(trainer, pl_module, outputs, batch, batch_idx, dataloader_idx)
        if self._watches_memory:
            spools = self._epochs["predict"].collectors
            if sum(spool.nbytes for spool in spools) > _WORTH_A_WARNING_BYTES:
                self._warn(
                    "Lightning keeps all predictions in memory too. To bound the memory, call "
                    "trainer.predict(..., return_predictions=False)"
                )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if stage == "predict" and not self._has_started and trainer.is_global_zero:
            self._warn_of_no_rows(self.path)

    def _open(
        self, stage: str, trainer: Trainer, comm: CommContext, selections: list[Selection]
    ) -> Sequence[Spool]:
        self._has_started = True
        self._watches_memory = trainer.is_global_zero and keeps_predictions(trainer)
        self._is_replica = 0 not in comm.ranks
        destination = Destination(self.path)
        for each in destination.of_loaders(len(selections)) if trainer.is_global_zero else ():
            each.check()
        if self._resumption is not None:
            return self._resumption.open(trainer, destination, self.scratch_dir, selections)
        folder = self.scratch_dir
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        elif destination.folder is not None and os.access(destination.folder, os.W_OK):
            folder = destination.folder  # the temporary folder is often small, or held in memory
        new_spool = functools.partial(Spool, folder=folder, loaders=len(selections))
        return [new_spool(selection, destination.new_format()) for selection in selections]

    def _deliver(
        self, stage: str, trainer: Trainer, comm: CommContext, collectors: Sequence[Spool]
    ) -> None:
        if comm.size < trainer.world_size:
            comm = get_world_context()  # so that replicas wait for the file and share its errors
        call = self._call(stage, "final write")
        spools = dict(
            zip(Destination(self.path).of_loaders(len(collectors)), collectors, strict=True)
        )
        with contextlib.ExitStack() as cleanup:
            with comm.preparing(call):
                targets = {
                    path: cleanup.enter_context(self._open_target(path, spool))
                    for path, spool in spools.items()
                    if trainer.is_global_zero
                }
            written = {}
            for path, spool in spools.items():
                report = _reporter(trainer.lightning_module, path)
                written[path] = write_file(comm, call, spool, targets.get(path), report)
                spool.close()
            # Last, so that a failure in any file leaves all earlier ones as they were.
            with comm.raise_together(call):
                commit_all([target for path, target in targets.items() if written[path].has_rows])
        for path in targets:
            if not written[path].has_rows:
                self._warn_of_no_rows(path)
            for warning in filter(
                None, [*spools[path].lists.warnings(), written[path].order_warning]
            ):
                self._warn(warning)

    def _open_target(self, path: Destination, spool: Spool) -> Any:
        # With ids, the number of rows is known only once the repeated ones are dropped.
        must_seek = spool.format.counts_rows_first and self.id_key is not None
        return path.open("resume" if self.resume else None, must_seek, spool.folder)

    def _warn_of_no_rows(self, path: object) -> None:
        self._warned.clear()  # say it on each run: an earlier file could pass for this one's
        self._warn(f"no step returned a row, so {path} is left as it was")


def _reporter(module: LightningModule, path: Destination) -> Callable[[int, int], None]:
    """Whole lines, which suit a cluster's log and do not disturb Lightning's own bar."""
    last_time, last_percent = time.monotonic(), -1

    def report(done: int, total: int) -> None:
        nonlocal last_time, last_percent
        percent = 100 * done // total
        if time.monotonic() - last_time >= _REPORT_SECONDS and percent > last_percent:
            last_time, last_percent = time.monotonic(), percent
            module.print(f"Writing {path}: {percent}% of {total:,} rows", file=sys.stderr)

    return report
