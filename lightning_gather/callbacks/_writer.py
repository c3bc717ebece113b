"""The callback that writes the predictions of all ranks to one file."""

import contextlib
import os
import pathlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_gather._comm import CommContext, get_world_context
from lightning_gather._lightning import keeps_predictions
from lightning_gather.callbacks._collecting._callback import CollectingCallback, context_of
from lightning_gather.callbacks._collecting._collector import Selection
from lightning_gather.callbacks._files._atomic import AtomicFile
from lightning_gather.callbacks._files._final_write import write_file
from lightning_gather.callbacks._files._formats import Format
from lightning_gather.callbacks._files._npy import Npy
from lightning_gather.callbacks._files._spool import Spool

_REPORT_SECONDS = 3.0
_WORTH_A_WARNING_BYTES = 2**27


class GatherPredictionWriter(CollectingCallback[Spool]):
    """Writes what ``predict_step`` returns to one file: once per sample, in one process's order.

    It works with any strategy and an unchanged dataset. Each rank keeps its rows on its own disk,
    and global rank 0 merges them into the file at the end, so memory stays bounded and no shared
    file system is needed. The file appears whole or not at all. Call
    ``trainer.predict(..., return_predictions=False)``, or Lightning keeps every batch in memory.

    Args:
        path: A ``.parquet`` file, with a column for each output, or a ``.npy`` file for one array.
            With several loaders, ``name.parquet`` stands for ``name_0.parquet`` and so on.
        keys: Write only these entries of the dict that a step returns.
        id_key: An entry with an id for each sample. The rows are then sorted by it, with the
            first row of each id, whatever the loader.
        scratch_dir: Where each rank keeps its rows until the end. By default the folder of
            ``path`` where the rank can write to it, and else the system's temporary folder.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        keys: str | Sequence[str] | None = None,
        id_key: str | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(["predict"], keys, id_key)
        if "://" in os.fspath(path):
            raise ValueError(f"path must be on a local or mounted file system, but got {path!r}.")
        self.path = pathlib.Path(path).expanduser()
        if self.path.suffix.lower() not in (".parquet", ".npy"):
            raise ValueError(f"path must end in .parquet or .npy, but got {os.fspath(path)!r}.")
        self.scratch_dir = None if scratch_dir is None else pathlib.Path(scratch_dir).expanduser()
        self._has_started = self._watches_memory = False
        self._is_replica = False  # a tensor-parallel one, whose rows rank 0's peers also hold

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Check now, so that even a fit that precedes the prediction is not lost to a typo."""
        super().setup(trainer, pl_module, stage)
        self._has_started = False
        with context_of(trainer).raise_together(self._call(stage, "setup")):
            self._format()
            self._check_paths(trainer, [self.path])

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
    ) -> list[Spool]:
        self._has_started = True
        self._watches_memory = trainer.is_global_zero and keeps_predictions(trainer)
        self._is_replica = 0 not in comm.ranks
        self._check_paths(trainer, self._paths(len(selections)))
        folder = self.scratch_dir
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        elif os.access(self.path.parent, os.W_OK):
            folder = self.path.parent  # the temporary folder is often small, or held in memory
        return [
            Spool(selection, self._format(), folder, len(selections)) for selection in selections
        ]

    def _deliver(
        self, stage: str, trainer: Trainer, comm: CommContext, collectors: list[Spool]
    ) -> None:
        if comm.size < trainer.world_size:
            comm = get_world_context()  # so that replicas wait for the file and share its errors
        paths, call = self._paths(len(collectors)), self._call(stage, "final write")
        with contextlib.ExitStack() as cleanup:
            with comm.preparing(call):
                own_paths = paths if trainer.is_global_zero else []
                targets = {path: cleanup.enter_context(AtomicFile(path)) for path in own_paths}
            written = {}
            for path, spool in zip(paths, collectors, strict=True):
                report = self._reporter(trainer.lightning_module, path)
                written[path] = write_file(comm, call, spool, targets.get(path), report)
                spool.close()
            # Last, so that a failure in any file leaves all earlier ones as they were.
            with comm.raise_together(call):
                for path, target in targets.items():
                    if written[path].has_rows:
                        target.commit()
        for path in paths if trainer.is_global_zero else ():
            if not written[path].has_rows:
                self._warn_of_no_rows(path)
            elif order_warning := written[path].order_warning:
                self._warn(order_warning)

    def _format(self) -> Format:
        if self.path.suffix.lower() == ".npy":
            return Npy()
        try:
            from lightning_gather.callbacks._files._parquet import Parquet
        except ImportError as error:
            raise ImportError(
                f'A .parquet file needs pyarrow: pip install "lightning-gather[parquet]". {error}'
            ) from error
        return Parquet()

    def _paths(self, loaders: int) -> list[pathlib.Path]:
        if loaders == 1:
            return [self.path]
        return [self.path.with_stem(f"{self.path.stem}_{index}") for index in range(loaders)]

    def _check_paths(self, trainer: Trainer, paths: list[pathlib.Path]) -> None:
        for path in paths if trainer.is_global_zero else ():
            try:
                with AtomicFile(path):
                    pass
            except OSError as error:
                raise OSError(error.errno, f"Cannot write {path}: {error.strerror}.") from error

    def _reporter(self, module: LightningModule, path: pathlib.Path) -> Callable[[int, int], None]:
        """Whole lines, which suit a cluster's log and do not disturb Lightning's own bar."""
        last_time, last_percent = time.monotonic(), -1

        def report(done: int, total: int) -> None:
            nonlocal last_time, last_percent
            percent = 100 * done // total
            if time.monotonic() - last_time >= _REPORT_SECONDS and percent > last_percent:
                last_time, last_percent = time.monotonic(), percent
                module.print(f"Writing {path}: {percent}% of {total:,} rows", file=sys.stderr)

        return report

    def _warn_of_no_rows(self, path: pathlib.Path) -> None:
        self._warned.clear()  # say it on each run: an earlier file could pass for this one's
        self._warn(f"no step returned a row, so {path} is left as it was")
