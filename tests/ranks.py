"""A pool of live gloo ranks that the whole test run shares."""

from datetime import timedelta

import torch.distributed as dist

from lightning_gather.testing._pool import ProcessPool
from lightning_gather.testing._worker import LOOPBACK

__all__ = ["GROUP_TIMEOUT", "LOOPBACK", "RankPool"]

GROUP_TIMEOUT = timedelta(seconds=30)
_TASK_SECONDS = 120


class RankPool:
    """As ``run_on_ranks``, but the processes live as long as their tasks succeed.

    A change of world size or backend costs a new process group, not new processes. ``join`` is the
    function that makes a rank's group.
    """

    def __init__(self, folder, size=3, join=None):
        self._folder, self._size, self._join = folder, size, join or _join
        self._processes = ProcessPool(folder)
        self._setting = None
        self._stores = 0

    def run(self, task, *args, world=3, world_backend="gloo", dying=None, **kwargs):
        """With ``world_backend=None`` there is no process group.

        ``dying`` is a rank whose process the task ends. Its result is None.
        """
        count = max(world, self._size, len(self._processes))
        if self._setting != (world, world_backend) or len(self._processes) < count:
            self._stores += 1
            store = f"file://{self._folder}/store{self._stores}"
            self._setting = world, world_backend
            joins = [(self._join, (rank, *self._setting, store), {}) for rank in range(count)]
            self._processes.run(joins, _TASK_SECONDS)
        results = self._processes.run([(task, args, kwargs)] * world, _TASK_SECONDS, dying)
        if dying is not None:
            self.close()
        return results

    def close(self):
        self._processes.close()


def _join(rank, world, backend, store):
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank < world and backend is not None:
        dist.init_process_group(backend, store, GROUP_TIMEOUT, world, rank)
