"""Processes that run calls side by side, and what to raise when one fails or hangs."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
import types
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gather._comm import can_communicate
from lightning_gather._errors import GatherMismatchError, name_sources
from lightning_gather.testing import _worker
from lightning_gather.testing._worker import Failure

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

# Imported once by the fork server, not by each rank. Every optimizer loads the compiler.
_PRELOADED = ["lightning_gather.testing", "torch._dynamo"]
_GRACE_SECONDS = 1.0  # for the ranks that fail together to say so
_DUMP_SECONDS = 5.0


class RankTraceback(Exception):
    """Shows a rank's traceback, as the cause of the error that it raised."""


class _Rank(NamedTuple):
    process: BaseProcess
    pipe: Connection
    stack_file: Path


class ProcessPool:
    """Starts processes as calls need them, and ends them all when a call fails."""

    def __init__(self, folder: str | Path) -> None:
        if "forkserver" not in multiprocessing.get_all_start_methods() or not can_communicate():
            raise RuntimeError(
                "lightning_gather.testing forks its ranks and joins them with gloo, so it needs "
                "Linux or macOS, and a torch that was built with distributed. On Windows, use WSL."
            )
        self._folder = Path(folder)
        self._ranks: list[_Rank] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def run(self, calls: Sequence[Call], timeout: float, dying: int | None = None) -> list[Any]:
        """The result of each call, which rank i gets the i-th of. Rank ``dying`` gives None."""
        messages = [_worker.dump_call(call) for call in calls]
        try:
            while len(self._ranks) < len(calls):
                self._start_rank()
            for rank, message in zip(self._ranks, messages, strict=False):
                rank.pipe.send_bytes(message)
            return self._collect(len(calls), timeout, dying)
        except BaseException:
            self.close()  # the survivors may be stuck in a collective
            raise

    def close(self) -> None:
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.join()
            rank.pipe.close()
        self._ranks = []

    def _start_rank(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        ours, theirs = context.Pipe()
        stack_file = self._folder / f"stack{len(self._ranks)}"
        arguments = theirs, str(stack_file), dict(os.environ), _module_files()
        # Not a daemon, so that a rank may start DataLoader workers.
        process = context.Process(target=_worker.serve, args=arguments)
        with theirs, _main_hidden():
            process.start()
        self._ranks.append(_Rank(process, ours, stack_file))

    def _collect(self, count: int, timeout: float, dying: int | None) -> list[Any]:
        waiting = {self._ranks[rank].pipe: rank for rank in range(count) if rank != dying}
        results: list[Any] = [None] * count
        failures: dict[int, Failure] = {}
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                rank = waiting.pop(pipe)
                try:
                    results[rank], failure = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    raise self._death(rank, failures) from None
                if failure is not None:
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if failures:
            rank = _first_real(failures)
            raise failures[rank].error from RankTraceback(_show(rank, failures[rank]))
        if waiting:
            raise self._hang(list(waiting.values()), count, timeout)
        return results

    def _death(self, rank: int, failures: dict[int, Failure]) -> RuntimeError:
        process = self._ranks[rank].process
        process.join(_DUMP_SECONDS)
        code = process.exitcode or 0
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        text = f"Rank {rank} {how}."
        if code == -signal.SIGABRT:
            text += (
                " gloo aborts a rank whose tensor in one of torch's collectives has another size "
                "than its peers', as on uneven batches. lightning_gather.all_gather takes those."
            )
        return RuntimeError("\n".join([text, *(_show(*each) for each in failures.items())]))

    def _hang(self, stuck: list[int], count: int, timeout: float) -> TimeoutError:
        ranks = {number: self._ranks[number] for number in stuck}
        for rank in ranks.values():
            os.kill(rank.process.pid or 0, _worker.DUMP_STACK)
        deadline = time.monotonic() + _DUMP_SECONDS
        stacks = dict.fromkeys(stuck, "")
        while not all(stacks.values()) and time.monotonic() < deadline:
            time.sleep(0.1)
            stacks = {number: _read_stack(rank.stack_file) for number, rank in ranks.items()}
        text = f"After {timeout:g} s, {name_sources(stuck)} had not finished"
        if finished := [rank for rank in range(count) if rank not in ranks]:
            text += f", though {name_sources(finished)} had"
        text += ". Every rank must make the same collectives in the same order."
        shown = [f"Rank {n} (most recent call first):\n{stack}" for n, stack in stacks.items()]
        return TimeoutError("\n\n".join([text, *shown]))


def _first_real(failures: dict[int, Failure]) -> int:
    """Not a rank whose error only passes on another's."""

    def precedence(rank: int) -> tuple[bool, float]:
        return isinstance(failures[rank].error, GatherMismatchError), failures[rank].time

    return min(failures, key=precedence)


def _show(rank: int, failure: Failure) -> str:
    return f"rank {rank} failed:\n{failure.traceback}"


def _read_stack(file: Path) -> str:
    """The main thread's frames above the worker's own, or nothing while they are being written."""
    frames, is_whole, _ = file.read_text().rpartition(f'  File "{_worker.__file__}"')
    frames = frames.partition(f'  File "{_worker.__file__}"')[0]
    return frames.rpartition("first):\n")[2].rstrip() if is_whole else ""


def _module_files() -> dict[str, str | None]:
    """The source of each loaded module, or None for a package that has none."""
    files: dict[str, str | None] = {}
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType:  # lazy modules would load on a look
            files[name] = vars(module).get("__file__")
    return files


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Or each new process would run the caller's script again. Its classes travel by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
