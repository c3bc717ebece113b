"""Brings a file's bytes to the disk in the background, while more are written."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO


class BackgroundSync:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._pool = file, ThreadPoolExecutor(1)
        self._under_way: Future[None] | None = None

    def start(self) -> None:
        """Do nothing while the last sync is under way, and raise its error if it failed."""
        if self._under_way is None or self._under_way.done():
            self._wait()
            self._under_way = self._pool.submit(os.fsync, self._file.fileno())

    def finish(self) -> None:
        """Wait for all that was written. Some file systems report a full disk only here."""
        self._file.flush()
        os.fsync(self._file.fileno())
        self._wait()

    def close(self) -> None:
        """Call this before the file is closed."""
        self._pool.shutdown()

    def _wait(self) -> None:
        if self._under_way is not None:
            self._under_way.result()
