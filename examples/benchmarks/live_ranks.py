"""Lets a Trainer adopt the ranks that the harness has started."""

import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment


class LiveRanks(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()
