"""Runs work on a thread, while the host waits for the device, a peer or the disk."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Worker:
    """It holds one task at a time, which bounds the memory.

    A task's error is raised by every later ``start`` and ``wait``, and so at no random moment.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "lightning_gather")
        self._under_way: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._under_way is not None and not self._under_way.done()

    def start(self, task: Callable[..., object], *args: Any) -> None:
        self.wait()
        self._under_way = self._pool.submit(task, *args)

    def wait(self) -> None:
        if self._under_way is not None:
            self._under_way.result()

    def close(self) -> None:
        """Let the task end, and raise nothing. Call this before closing a file that it uses."""
        self._pool.shutdown()
