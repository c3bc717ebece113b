"""A pool of live gloo ranks that the whole test run shares."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

GROUP_TIMEOUT = timedelta(seconds=30)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_TASK_SECONDS = 120
# Imported once, not by each rank of each new pool. Every optimizer loads the compiler.
_PRELOADED = ["lightning_gather.strategies", "pytest", "torch._dynamo"]


class RankPool:
    """Runs a module-level function on every rank and returns the results by rank.

    The processes live as long as their tasks succeed. A change of world size or backend costs a
    new process group, not new processes. ``join`` is the function that makes a rank's group.
    """

    def __init__(self, folder, size=3, join=None):
        self._folder, self._size, self._join = folder, size, join or _join
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        self._workers = []
        self._setting = None
        self._stores = 0

    def run(self, task, *args, world=3, world_backend="gloo", dying=None, **kwargs):
        """With ``world_backend=None`` there is no process group.

        ``dying`` is a rank whose process the task ends. Its result is None.
        """
        while len(self._workers) < max(world, self._size):
            ours, theirs = self._context.Pipe()
            # Not a daemon, so that a rank may start DataLoader workers.
            process = self._context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        if self._setting != (world, world_backend):
            self._stores += 1
            store = f"file://{self._folder}/store{self._stores}"
            self._setting = setting = world, world_backend
            self._call(len(self._workers), lambda rank: (self._join, (rank, *setting, store), {}))
        results = self._call(world, lambda rank: (task, args, kwargs), dying)
        if dying is not None:
            self.close()
        return results

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers, self._setting = [], None

    def _call(self, count, message_for, dying=None):
        pipes = [pipe for _, pipe in self._workers[:count]]
        results = {} if dying is None else {dying: None}
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send_bytes(_dump(message_for(rank)))
            deadline = time.monotonic() + _TASK_SECONDS
            while len(results) < count:
                waiting = [pipe for rank, pipe in enumerate(pipes) if rank not in results]
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"only ranks {sorted(results)} finished in {_TASK_SECONDS} s"
                for pipe in ready:
                    succeeded, value = _load(pipe.recv_bytes())
                    assert succeeded, f"rank {pipes.index(pipe)} failed:\n{value}"
                    results[pipes.index(pipe)] = value
        except BaseException:
            self.close()  # the survivors may be stuck in a collective
            raise
        return [results[rank] for rank in range(count)]


def _serve(pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # DataLoader workers need no imports
    with contextlib.suppress(EOFError):
        while True:
            message = pipe.recv_bytes()
            try:
                task, args, kwargs = _load(message)
                reply = _dump((True, task(*args, **kwargs)))
            except BaseException:
                reply = _dump((False, traceback.format_exc()))
            pipe.send_bytes(reply)


def _join(rank, world, backend, store):
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank < world and backend is not None:
        dist.init_process_group(backend, store, GROUP_TIMEOUT, world, rank)


# Plain pickle: multiprocessing's own would pass tensors through shared memory.
_dump, _load = pickle.dumps, pickle.loads
